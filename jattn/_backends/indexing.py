"""Gathers, scatters and sums by index, in which an index out of range is padding. JAX's own wrap negative ones."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core import sizes, views
from pallas_kernels.core.views import Strided
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed


def take(array: Any, index: Any) -> Array:
    """array[index], with zeros for indices out of range, negative ones too."""
    if isinstance(array, Strided):
        return take(array.base, _in_base(array, index))
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(array: Any, index: Any, value: Array) -> Any:
    """array[index] = value, dropping indices out of range, negative ones too."""
    if isinstance(array, Strided):
        return replace(array, base=put(array.base, _in_base(array, index), value))
    return array.at[index].set(value.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def add(array: Array, index: Any, value: Array) -> Array:
    """Like `put`, for array[index] += value."""
    return array.at[index].add(value, mode="drop", wrap_negative_indices=False)


def sum_by_request(shares: Array, queries: Segments) -> Array:
    """Sums the shares [rows, heads] of each request. The rows that belong to none must hold zeros."""
    if not queries.is_packed:
        return shares.reshape(queries.count, -1, shares.shape[-1]).sum(axis=1)
    return sum_at(surveyed(queries).owner(jnp.arange(queries.rows)), shares, queries.count)


def sum_at(places: Array, shares: Array, count: int) -> Array:
    """Returns `count` rows, each the sum of the shares with that place. The places must be sorted.

    A scatter that adds would be shorter, but its bits do not repeat on a GPU.
    """
    if sizes.varies(*places.shape):
        raise sizes.NeedsConstants("an associative scan needs its length")

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier_place, earlier_sum = earlier
        place, total = later
        return place, total + jnp.where(earlier_place == place, earlier_sum, 0.0)

    _, sums = lax.associative_scan(join, (places[:, None], shares))
    is_last = jnp.diff(places, append=-1) != 0
    return put(jnp.zeros((count, shares.shape[1]), jnp.float32), jnp.where(is_last, places, -1), sums)


def dense_but_pages[Tree](tree: Tree) -> Tree:
    """Plain arrays in place of views, except for a cache's contents, which only `take` and `put` touch."""

    def convert(node: Any) -> Any:
        if isinstance(node, PagedKeys):
            return views.dense(node.emptied()).holding(node.contents)
        return views.dense(node)

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, PagedKeys))


def _in_base(array: Strided, index: Any) -> tuple[Any, ...]:
    """Translates an index into a view with whole rows. It has arrays, and may have full slices before the rows."""
    assert array.view.has_whole_rows
    index = index if isinstance(index, tuple) else (index,)
    if len(index) == len(array.shape):
        return tuple(array.locate(index))
    index += (slice(None),) * (len(array.shape) - 1 - len(index))
    sliced = [axis for axis, i in enumerate(index) if isinstance(i, slice)]
    ranges = dict(zip(sliced, jnp.ix_(*(jnp.arange(array.shape[axis]) for axis in sliced)), strict=True))
    spelled = [ranges[axis] if axis in ranges else i[..., *[None] * len(sliced)] for axis, i in enumerate(index)]
    return tuple(array.locate([*spelled, 0])[:-1])
