"""Applies a function of pairs to a tile in registers, 8 columns at a time, so that it needs few registers more."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import ROWS, STRIP, STRIP_TILE, strips_of
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.patches import BLOCK, Patch, Side


class Strips(NamedTuple):
    """The pairs of a tile in the tensor cores' layout. All its queries lie in one block, and so do its keys."""

    request: Request
    head: Int  # a scalar, or one for each row
    rows: Array  # the number of each row's query or key
    first_column: Array  # that of the first column's key or query: a scalar, or one for each row
    corner: tuple[Int, Int]  # scalars, the numbers of one of its queries and of one of its keys
    has_keys_on_rows: bool = False

    def map(self, function: Callable[[Patch, Array], tuple[Array, ...]], values: Array) -> tuple[Array, ...]:
        """This is a `ByPatch`."""
        request = self.request
        query_block, key_block = (divide(number, BLOCK) for number in self.corner)
        loaded: dict[Any, tuple[Any, Array]] = {}
        sides = [(request.source, query_block), (request.key_row, key_block)]
        of_rows, of_columns = reversed(sides) if self.has_keys_on_rows else sides
        rows = Side(self.rows, *of_rows)

        def on_strip(start: int, strip: Array) -> tuple[Array, ...]:
            columns = Side(self._columns(start), *of_columns)

            def take(ref: Ref, index: tuple[Int, ...]) -> Array:
                """Every strip asks the same about its rows. The entry keeps the index alive, and so its identity."""
                key = id(ref), *(i if isinstance(i, int) else ("traced", id(i)) for i in index)
                if key not in loaded:
                    loaded[key] = index, _take(ref, index, runs=index[-1] is columns.number and ref.shape[-1] % 2 == 0)
                return loaded[key][1]

            queries, keys = (columns, rows) if self.has_keys_on_rows else (rows, columns)
            return function(Patch(request.index, self.head, queries, keys, take, _spread), strip)

        made = [on_strip(i * STRIP, strip) for i, strip in enumerate(strips_of(values))]
        return tuple(jnp.concatenate(strips, axis=1) for strips in zip(*made, strict=True))

    def _columns(self, start: int) -> Array:
        if jnp.ndim(self.first_column):
            return STRIP_TILE.column_numbers() + STRIP_TILE.per_row(self.first_column) + start
        return STRIP_TILE.column_vector_numbers() + self.first_column + start


def masked(strips: Callable[[], Strips], values: Array, fill: float, touches: Sequence[Array | bool]) -> Array:
    """Fills the pairs that the request's masks hide, if one of the flags says that they may hide any."""

    def hidden() -> Array:
        own = strips()
        return own.request.masked(own.map, values, fill)

    if not touches:
        return values
    if any(flag is True for flag in touches):
        return hidden()
    return lax.cond(functools.reduce(operator.or_, touches), hidden, lambda: values)


def spread_over(shape: tuple[int, ...], layout: Any, value: Any) -> Array:
    """Repeats a scalar. Mosaic has no boolean constants in a layout, so those are comparisons."""
    if isinstance(value, np.bool_):
        return spread_over(shape, layout, np.int32(value)) != 0
    return plgpu.layout_cast(jnp.broadcast_to(value, shape), layout)


def _spread(value: Any) -> Array:
    match jnp.shape(value):
        case ():
            return spread_over(STRIP_TILE.shape, STRIP_TILE.layout, value)
        case (size,):
            return STRIP_TILE.per_row(value) if size == ROWS else STRIP_TILE.per_column(value)
    return value


def _take(ref: Ref, index: tuple[Int, ...], *, runs: bool) -> Array:
    """Loads no more than one value for each row or column, where that is all that the index differs by."""
    shapes = {jnp.shape(i) for i in index} - {()}
    if shapes == {(STRIP,)}:
        return _spread(indexed.gather(ref, index, STRIP_TILE.column_layout, runs=runs))
    if not shapes and ref.dtype.itemsize == 4:
        return _spread(indexed.element(ref, index))
    if shapes <= {(ROWS,)}:
        by_row = [jnp.broadcast_to(i, (ROWS,)) for i in index]
        return _spread(indexed.gather(ref, by_row, STRIP_TILE.row_layout))
    return indexed.gather_tile(ref, [_spread(i) if jnp.ndim(i) else i for i in index], STRIP_TILE, runs=runs)
