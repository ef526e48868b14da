"""Tiles of a quantised cache in shared memory, which dequantise on their way into registers.

Every stored value is exact in float16. A thread's 32-bit word holds 4 or 8 neighbouring channels, so q and the
output use layouts with runs that long. Loaded transposed as 16-bit words, a word of V holds the same channels of two
tokens, which is the pair that a product needs: V is stored like K, and costs no more to read.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import LANES, PANEL, ROWS, SCALAR_LAYOUT, WARP_ROWS, WARPS, Fragment
from pallas_kernels.device.intrinsics import as_fragment, fresh_thread_index, store_runs
from pallas_kernels.device.packed_words import (
    floats_of,
    mma,
    neighbours_of,
    pairs_of,
    run_ptx,
    split_by,
    times,
    word_of,
)
from pallas_kernels.problems.quantised import FP8, INT4_PAIRS, per_element, stored_values
from pallas_kernels.tiled.memory.copies import run_for_effect
from pallas_kernels.tiled.memory.tiles import Tiles

KEYS = WARPS * LANES
"""In a tile that `products` takes. Warp w has the keys from w * LANES."""

PAIRS = Fragment(ROWS, LANES)
"""Each warp's 16 queries, by its own keys."""

TOP = 14
"""The power of two that the largest weight, and roughly a query's largest channel, become to use float16's range."""

SLACK = 1.875
"""Of a `QueryRows` whose sums are to be rescaled seldom. From 2 on, weights at that top would overflow."""

TINY = 2.0**-100

_CHUNK = 16  # bytes, which a swizzle moves together
_LOADS_AHEAD = 2


def unit_for(largest: Array) -> Array:
    """Returns what to divide a row by, given its largest magnitude: a power of two, so 16-bit values stay exact."""
    exponent = lax.bitcast_convert_type(jnp.maximum(largest, TINY), jnp.int32) & 0x7F800000
    exponent = jnp.minimum(exponent, 0x7F000000)  # finite even for NaN, so that a row that sees no key stays 0
    return lax.bitcast_convert_type(exponent, F32) * 2.0**-TOP


def _panel_bytes(width: int, run: int) -> int:
    """TMA writes shared memory only at multiples of 128 bytes."""
    return 64 if width <= 64 and run % 2 == 0 else 128


