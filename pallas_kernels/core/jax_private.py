"""Every name that this package takes from JAX's private modules."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax._src import config, core, dtypes, sharding_impls
from jax._src.lib import xla_client
from jaxlib.mlir import ir


def interpreting() -> bool:
    """Whether the caller is inside `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def treat_as_int(kind: type, aval: Any) -> None:
    """Lets the instances of a class stand where a Python int can, as JAX's own symbolic dimensions do."""
    core.pytype_aval_mappings[kind] = lambda _: aval
    dtypes.register_weak_scalar_type(kind)
    dtypes.python_scalar_types.add(kind)
    dtypes.python_scalar_types_to_dtypes[kind] = dtypes.python_scalar_types_to_dtypes[int]
    dtypes.register_canonicalize_value_handler(kind, None)


def unchecked_varying_axes() -> AbstractContextManager[Any]:
    """Turns off `shard_map`'s type check, which kernel bodies and refs do not pass."""
    return config._check_vma(False)


def keeping_64_bits() -> AbstractContextManager[Any]:
    """Lets 64-bit operands stay as they are. New arrays have 32 bits, NumPy's too, unless their type is named."""
    return config.explicit_x64_dtypes("allow")


def keeps_64_bits() -> bool:
    return config.enable_x64.value or config.explicit_x64_dtypes.value == config.ExplicitX64Mode.ALLOW


def checks_varying_axes() -> bool:
    return config._check_vma.value


def explicit_axes_of_vmap() -> frozenset[Any]:
    """The Explicit mesh axes along which a surrounding `vmap` maps."""
    return core.get_axis_env().explicit_mesh_axis_names


def spread_over(devices: Sequence[Any]) -> Any:
    """A lowering's axis context for `custom_partitioning`, which wants devices and only counts them."""
    return sharding_impls.ShardingContext(len(devices), tuple(devices))


def tiles_of(array: Any) -> list[tuple[int, Any]]:
    """Returns, for each dimension of an array in the partitioner's hands, its parts and the one of each device."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not sharding.is_tiled():
        return [(1, 0)] * array.ndim
    grid = sharding.tile_assignment_dimensions()
    places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), grid)
    return list(zip(grid, places, strict=True))[: array.ndim]


def tiled_like(sharding: Any, grid: Sequence[int], tile: Any) -> Any:
    """Returns a sharding on the same devices, of which each has that `tile` of the flattened grid."""
    tiled = xla_client.HloSharding.replicate()
    if np.ndim(tile):
        order = np.argsort(tile, kind="stable").reshape(*grid, -1)
        tiled = xla_client.HloSharding.subgroup_with_device_ordering(order, [xla_client.OpSharding.Type.REPLICATED])
    return sharding_impls.GSPMDSharding(sharding._device_assignment, tiled)


def read_mosaic(serialised: bytes) -> Any:
    """Returns the module that a custom call holds. An MLIR context must be current."""
    from jax.experimental.mosaic.gpu.core import _run_serde_pass

    ir.Context.current.allow_unregistered_dialects = True
    return _run_serde_pass(ir.Module.parse(serialised), serialize=False)


def write_mosaic(module: Any) -> bytes:
    from jax.experimental.mosaic.gpu.core import _run_serde_pass

    serialised = io.BytesIO()
    _run_serde_pass(module, serialize=True).operation.write_bytecode(serialised, desired_version=0)
    return serialised.getvalue()
