"""The float32 sums to which all blocks of the fast backward pass add their shares of q's gradient, in any order."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed, intrinsics, jax_private
from pallas_kernels.aliases import Int, Ref, like
from pallas_kernels.integers import split
from pallas_kernels.launch import block_index, launch
from pallas_kernels.problem import Attention
from pallas_kernels.registers import F32, WARP_ROWS, Fragment
from pallas_kernels.score import Scalar
from pallas_kernels.tiles import PANEL, ROWS, panels_for

_SPARE_ROWS = 2 * ROWS  # for the last tile to overhang
_COLUMNS = 32  # that fill one 128-byte swizzle row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuerySums:
    values: Ref  # [heads, rows, whole panels]

    @classmethod
    def of(cls, problem: Attention) -> "QuerySums":
        rows, heads, dim = problem.q.shape
        return cls(jax.ShapeDtypeStruct((heads, rows + _SPARE_ROWS, panels_for(dim) * PANEL), F32))

    @staticmethod
    def allocate_staging(count: int) -> Any:
        """Squares in shared memory, each with a view for TMA and one for threads, as in `Tiles`."""
        if jax_private.interpreting():
            return None
        shape = count, PANEL // _COLUMNS, ROWS, _COLUMNS
        swizzle, tiling = plgpu.SwizzleTransform(128), plgpu.TilingTransform((8, _COLUMNS))  # type: ignore[abstract]
        return plgpu.RefUnion(*(plgpu.SMEM(shape, F32, transforms=one) for one in ((swizzle,), (tiling, swizzle))))

    def clear(self, head: Array, first_row: Array, count: Array, most: int) -> None:
        tile = self._tile(most)
        row = jnp.where(tile.row_numbers() < count, first_row + tile.row_numbers(), -1)
        indexed.store_rows(self.values, (head, row), tile.full(0.0), tile)

    def add(
        self, place: tuple[Array, Array, Int], square: Array, kept: tuple[Array, Array], staging: Any, slot: Int
    ) -> None:
        """Starts adding a range of a square's rows at a head, row and column. The others may hold NaN.

        Each warp sends its own rows. Before a block ends, it must wait for those copies to have read the staging.
        """
        (head, first_row, first_column), (first, end), tile = place, kept, Fragment(*square.shape)
        halves = range(PANEL // _COLUMNS)

        def trimmed() -> Array:
            row = tile.per_row(tile.row_numbers())
            return jnp.where((row >= first) & (row < end), square, 0.0)

        def stage(values: Array) -> None:
            for half in halves:
                staging[1][slot, half] = values[:, half * _COLUMNS : (half + 1) * _COLUMNS]

        def send(warp: Array) -> None:
            for half in halves:
                source = staging[0].at[slot, half, pl.ds(warp * WARP_ROWS, WARP_ROWS)]
                rows, columns = (
                    pl.ds(first_row + warp * WARP_ROWS, WARP_ROWS),
                    pl.ds(first_column + half * _COLUMNS, _COLUMNS),
                )
                plgpu.copy_smem_to_gmem(
                    source, self.values.at[head, rows, columns], reduction_op="add", commit_group=False
                )
            plgpu.commit_smem_to_gmem_group()

        if jax_private.interpreting():  # it runs one block at a time, and has no copies that add
            self.values[head, pl.ds(first_row, ROWS), pl.ds(first_column, PANEL)] += trimmed()
            return
        intrinsics.each_warp(lambda _: plgpu.wait_smem_to_gmem(0, wait_read_only=True))  # the last square has left
        stage(square)
        pl.when((first > 0) | (end < ROWS))(lambda: stage(trimmed()))
        intrinsics.commit_own_rows()
        intrinsics.each_warp(send)

    def finish(self, problem: Attention) -> Array:
        """Returns the gradient of q."""
        (rows, heads, _), tile = problem.q.shape, self._tile(32, run=8)

        def body(inputs: tuple[Ref, Scalar], gradient: Ref, _scratch: None) -> None:
            (sums, scale), (block, head) = inputs, split(block_index(), heads)
            row = tile.row_numbers() + block * tile.rows
            indexed.store_rows(gradient, (row, head), indexed.load_rows(sums, (head, row), tile) * scale[0], tile)

        inputs = self.values, problem.scores.scale
        return launch("round_query_sums", body, inputs, like(problem.q), blocks=pl.cdiv(rows, tile.rows) * heads)

    def _tile(self, rows: int, run: int = 4) -> Fragment:
        return Fragment.streaming(self.values.shape[-1], run=run, max_columns=128, rows=rows)
