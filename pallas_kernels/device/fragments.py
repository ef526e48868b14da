"""Tiles that one warpgroup holds in registers, and vectors along their sides."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels.core.types import F32
from pallas_kernels.device.mosaic_private import canonical_layout

LOG2E = math.log2(math.e)
WARPS = 4
LANES = 32
ROWS = 64
"""The rows of one warpgroup's product."""
PANEL = 64
"""The 16-bit columns that fill one 128-byte swizzle row. Tiles are stored and copied in panels this wide."""
WARP_ROWS = 16
"""A warp's rows in the tensor cores' layout."""

STRIP = 8
"""The columns of the narrowest tile in the tensor cores' layout."""
SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())
"""Says of an operand of inline code that it is one number."""


@dataclass(frozen=True)
class Fragment:
    """The shape of a tile, and which thread holds which element. The default is the tensor cores' layout."""

    rows: int
    columns: int
    layout: Any = plgpu.Layout.WGMMA

    @classmethod
    def streaming(cls, width: int, *, run: int = 8, max_columns: int = 256, rows: int = 1) -> "Fragment":
        """A tile for moving rows of `width` elements: each thread holds up to `run` neighbours, for wide accesses."""
        run = math.gcd(width, run)
        columns = min(1 << (width - 1).bit_length(), max_columns, LANES * run)
        warp_rows = LANES * run // columns
        tiling = plgpu.Tiling(((WARPS * warp_rows, columns), (warp_rows, columns), (run,)))
        canonical = canonical_layout(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
        layout = plgpu.Layout.TILED(canonical.tiling, canonical.warp_dims, canonical.lane_dims, canonical.vector_dim)
        return cls(rows + -rows % (WARPS * warp_rows), columns, layout)

    @property
    def run(self) -> int:
        """The neighbours that a thread holds."""
        return self.layout.to_mgpu().vector_length

    def halved(self) -> "Fragment":
        """Returns the streaming tile that has an element for each pair of this one's neighbours, in the same thread."""
        half = Fragment.streaming(self.columns // 2, run=self.run // 2, max_columns=self.columns // 2, rows=self.rows)
        return half.covering(self.columns // 2)

    def covering(self, width: int) -> "Fragment":
        """Returns as many of these tiles side by side as hold so many columns."""
        return replace(self, columns=width + -width % self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def row_layout(self) -> Any:
        """The layout of a vector with one entry for each row."""
        return self.layout.reduce(1)

    @property
    def column_layout(self) -> Any:
        return self.layout.reduce(0)

    def row_numbers(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.rows,), 0, layout=self.row_layout)

    def column_numbers(self) -> Array:
        """A whole tile, in which each element is the number of its column."""
        return plgpu.broadcasted_iota(jnp.int32, self.shape, 1, layout=self.layout)

    def column_vector_numbers(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.columns,), 0, layout=self.column_layout)

    def minus_columns(self, start: Array) -> Array:
        """A float32 tile of start - column, for a scalar or a row vector, in the tensor cores' layout.

        Built from strips and constants, it needs no register per column, as `column_numbers` would in a loop.
        """
        strip = Fragment(self.rows, STRIP)
        first = (strip.per_row(start) - strip.column_numbers()).astype(F32)
        return jnp.concatenate([first - column for column in range(0, self.columns, STRIP)], axis=1)

    def plus_columns(self, start: Array) -> Array:
        """An int32 tile of start + column, built like `minus_columns`."""
        strip = Fragment(self.rows, STRIP)
        first = strip.column_numbers() + strip.per_row(start)
        return jnp.concatenate([first + column for column in range(0, self.columns, STRIP)], axis=1)

    def full(self, value: ArrayLike) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value), self.layout)

    def row_vector(self, value: ArrayLike) -> Array:
        return plgpu.layout_cast(jnp.full((self.rows,), value), self.row_layout)

    def per_row(self, vector: Any) -> Any:
        """Repeats a vector along each row. A scalar broadcasts by itself, and is returned as it is."""
        if jnp.ndim(vector) == 0:
            return vector
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, [0]), self.layout)

    def per_column(self, vector: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, [1]), self.layout)


SQUARE = Fragment(ROWS, PANEL)
STRIP_TILE = Fragment(ROWS, STRIP)


def strips_of(tile: Array) -> list[Array]:
    """Cutting a tile into strips moves no data."""
    return [tile[:, start : start + STRIP] for start in range(0, tile.shape[1], STRIP)]


def add_strips(total: Array, tile: Array) -> Array:
    """Keeps a sum along rows one strip wide, so that threads exchange it only once, at the end."""
    return functools.reduce(operator.add, strips_of(tile), total)


def keep_columns(tile: Array, origin: Array, first: Array | None, end: Array, fill: float) -> Array:
    """Fills each row outside its own [first, end). The tile's columns count from `origin`."""
    # Bounds are taken relative to a thread's own columns, so each strip compares them with a constant.
    strip = Fragment(len(tile), STRIP)
    column = strip.column_numbers() + strip.per_row(origin)
    first = None if first is None else strip.per_row(first) - column
    end = strip.per_row(end) - column
    kept = []
    for start, values in zip(range(0, tile.shape[1], STRIP), strips_of(tile), strict=True):
        kept.append(jnp.where(end > start if first is None else (end > start) & (first <= start), values, fill))
    return jnp.concatenate(kept, axis=1)
