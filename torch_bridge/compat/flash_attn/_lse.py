"""flash_attn's LSE has heads before tokens, and in version 2 +inf for a row that sees no key."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jattn._backends import tables
from jattn._transforms import autodiff
from pallas_kernels.problems.scores import finite
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.table import Table


def to_flash(lse: Array, version: int, queries: Segments | None = None) -> Array:
    """Given packed `queries`, the rows outside them stay -inf."""

    def entry(lse: Any, queries: Segments | None, *index: Array) -> Array:
        value = _swapped(lse, *index)
        if version > 2:
            return value
        empty = value == -jnp.inf
        if queries is not None:
            empty &= (index[-1] >= queries.start(0)) & (index[-1] < queries.start(queries.count))
        return jnp.where(empty, jnp.inf, value)

    return autodiff.differentiable(
        (lse, queries),
        lambda operands: _transposed(entry, *operands),
        lambda _, d_lse, __: (None if d_lse is None else _transposed(_swapped, d_lse), None),
        lambda operands: (_transposed(entry, *operands), None),
    )


def from_flash(lse: Array, before: Array | None = None, after: Array | None = None) -> Array:
    """Given two LSEs of ours, it also moves as those have."""

    def entry(lse: Any, before: Any, after: Any, *index: Array) -> Array:
        value = jnp.where((value := _swapped(lse, *index)) == jnp.inf, -jnp.inf, value)
        return value if before is None else value + (finite(after[index]) - finite(before[index]))

    return _transposed(entry, lse, before, after)


def heads_first(by_row: Array) -> Array:
    return _transposed(_swapped, by_row)


def _swapped(array: Any, *index: Array) -> Array:
    return array[*index[:-2], index[-1], index[-2]]


def _transposed(entry: Any, array: Array, *more: Any) -> Array:
    shape = *array.shape[:-2], array.shape[-1], array.shape[-2]
    return tables.computed(Table(shape, entry, (array, *more), jnp.float32))[0]
