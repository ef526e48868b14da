"""Puts an op into a `shard_map` over the mesh axes whose shardings are part of the arrays' types."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._transforms.sharding.guard import guarded
from jattn._transforms.sharding.layouts import layout_of
from pallas_kernels.core import jax_private
from pallas_kernels.core.partition import Axes, Cut, DeviceShare, Layout, Split, cut_of

type Names = tuple[Any, ...]
"""The mesh axes of one dimension."""


def across_devices[Out](op: str, function: Callable[..., Out], operands: tuple[Any, ...], result_types: Any) -> Out:
    """Returns `function(*operands)`, which has the `result_types`. The function must serve any share of them."""
    leaves, tree = jax.tree.flatten(operands)
    types, result_tree = jax.tree.flatten(result_types)
    layout = layout_of(op, operands, result_types)
    mesh = _mesh_of(leaves)
    assert layout is not None
    if not _free_axes(mesh):
        leaves = [guarded(x, axes, layout) for x, axes in zip(leaves, layout.operands, strict=True)]
        return function(*jax.tree.unflatten(tree, leaves))
    grid = _Grid(mesh)
    given = list(map(_spec_of, leaves))
    split = layout.split([list(map(grid.cut, spec)) for spec in given])

    def on_device(*arrays: Array) -> list[Array]:
        share = DeviceShare(
            {name: x.ways for name, x in split.items()}, {name: grid.index(x) for name, x in split.items()}
        )
        own = layout.localise(jax.tree.unflatten(tree, map(share.slice, arrays, layout.operands)), share)
        own_types = (jax.ShapeDtypeStruct(share.shape(x), y.dtype) for x, y in zip(layout.results, types, strict=True))
        return jax.tree.leaves(across_devices(op, function, own, jax.tree.unflatten(result_tree, own_types)))

    in_specs = [grid.sharding(grid.kept(*x, split)) for x in zip(given, layout.operands, strict=True)]
    out_specs = [[grid.names(cut_of(dim, split)) for dim in axes.dims] for axes in layout.results]
    checks = not mesh.manual_axes or jax_private.checks_varying_axes()
    results = jax.shard_map(
        # JAX cannot lower the residuals of one checked shard_map inside another, so that one keeps none.
        jax.checkpoint(on_device) if mesh.manual_axes and checks else on_device,
        mesh=mesh,
        axis_names=set(grid.sizes),
        in_specs=tuple(x.spec for x in in_specs),
        out_specs=[grid.sharding(x).spec for x in out_specs],
        check_vma=checks,
    )(*jax.sharding.reshard(leaves, in_specs))
    spelled = [grid.sharding(grid.spelled(layout, given, *x)) for x in zip(layout.results, out_specs, strict=True)]
    return jax.tree.unflatten(result_tree, jax.sharding.reshard(results, spelled))


def fitting(op: str, array: Array) -> Array:
    """The only operand of a layout, whose sharding is refused unless it fits."""
    layout = layout_of(op, (array,), None)
    assert layout is not None
    layout.split([list(map(_Grid(_mesh_of([array])).cut, _spec_of(array)))])
    return guarded(array, layout.operands[0], layout)


def has_explicit_axes(tree: Any) -> bool:
    return bool(_free_axes(_mesh_of(jax.tree.leaves(tree))))


def replicated(array: Any) -> Any:
    """Replicates an array over the Explicit axes."""
    return jax.sharding.reshard(array, jax.NamedSharding(_mesh_of([array]), jax.P())) if any(_spec_of(array)) else array


def _mesh_of(arrays: Sequence[Any]) -> Any:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _free_axes(mesh: Any) -> list[Any]:
    """The Explicit axes that no `vmap` maps along."""
    return [name for name in mesh.explicit_axes if name not in jax_private.explicit_axes_of_vmap()]


def _spec_of(array: Any) -> list[Names]:
    spec = jax.typeof(array).sharding.spec.partitions
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec] + [()] * (array.ndim - len(spec))


class _Grid:
    """Translates between mesh axes and cuts, whose indices have a dimension for each Explicit axis."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self.sizes = {name: mesh.shape[name] for name in _free_axes(mesh)}
        places = np.indices(tuple(self.sizes.values()))
        self.axes = {name: Cut(size, x) for (name, size), x in zip(self.sizes.items(), places, strict=True)}

    def cut(self, names: Names) -> Cut:
        return Cut.joined([self.axes[name] for name in names])

    def names(self, cut: Cut) -> Names:
        """Returns the mesh axes of the finest cut by whole axes that this one refines."""
        names: Names = ()
        while more := [x for x, size in self.sizes.items() if size > 1 and cut.refines(self.cut((*names, x)))]:
            names += (more[0],)
        return names

    def index(self, cut: Cut) -> Array:
        """Returns this device's part of a cut. It varies only along the mesh axes that the cut uses."""
        used = [bool(np.any(np.diff(cut.index, axis=i))) for i in range(len(self.sizes))]
        table = cut.index[tuple(slice(None) if flag else 0 for flag in used)]
        place = tuple(lax.axis_index(name) for name, flag in zip(self.sizes, used, strict=True) if flag)
        return jnp.asarray(table, jnp.int32)[place].reshape(1)

    def kept(self, spec: list[Names], axes: Axes, split: Split) -> list[Names]:
        """A dimension stays as it lies if each device has its share there."""
        wanted = [cut_of(dim, split) for dim in axes.dims]
        return [
            self.names(own if x.refines(own := self.cut(names)) else x) for names, x in zip(spec, wanted, strict=True)
        ]

    def spelled(self, layout: Layout, given: list[list[Names]], result: Axes, spec: list[Names]) -> list[Names]:
        """Adds the mesh axes of size 1 that an operand of the result's kind names, since they count in a type."""
        for axes, own in zip(layout.operands, given, strict=True):
            if axes.name and (axes.dims, axes.held) == (result.dims, result.held):
                return [x if self._ways(x) == self._ways(y) else y for x, y in zip(own, spec, strict=True)]
        return spec

    def sharding(self, spec: list[Names]) -> Any:
        return jax.NamedSharding(self.mesh, jax.P(*(names or None for names in spec)))

    def _ways(self, names: Names) -> int:
        return math.prod(self.sizes[name] for name in names)
