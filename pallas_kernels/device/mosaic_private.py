"""All that this package takes from the private parts of Mosaic GPU and of its lowering in Pallas."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.pallas.mosaic_gpu import core, lowering
from jax._src.state.types import TransformedRef, TransposeTransform
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib as mosaic_gpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.core.types import Ref

_BARRIER_BYTES = 8


def from_registers(registers: Any, layout: Any, *, is_signed: bool | None) -> Any:
    """Returns the `FragmentedArray` that has these registers in each thread. `is_signed` is None for floats."""
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def canonical_layout(tiling: Any, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...], vector_dim: int) -> Any:
    """Returns a `TiledLayout` without its dimensions of size 1, which the public constructor refuses."""
    return mgpu.TiledLayout(tiling, warp_dims, lane_dims, vector_dim, _check_canonical=False).canonicalize()


def without_transpose(ref: Ref) -> tuple[Ref, bool]:
    """Returns a matrix as it is stored, and whether the ref is its transpose. `inline_mgpu` takes no transposed ref."""
    if not isinstance(ref.transforms[-1], TransposeTransform):
        return ref, False
    stored, is_transposed = without_transpose(TransformedRef(ref.ref, ref.transforms[:-1]))
    return stored, not is_transposed


def barrier_address(barrier: Ref) -> Array:
    """Returns the address in shared memory of a barrier, or of one among several. `inline_mgpu` takes no barrier."""
    if not isinstance(barrier, TransformedRef):
        return _first_barrier_p.bind(barrier)
    (indexer,) = barrier.transforms
    (number,) = indexer.indices  # type: ignore[attr-defined]
    return _first_barrier_p.bind(barrier.ref) + number * _BARRIER_BYTES


def lower_scalar(primitive: Primitive, rule: Callable[..., ir.Value]) -> None:
    """Says how a primitive gives its int32, in the code of a warpgroup and of a single warp."""

    def lower(_context: Any, *operands: Any, **params: Any) -> Any:
        return mgpu.FragmentedArray.splat(rule(*operands, **params), (), is_signed=True)

    for semantics in (core.LANExWG_SEMANTICS, core.LANExWARP_SEMANTICS):
        lowering.register_lowering_rule(primitive, *semantics)(lower)


_first_barrier_p = Primitive("jattn_first_barrier")
_first_barrier_p.def_abstract_eval(lambda _: jax.core.ShapedArray((), jnp.int32))
lower_scalar(_first_barrier_p, lambda barriers: llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[0].get_ptr()))

# Mosaic starts ptxas to ask for its version at each conversion of a boolean or an 8-bit type, and so at each branch.
if mosaic_gpu is not None:
    _extension = mosaic_gpu._mosaic_gpu_ext
    _extension._get_ptxas_isa_version = functools.cache(_extension._get_ptxas_isa_version)
