"""Tells XLA's partitioner how to split a call, on the mesh axes whose shardings only the compiler knows.

The function that it is handed holds no collective and asks for no device's index: inside a `shard_map` over other
axes, the partitioner numbers the devices in its own way. So indices enter as sharded ranges, and sums are left to XLA.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from pallas_kernels.core import jax_private
from pallas_kernels.core.partition import Axes, Axis, Cut, DeviceShare, Layout, Split, cut_of

type Local = Callable[[DeviceShare, Sequence[Array]], Sequence[Array]]
"""Computes one device's results from its operands."""


def with_plain_types(context: Any) -> Any:
    """Returns the lowering context without shardings and varying axes in its types."""

    def plain(types: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(type_.shape, type_.dtype) for type_ in types]

    return context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))


def automatic_devices(context: Any) -> int:
    """The devices over which the compiler spreads what is being lowered."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def lower(context: Any, operands: Sequence[Any], layout: Layout, local: Local) -> Any:
    module = context.module_context
    devices = automatic_devices(context)
    if module.lowering_parameters.for_export:
        raise NotImplementedError(
            "jattn cannot be exported for a mesh with Auto axes, since it is partitioned by a Python callback: use "
            "Explicit axes or jax.shard_map"
        )
    stand_ins = module.backend.devices()[:1] * devices
    context = context.replace(module_context=module.replace(axis_context=jax_private.spread_over(stand_ins)))
    dtypes = [result.dtype for result in context.avals_out]
    with _without_mesh():
        return mlir.lower_fun(lambda *arrays: _partitioned(layout, local, arrays, dtypes, devices))(context, *operands)


def _without_mesh() -> Any:
    """On one with Explicit axes, every step that is traced would pin its result to be replicated."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _partitioned(layout: Layout, local: Local, arrays: Sequence[Array], dtypes: list[Any], devices: int) -> list[Array]:
    most = _most_ways(layout, devices)
    ranges = [Axes((size,), ((Axis(name, size),),)) for name, size in most.items()]
    # The program does not hold the callback's work, so without this a compilation cache could confuse two calls.
    digest = np.frombuffer(hashlib.sha256(layout.identity.encode()).digest(), np.uint32)
    inputs = [*layout.operands, *ranges, Axes(digest.shape, ((),))]
    outputs = [_with_shares(result, ranges) for result in layout.results]
    extra = [len(wide.shape) - len(result.shape) for wide, result in zip(outputs, layout.results, strict=True)]
    types = [
        jax.ShapeDtypeStruct(x.shape, jnp.float32 if more else dtype)
        for x, more, dtype in zip(outputs, extra, dtypes, strict=True)
    ]

    def partition(mesh: Any, given: Any, wanted: Any) -> tuple[Any, ...]:
        known = [(x.sharding, [Cut(*tiles) for tiles in jax_private.tiles_of(x)]) for x in (*given, *wanted)]
        try:
            split = layout.split([cuts for _, cuts in known[: len(arrays)]])
        except ValueError as refusal:
            # Before the message, XLA lists all callers of the innermost frame. That of an idle generator has none.
            idle: Any = (None for _ in ())
            raise refusal.with_traceback(TracebackType(None, idle.gi_frame, 0, idle.gi_frame.f_lineno)) from None

        def on_device(*given: Array) -> tuple[Array, ...]:
            own = dict(zip(most, given[len(arrays) :], strict=False))
            with _without_mesh():
                share = DeviceShare({x: split[x].ways for x in split}, {x: own[x][:1] // len(own[x]) for x in split})
                results = local(share, given[: len(arrays)])
                return tuple(_spread(x, axes, split) for x, axes in zip(results, outputs, strict=True))

        shardings = [_sharding(axes, split, *own) for axes, own in zip([*inputs, *outputs], known, strict=True)]
        return mesh, on_device, tuple(shardings[len(inputs) :]), tuple(shardings[: len(inputs)])

    op = custom_partitioning(lambda *_: tuple(map(jnp.zeros_like, types)))
    rule, sizes = _rule(inputs, outputs, most)
    op.def_partition(partition=partition, decode_shardings=False, sharding_rule=rule, **sizes)
    results = op(*arrays, *(jnp.arange(size, dtype=jnp.int32) for size in most.values()), digest)
    return [
        x.sum(axis=range(more)).astype(dtype) if more else x
        for x, more, dtype in zip(results, extra, dtypes, strict=True)
    ]


def _most_ways(layout: Layout, devices: int) -> dict[str, int]:
    """Returns into how many parts so many devices could cut each axis, if that is more than one."""
    most = {axis.name: math.gcd(axis.size, devices) for axis in layout.axes}
    for dim in (dim for axes in layout.operands for dim in axes.dims):
        for outer, inner in itertools.pairwise(dim):
            most[inner.name] = 1 if devices % outer.size else math.gcd(inner.size, devices // outer.size)
    return {name: ways for name, ways in most.items() if ways > 1}


def _with_shares(result: Axes, ranges: list[Axes]) -> Axes:
    """A sum gets a dimension for each axis that it is taken over."""
    own = {axis.name for dim in result.dims for axis in dim}
    over = [x.dims[0] for x in ranges if result.summed and x.dims[0][0].name not in own]
    return replace(result, shape=(*(dim[0].size for dim in over), *result.shape), dims=(*over, *result.dims))


def _spread(result: Array, axes: Axes, split: Split) -> Array:
    """Puts a device's share first among its entries of those dimensions."""
    if not (more := len(axes.shape) - result.ndim):
        return result
    missing = [size // cut_of(dim, split).ways - 1 for size, dim in zip(axes.shape[:more], axes.dims, strict=False)]
    return jnp.pad(result.astype(jnp.float32)[(None,) * more], [(0, n) for n in missing + [0] * result.ndim])


def _sharding(axes: Axes, split: Split, proposed: Any, its_cuts: list[Cut]) -> Any:
    cuts = [cut_of(dim, split) for dim in axes.dims]
    if all(map(Cut.equals, cuts, its_cuts)):
        return proposed
    return jax_private.tiled_like(proposed, [cut.ways for cut in cuts], Cut.joined(cuts).index)


def _rule(inputs: list[Axes], outputs: list[Axes], most: dict[str, int]) -> tuple[str, dict[str, int]]:
    """Shardy's rule. What cannot be split is a factor that no other array has, so no sharding travels along it."""
    sizes = dict(most)
    alone = set[str]()
    fresh = (f"rest{i}" for i in itertools.count())

    def factors(size: int, dim: tuple[Axis, ...]) -> str:
        names = [axis.name for axis in dim if axis.name in most]
        if (rest := size // math.prod(most[name] for name in names)) != 1 or not names:
            names.append(name := next(fresh))
            sizes[name] = rest
        alone.update(names if len(names) == 1 else ())
        return names[0] if len(names) == 1 else f"({' '.join(names)})"

    rule = " -> ".join(", ".join(" ".join(map(factors, x.shape, x.dims)) for x in side) for side in (inputs, outputs))
    return rule, {name: size for name, size in sizes.items() if name not in alone}
