"""What a consumer of a sweep is given for one tile of queries, and how its result leaves."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.machine import Window
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.device.squares import store_square
from pallas_kernels.hopper.prefill.columns import Columns
from pallas_kernels.problems.faults import Flag
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.tiles import Tiles
from pallas_kernels.tiled.query_tiles import result_index


class Job(NamedTuple):
    """One warpgroup's share of a tile of queries."""

    rows: QueryRows
    stream: KeyStream
    tiles: Tiles
    slot: Array  # of its queries. The cotangents of its output are in the next
    started: Callable[[], None]  # to be called once, early
    multiplied: Callable[[], None]  # to be called once, after the last product with the queries
    staging: tuple[Tiles, Array] | None  # where its result waits for TMA: in place of the queries, if that fits
    is_first: Array | bool  # among the parts
    is_bad: Flag  # whether the request has a bad value. Only a forward pass looks
    columns: Columns

    def write_tile(self, ref: Ref, values: Array) -> None:
        first_column = self.columns.first
        if self.staging is None:
            for column in range(0, values.shape[1], PANEL):
                store_square(ref, result_index(self.rows), values[:, column : column + PANEL], first_column + column)
            return
        tiles, slot = self.staging
        first_panel = first_column if isinstance(first_column, int) else divide(first_column, PANEL)

        def by_threads() -> None:
            indexed.store_rows(ref, result_index(self.rows), values, Fragment(*values.shape), first_column)

        def by_tma() -> None:
            tiles.write(slot, values, first_panel)
            plgpu.commit_smem()
            for member in range(ROWS // self.rows.tokens):
                rows = rows_of_head(ref, self.rows.request.start, self.rows, member)
                tiles.narrowed(values.shape[1]).store(slot, member * self.rows.tokens, rows, first_panel=first_panel)
            plgpu.commit_smem_to_gmem_group()

        if ref.dtype == tiles.dtype:  # TMA is faster, but cannot stop at the end of a span
            lax.cond(self.rows.first_token + self.rows.tokens <= self.rows.request.span, by_tma, by_threads)
        else:
            by_threads()


def rows_of_head(ref: Ref, start: Array, rows: QueryRows, member: Int) -> Window:
    """Returns one head's piece of a tile, in a [rows, heads, dim] array."""
    return Window(ref, (pl.ds(start + rows.first_token, rows.tokens), rows.first_head + member))
