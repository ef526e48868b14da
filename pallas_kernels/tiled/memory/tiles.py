"""Tiles in shared memory: copies to and from them, and products of them."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core import jax_private
from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.machine import Sums, Window, machine
from pallas_kernels.tiled.memory import swizzled

_VIEWS = 3  # that `Tiles` have


def room_for_tiles() -> int:
    """Returns the bytes that a block has for tiles. The rest is for barriers, vectors and alignment."""
    return machine().shared_bytes * 97 // 100


def most_room() -> int:
    """The same for a block that has under 3 KB of those."""
    return machine().shared_bytes - 3 * 1024


def panels_for(width: int, itemsize: int = 2) -> int:
    return pl.cdiv(width * itemsize, 2 * PANEL)


def padded_width(width: int, itemsize: int = 2) -> int:
    """Returns the columns of the whole panels that hold so many."""
    return panels_for(width, itemsize) * 2 * PANEL // itemsize


def tile_bytes(rows: int, width: int, itemsize: int = 2) -> int:
    return rows * panels_for(width, itemsize) * PANEL * 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiles:
    """An array of [rows, width] tiles, as three views of the same bytes.

    TMA fills a tiled ref only from rows at multiples of 8, and sequences start anywhere, so copies go
    through an untiled view. A tile is stored as bands of rows, and a band panel by panel. One band lets
    a product take all rows at once (`panel`), and bands of 64 let it take all columns at once (`band`).
    The interpreter does not alias views, and has no such limits, so it gets one plain buffer.
    """

    views: Any
    rows: int = field(metadata={"static": True})
    panels: int = field(metadata={"static": True})
    band_rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})  # of a panel

    @classmethod
    def allocate(cls, count: int, rows: int, width: int, dtype: DTypeLike, *, banded: bool = False) -> "Tiles":
        columns = 2 * PANEL // jnp.dtype(dtype).itemsize
        band_rows = ROWS if banded else rows
        panels = pl.cdiv(width, columns)
        stored = count, rows // band_rows, panels, band_rows, columns
        swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]

        def tiled(shape: tuple[int, ...], tile_rows: int) -> Any:
            tiling = plgpu.TilingTransform((tile_rows, columns))  # type: ignore[abstract]
            return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))

        whole = tiled((count, rows, panels * columns), min(rows, ROWS))
        if jax_private.interpreting():
            return cls(whole, rows, panels, band_rows, columns)
        views = plgpu.RefUnion(plgpu.SMEM(stored, dtype, transforms=(swizzle,)), tiled(stored, 8), whole)
        return cls(views, rows, panels, band_rows, columns)

    @property
    def dtype(self) -> Any:
        return self.panel(0, 0).dtype

    @property
    def bands(self) -> int:
        return self.rows // self.band_rows

    def narrowed(self, width: int) -> "Tiles":
        """Returns the same tiles, of which copies and loops over panels take only so many columns."""
        return replace(self, panels=pl.cdiv(width, self.columns))

    def panel(self, slot: Int, panel: Int, band: int = 0) -> Ref:
        if jax_private.interpreting():
            return self.untiled(slot, band * self.band_rows, self.band_rows, panel)
        return self.views[1].at[slot, band, panel]

    def band(self, slot: Int, band: int = 0) -> Ref:
        assert self.band_rows == ROWS or self.panels == 1
        return (self.views if jax_private.interpreting() else self.views[2]).at[slot, pl.ds(band * ROWS, ROWS)]

    def load(self, slot: Int, row: Int, source: Window, barrier: Ref, first_column: Int = 0) -> None:
        """Copies the rows of `source` to the tile, from `row` on, with one arrival per panel of the source."""
        for panel in range(min(self.panels, pl.cdiv(source.columns, self.columns))):
            self.load_panel(slot, row, panel, source, barrier, first_column)

    def load_panel(self, slot: Int, row: Int, panel: Int, source: Window, barrier: Ref, first_column: Int = 0) -> None:
        """`first_column` is that of the source with which panel 0 would start."""
        machine().load(
            self.untiled(slot, row, source.rows, panel), source, first_column + panel * self.columns, barrier
        )

    def load_square(self, slot: Int, panel: int, source: Window, barrier: Ref, column: Int) -> None:
        """Copies one panel's width of `source`, from that column on, to a panel of the caller's choice."""
        machine().load(self.untiled(slot, 0, source.rows, panel), source, column, barrier)

    def store(self, slot: Int, row: Int, destination: Window, first_column: Int = 0, first_panel: Int = 0) -> None:
        """Starts the opposite copy. It goes between `Machine.publish` and `Machine.send`."""
        for number in range(min(self.panels, pl.cdiv(destination.columns, self.columns))):
            panel = first_panel + number
            source = self.untiled(slot, row, destination.rows, panel)
            machine().store(source, destination, first_column + panel * self.columns)

    def store_square(self, slot: Int, panel: Int, destination: Window, column: Int) -> None:
        """The opposite of `load_square`, with the rules of `store`."""
        machine().store(self.untiled(slot, 0, destination.rows, panel), destination, column)

    def write(self, slot: Int, value: Array, first_panel: Int = 0) -> None:
        for panel in range(value.shape[1] // self.columns):
            ref = self.panel(slot, first_panel + panel)
            ref[...] = value[:, panel * self.columns : (panel + 1) * self.columns].astype(ref.dtype)

    def write_without_barriers(self, slot: Int, value: Array) -> None:
        """A faster `write`, for a kernel with manual barriers."""
        for panel in range(self.panels):
            swizzled.store(self.untiled(slot, 0, ROWS, panel), value[:, panel * PANEL : (panel + 1) * PANEL])

    def read_square(self, slot: Int, panel: Int = 0, *, transposed: bool = False) -> Array:
        """Returns a panel of 64 rows. Unlike a plain load, this holds no register around a loop."""
        return swizzled.load(self.untiled(slot, 0, ROWS, panel), transposed=transposed)

    def write_square(self, slot: Int, panel: Int, value: Array) -> None:
        """The opposite of `read_square`. It includes no barrier."""
        swizzled.store(self.untiled(slot, 0, ROWS, panel), value.astype(self.dtype), afresh=True)

    def square(self, slot: Int, band: int, panel: int) -> Ref:
        """64 rows of a panel."""
        band, row = divmod(band * ROWS, self.band_rows)
        return self.panel(slot, panel, band).at[pl.ds(row, ROWS)]

    def keep_rows(self, slot: Int, first: Int, end: Int) -> None:
        """Zeroes the rows outside [first, end). A weight of zero is not enough: they may hold a neighbour's NaN.

        Warpgroups that share a tile may all do this at once, since they write the same values.
        """

        @pl.when((first > 0) | (end < self.rows))
        def _() -> None:
            fragment = Fragment(self.band_rows, self.columns)
            for band in range(self.bands):
                row = fragment.per_row(fragment.row_numbers() + band * self.band_rows)
                for panel in range(self.panels):
                    ref = self.panel(slot, panel, band)
                    ref[...] = jnp.where((row >= first) & (row < end), ref[...], 0)
            machine().publish()

    def keep_first_rows(self, slot: Int, count: Array, first_panel: int = 0) -> None:
        """`keep_rows` from row 0 on, for tiles of 64 rows in a loop that has no register to spare."""

        @pl.when(count < ROWS)
        def _() -> None:
            for panel in range(first_panel, self.panels):
                swizzled.zero_rows_from(self.untiled(slot, 0, ROWS, panel), count)
            machine().publish()

    def untiled(self, slot: Int, row: Int, size: int, panel: Int) -> Ref:
        """Returns some rows of a panel, as copies take them."""
        if jax_private.interpreting():
            return self.views.at[slot, pl.ds(row, size), pl.ds(panel * self.columns, self.columns)]
        band, row = divmod(row, self.band_rows) if isinstance(row, int) else split(row, self.band_rows)
        return self.views[0].at[slot, band, panel, pl.ds(row, size)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Overlay:
    """Sets of tiles in the same bytes, for uses that never meet."""

    memory: Any
    sets: list[list[Tiles]]

    @classmethod
    def allocate(cls, *sets: list[Tiles]) -> "Overlay":
        views = (own for tiles in sets for own in zip(*(x.views.refs for x in tiles), strict=True))
        bare = [[replace(x, views=None) for x in tiles] for tiles in sets]
        return cls(plgpu.RefUnion(*views), bare)

    def tiles(self, number: int) -> list[Tiles]:
        """Returns one of the sets, inside the kernel."""
        by_tiles = zip(*(self.memory[number * _VIEWS + i] for i in range(_VIEWS)), strict=True)
        return [replace(x, views=views) for x, views in zip(self.sets[number], by_tiles, strict=True)]


def issue_row_products(sums: Sums, left: Tiles, left_slot: Int, right: Tiles, right_slot: Int) -> None:
    """Starts sums += left @ right.T, over the panels of `right`."""
    for panel in range(right.panels):
        machine().multiply(sums, left.panel(left_slot, panel), right.panel(right_slot, panel).T)


def row_products(left: Tiles, left_slot: Int, right: Tiles, right_slot: Int) -> Array:
    """Returns left @ right.T."""

    def run(sums: Sums) -> Array:
        issue_row_products(sums, left, left_slot, right, right_slot)
        return sums[...]

    return machine().with_sums(run, (ROWS, right.rows))


def issue_weighted_rows(sums: Sums, weights: Array, right: Tiles, slot: Int) -> None:
    """Starts sums += weights @ right, as one product per 64 rows."""
    machine().weigh_rows(sums, [weights], right, slot)


def add_weighted_rows(total: Array, weights: Array, right: Tiles, slot: Int) -> Array:
    """Returns total + weights @ right."""
    return machine().add_to(total, lambda sums: issue_weighted_rows(sums, weights, right, slot))
