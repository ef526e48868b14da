"""The types of arrays inside a `shard_map`: the mesh axes along which each varies."""

from typing import Any

import jax
from jax import Array, lax

from pallas_kernels.core import jax_private


def varying_axes(tree: Any) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def varies_more(tree: Any, other: Any) -> bool:
    """An op's results vary like all of its operands together. So one that would change a cache's type runs as two."""
    return not varying_axes(tree) <= varying_axes(other)


def varying_along(array: Array, axis_name: Any) -> Array:
    is_typed = jax_private.checks_varying_axes() and axis_name in jax.sharding.get_abstract_mesh().manual_axes
    return lax.pcast(array, axis_name, to="varying") if is_typed and axis_name not in varying_axes(array) else array


def varying_like[Tree](tree: Tree, other: Any) -> Tree:
    """This makes JAX sum the gradient of a replicated leaf over the devices."""

    def vary(x: Array) -> Array:
        return lax.pcast(x, tuple(missing), to="varying") if (missing := everywhere - varying_axes(x)) else x

    everywhere = varying_axes(other)
    return jax.tree.map(vary, tree)