def quantised_bytes(rows: int, width: int, run: int) -> int:
    return rows * (width + -width % _panel_bytes(width, run))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantisedTiles(Tiles):
    """Its views are the one that copies fill, the plain bytes, and room for float32 values once the tiles are spent."""

    @classmethod
    def for_pages(
        cls, count: int, rows: int, pages: Ref, run: int, spare: tuple[int, int] = (1, 1)
    ) -> "QuantisedTiles":
        """A copy brings `run` rows."""
        return cls.in_panels(count, rows, pages, _panel_bytes(pages.shape[-1], run), spare)

    @classmethod
    def in_panels(
        cls, count: int, rows: int, pages: Ref, columns: int, spare: tuple[int, int] = (1, 1)
    ) -> "QuantisedTiles":
        panels = pl.cdiv(pages.shape[-1], columns)
        floats = plgpu.SMEM(spare, F32)
        if jax_private.interpreting():
            views = plgpu.SMEM((count, rows, panels * columns), pages.dtype), None, floats
            return cls(views, rows, panels, rows, columns)
        swizzle = plgpu.SwizzleTransform(columns)  # type: ignore[abstract]
        copied = plgpu.SMEM((count, 1, panels, rows, columns), pages.dtype, transforms=(swizzle,))
        plain = plgpu.SMEM((count * panels * rows * columns,), jnp.int8)
        return cls(plgpu.RefUnion(copied, plain, floats), rows, panels, rows, columns)

    @property
    def dtype(self) -> Any:
        return self.views[0].dtype

    @property
    def spare(self) -> Ref:
        return self.views[2]

    def overwrite(self, values: Array) -> Ref:
        """Puts a float32 `fragment` in the place of the tiles."""
        store_runs(self.spare, values, self.fragment(0).layout)
        return self.spare

    def fragment(self, columns: int) -> Fragment:
        """The layout of 64 rows of channels."""
        wide_runs = self.dtype == INT4_PAIRS
        return Fragment(ROWS, columns, plgpu.Layout.WGMMA_UPCAST_4X if wide_runs else plgpu.Layout.WGMMA_8BIT)

    def dequantised(self, slot: Int, band: Int, panel: int) -> Array:
        """Returns the stored values of 64 rows and 64 channels, in float32."""
        tile = self.fragment(PANEL)
        chunks = PANEL // (_CHUNK * per_element(self.dtype))
        if jax_private.interpreting():
            return stored_values(self.views[0][slot, pl.ds(band * ROWS, ROWS)])[:, panel * PANEL : (panel + 1) * PANEL]

        def dequantise(place: "_Place", band: ir.Value) -> list[list[Any]]:
            warp, lane = split_by(place.thread, LANES)
            second, row = split_by(lane, WARP_ROWS)
            row = arith.addi(arith.addi(times(band, ROWS), times(warp, WARP_ROWS)), row)
            firsts = range(panel * chunks, (panel + 1) * chunks, 2)
            return [floats_of(word, self.dtype) for first in firsts for word in place.words(row, first, second)]

        return self._inline(dequantise, slot, tile, (jnp.asarray(band, jnp.int32), SCALAR_LAYOUT))

    def dequantise_into(self, slot: Int, tiles: Tiles, tiles_slot: Int, row: Int = 0) -> None:
        """Copies a tile's stored values into one of 16-bit floats, from `row` on. It needs few registers."""
        if jax_private.interpreting():
            values = stored_values(self.views[0][slot])[:, : tiles.panels * PANEL]
            tiles.views[tiles_slot, pl.ds(row, self.rows), : values.shape[1]] = values.astype(tiles.dtype)
            return
        swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
        dtype = tiles.dtype

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType((swizzle,)), SCALAR_LAYOUT))
        def copy(_: Any, memory: ir.Value, destination: ir.Value, slot: Any) -> None:
            place = _Place(self, memory, slot.registers.item())
            place.dequantise_into(mgpu.utils.memref_ptr(destination), tiles, dtype)

        copy(
            self.views[1],
            tiles.untiled(tiles_slot, row, min(self.rows, tiles.band_rows), 0),
            jnp.asarray(slot, jnp.int32),
        )

    def products(self, slot: Int, queries: Array) -> Array:
        """Returns each warp's float16 queries times its own keys."""
        if jax_private.interpreting():
            keys = self._by_warp(slot, queries.shape[1])
            return (queries.astype(F32).reshape(WARPS, WARP_ROWS, -1) @ keys.mT).reshape(PAIRS.shape)

        def multiply(place: "_Place", queries: Any) -> list[list[Any]]:
            sums = [[mgpu.c(0.0, ir.F32Type.get())] * 4 for _ in range(LANES // 8)]
            for chunk, halves in enumerate(queries.registers.reshape(-1, 2)):
                for strip, word in enumerate(place.words(place.thread, chunk)):
                    positions, pairs = pairs_of(word, self.dtype, crossed=False)
                    for i in range(0, len(pairs), 2):
                        left = [word_of(half, positions[i + j]) for j in range(2) for half in halves]
                        sums[strip] = mma(sums[strip], left, pairs[i : i + 2])
            return [half for strip in sums for half in (strip[:2], strip[2:])]

        return self._inline(multiply, slot, PAIRS, (queries, self.fragment(0).layout))

    def add_weighted(self, slot: Int, total: Array, weights: Array) -> Array:
        """Returns `total` plus each warp's float16 weights times its own values."""
        tile = self.fragment(total.shape[1])
        if jax_private.interpreting():
            values = self._by_warp(slot, tile.columns)
            return total + (weights.astype(F32).reshape(WARPS, WARP_ROWS, -1) @ values).reshape(tile.shape)

        def multiply(place: "_Place", total: Any, weights: Any) -> list[list[Any]]:
            left = [word_of(x, (0, 1)) for x in weights.registers.flat]
            runs = []
            for chunk, halves in enumerate(total.registers.reshape(-1, 2)):
                sums = [[vector.extract(x, [], [i]) for i in range(total.layout.vector_length)] for x in halves]
                unpacked = [
                    pairs_of(word, self.dtype, crossed=True) for word in place.words(place.thread, chunk, None, True)
                ]
                for step in range(LANES // 16):
                    (positions, early), (_, late) = unpacked[2 * step : 2 * step + 2]
                    for (i, j), *right in zip(positions, early, late, strict=True):
                        old = [sums[0][i], sums[0][j], sums[1][i], sums[1][j]]
                        sums[0][i], sums[0][j], sums[1][i], sums[1][j] = mma(old, left[4 * step : 4 * step + 4], right)
                runs += sums
            return runs

        return self._inline(multiply, slot, tile, (total, tile.layout), (weights, PAIRS.layout))

    def keep_rows(self, slot: Int, first: Int, end: Int) -> None:
        """Each warp zeroes its own rows outside [first, end). Only fp8 can hold NaN."""
        if self.dtype != FP8:
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[SCALAR_LAYOUT] * 3))
        def zero(_: Any, memory: ir.Value, *scalars: Any) -> None:
            slot, first, end = (x.registers.item() for x in scalars)
            place = _Place(self, memory, slot)
            less = arith.CmpIPredicate.slt
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, place.thread, end)):
                place.zero_row()
            with mgpu.when(arith.cmpi(less, place.thread, first)):
                place.zero_row()
            mgpu.utils.warp_barrier()  # the other lanes see the zeros

        @pl.when((first > 0) | (end < self.rows))
        def _() -> None:
            if jax_private.interpreting():
                row = jnp.arange(self.rows)[:, None]
                self.views[0][slot] = jnp.where((row >= first) & (row < end), self.views[0][slot], 0)
            else:
                zero(self.views[1], slot, first, end)

    def untiled(self, slot: Int, row: Int, size: int, panel: Int) -> Ref:
        if jax_private.interpreting():
            return self.views[0].at[slot, pl.ds(row, size), pl.ds(panel * self.columns, self.columns)]
        return self.views[0].at[slot, 0, panel, pl.ds(row, size)]

    def _by_warp(self, slot: Int, channels: int) -> Array:
        return stored_values(self.views[0][slot])[:, :channels].reshape(WARPS, LANES, channels)

    def _inline(self, make: Callable[..., list[list[Any]]], slot: Int, tile: Fragment, *operands: Any) -> Array:
        """`make` returns the runs of a thread's float32 results: strip by strip, the upper row first."""
        layouts = [layout for _, layout in operands]
        result = plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(F32), tile.layout)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR_LAYOUT, *layouts), return_type=result)
        def run(_: Any, memory: ir.Value, slot: Any, *arrays: Any) -> Any:
            arrays = tuple(x if x.shape else x.registers.item() for x in arrays)
            return as_fragment(make(_Place(self, memory, slot.registers.item()), *arrays), tile)

        return run(self.views[1], jnp.asarray(slot, jnp.int32), *(x for x, _ in operands))


