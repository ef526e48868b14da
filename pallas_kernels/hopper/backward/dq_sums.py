"""The float32 sums to which all blocks of the fast backward pass add their shares of q's gradient.

Shares arrive by TMA, as squares of [64, 64]. The kernel here ends the pass with d_q = round(scale * sums), in tiles of
32 rows of one head.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import jax_private, sized
from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, WARP_ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.scores import Scalar
from pallas_kernels.tiled.memory import swizzled
from pallas_kernels.tiled.memory.tiles import panels_for

_SPARE_ROWS = 2 * ROWS  # for the last tile to overhang
_COLUMNS = 32  # that fill one 128-byte swizzle row
_HALVES = PANEL // _COLUMNS

type Corner = tuple[Array, Array, Int]
"""The head, first row and first column of a square."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TmaSums:
    values: Ref  # [heads, rows, whole panels], with the columns in the order of `swizzled.store`

    @classmethod
    def of(cls, problem: Attention) -> "TmaSums":
        rows, heads, dim = problem.q.shape
        return cls(jax.ShapeDtypeStruct((heads, rows + _SPARE_ROWS, panels_for(dim) * PANEL), F32))

    @staticmethod
    def allocate_staging(count: int) -> Any:
        swizzle = () if jax_private.interpreting() else (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
        return plgpu.SMEM((count, _HALVES, ROWS, _COLUMNS), F32, transforms=swizzle)

    def clear(self, head: Array, first_row: Array, count: Array, most: int) -> None:
        tile = self._tile(most)
        row = jnp.where(tile.row_numbers() < count, first_row + tile.row_numbers(), -1)
        indexed.store_rows(self.values, (head, row), tile.full(0.0), tile)

    @staticmethod
    def stage(square: Array, kept: tuple[Array, Array], staging: Ref, slot: Int) -> None:
        """Puts a range of a square's rows where TMA sees them, and zeros for the others, which may hold NaN."""
        first, end = kept
        tile = Fragment(*square.shape)

        def store(values: Array) -> None:
            for half in range(_HALVES):
                swizzled.store(staging.at[slot, half], values[:, half * _COLUMNS : (half + 1) * _COLUMNS])

        def trim() -> None:
            row = tile.per_row(tile.row_numbers())
            store(jnp.where((row >= first) & (row < end), square, 0.0))

        store(square)
        pl.when((first > 0) | (end < ROWS))(trim)
        intrinsics.commit_own_rows()

    def send(self, place: Corner, staging: Ref, slot: Int, first: Int = 0, count: int = ROWS) -> None:
        """Starts adding rows of a staged square. The caller commits the copies, and waits for them before it ends."""
        head, row, column = place
        for half in range(_HALVES):
            source = staging.at[slot, half, pl.ds(first, count)]
            window = head, pl.ds(row + first, count), pl.ds(column + half * _COLUMNS, _COLUMNS)
            destination = sized.memory_of(self.values).at[window]
            if jax_private.interpreting():  # it runs one block at a time, and has no copies that add
                destination[...] += source[...]
            else:
                plgpu.copy_smem_to_gmem(source, destination, reduction_op="add", commit_group=False)

    def add(self, place: Corner, square: Array, kept: tuple[Array, Array], staging: Ref, slot: Int) -> None:
        """Stages a square and sends it, with each warp sending its own rows."""

        def send_own(warp: Array) -> None:
            self.send(place, staging, slot, warp * WARP_ROWS, WARP_ROWS)
            plgpu.commit_smem_to_gmem_group()

        intrinsics.each_warp(lambda _: plgpu.wait_smem_to_gmem(0, wait_read_only=True))  # the last square has left
        self.stage(square, kept, staging, slot)
        intrinsics.each_warp(send_own)

    def finish(self, problem: Attention) -> Array:
        """Returns the gradient of q."""
        rows, heads, _ = problem.q.shape
        tile = self._tile(32, run=8)

        def body(inputs: tuple[Ref, Scalar], gradient: Ref, _scratch: None) -> None:
            sums, scale = inputs
            block, head = split(block_index(), heads)
            row = tile.row_numbers() + block * tile.rows
            values = swizzled.in_order(indexed.load_rows(sums, (head, row), tile), tile)
            indexed.store_rows(gradient, (row, head), values * scale[0], tile)

        inputs = self.values, problem.scores.scale
        return launch("round_query_sums", body, inputs, like(problem.q), blocks=pl.cdiv(rows, tile.rows) * heads)

    def _tile(self, rows: int, run: int = 4) -> Fragment:
        return Fragment.streaming(self.values.shape[-1], run=run, max_columns=128, rows=rows)