def _chunk_address(start: ir.Value, row: ir.Value, turn: ir.Value, chunk: ir.Value, rows: int, width: int) -> ir.Value:
    """Takes panels of so many rows and bytes, in which the swizzle flips the bits `turn` of a chunk's number."""
    panel, chunk = split_by(chunk, width // _CHUNK)
    offset = arith.addi(times(arith.addi(times(panel, rows), row), width), times(arith.xori(chunk, turn), _CHUNK))
    return arith.addi(start, offset)


class _Place:
    """Addresses in one slot."""

    def __init__(self, tiles: QuantisedTiles, memory: ir.Value, slot: ir.Value) -> None:
        self.tiles = tiles
        self.thread = split_by(mgpu.utils.thread_idx(), WARPS * LANES)[1]
        start = llvm.ptrtoint(slot.type, mgpu.utils.memref_ptr(memory))
        self.start = arith.addi(start, times(slot, tiles.panels * tiles.rows * tiles.columns))

    def words(self, row: ir.Value, chunk: int, second: ir.Value | None = None, transposed: bool = False) -> list[Any]:
        """Loads four squares of 8 rows by 16 bytes. Each lane names one row, in `chunk` or the `second` of a pair."""
        columns = self.tiles.columns
        panel, chunk = divmod(chunk, self.tiles.columns // _CHUNK)
        turn = split_by(split_by(row, 128 // columns)[0], columns // _CHUNK)[1]
        turn = arith.xori(turn if second is None else arith.xori(turn, second), mgpu.c(chunk, row.type))
        address = arith.addi(self.start, arith.addi(times(row, columns), times(turn, _CHUNK)))
        form = ".trans" * transposed
        offset = panel * self.tiles.rows * columns
        ptx = f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {{$0, $1, $2, $3}}, [$4 + {offset}];"
        return run_ptx(ptx, [row.type] * 4, [address], "=r,=r,=r,=r,r,~{memory}")

    def dequantise_into(self, destination: ir.Value, to: Tiles, dtype: Any) -> None:
        """Neighbouring threads take neighbouring rows, which a swizzle keeps in different banks.

        With fewer rows than threads, those that share a row take its chunks in turn.
        """
        tiles = self.tiles
        growth = 2 * per_element(tiles.dtype)  # chunks from one that is stored
        sharers = WARPS * LANES // tiles.rows
        sharer, row = split_by(split_by(fresh_thread_index(), WARPS * LANES)[1], tiles.rows)
        turn = split_by(split_by(row, 128 // tiles.columns)[0], tiles.columns // _CHUNK)[1]
        source = _chunk_address(self.start, row, turn, sharer, tiles.rows, tiles.columns)
        band, row_in_band = split_by(row, to.band_rows)
        start = arith.addi(llvm.ptrtoint(row.type, destination), times(band, to.panels * to.band_rows * 2 * PANEL))
        target = _chunk_address(start, row_in_band, split_by(row, 8)[1], times(sharer, growth), to.band_rows, 2 * PANEL)

        def load(chunk: int) -> list[Any]:
            panel, column = divmod(chunk * _CHUNK, tiles.columns)
            ptx = f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4 + {panel * tiles.rows * tiles.columns}];"
            return run_ptx(
                ptx, [row.type] * 4, [arith.xori(source, mgpu.c(column, row.type))], "=r,=r,=r,=r,r,~{memory}"
            )

        def store(chunk: int, words: Sequence[ir.Value]) -> None:
            panel, column = divmod(chunk * _CHUNK, 2 * PANEL)
            ptx = f"st.shared.v4.b32 [$0 + {panel * to.band_rows * 2 * PANEL}], {{$1, $2, $3, $4}};"
            run_for_effect(ptx, [arith.xori(target, mgpu.c(column, row.type)), *words], "r,r,r,r,r")

        def convert(chunk: int, stored: list[Any]) -> None:
            pairs = (pair for word in stored for pair in neighbours_of(word, tiles.dtype, dtype))
            for i, words in enumerate(itertools.batched(pairs, 4)):
                store(chunk * growth + i, words)

        turns, rest = divmod(to.panels * 2 * PANEL // _CHUNK // growth, sharers)
        loaded = [load(i * sharers) for i in range(min(turns, _LOADS_AHEAD))]
        for i in range(turns):
            convert(i * sharers, loaded[i])
            if i + _LOADS_AHEAD < turns:
                loaded.append(load((i + _LOADS_AHEAD) * sharers))
        if rest:
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, sharer, mgpu.c(rest, row.type))):
                convert(turns * sharers, load(turns * sharers))

    def zero_row(self) -> None:
        tiles = self.tiles
        address = arith.addi(self.start, times(self.thread, tiles.columns))
        for panel, column in np.ndindex(tiles.panels, tiles.columns // _CHUNK):
            ptx = f"st.shared.v4.b32 [$0 + {panel * tiles.rows * tiles.columns + column * _CHUNK}], {{0, 0, 0, 0}};"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [address], ptx, "r,~{memory}", has_side_effects=True)
