"""How both kernels for the gradients of k and v move their tiles."""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import sized
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, STRIP_TILE, Fragment
from pallas_kernels.device.launch import block_index
from pallas_kernels.device.machine import Window, traced_card
from pallas_kernels.hopper.key_copies import tile_loads
from pallas_kernels.problems.backward import RowTerms
from pallas_kernels.problems.keys import ContiguousKeys, PagedKeys
from pallas_kernels.tiled.backward.key_rows import KeyRows, Place
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


def fetch_keys(rows: KeyRows, k: Pipeline, v: Pipeline) -> None:
    loads = tile_loads(rows.problem.keys, rows.request.index, rows.work.head, rows.first_key, ROWS)
    k.fill(rows.me, loads.k)
    v.fill(rows.me, loads.v)


def prefetch_later_keys(rows: KeyRows) -> None:
    """Asks the L2 cache for the keys of the block that should start when this one ends. A thread takes one panel."""
    keys = rows.problem.keys
    if not isinstance(keys, ContiguousKeys) or rows.problem.visibility.masks or rows.tiling.parts > 1:
        return
    target = traced_card().target
    assert target is not None
    work = rows.tiling.schedule(rows.problem).locate(block_index() + target.multiprocessors)
    row = STRIP_TILE.row_numbers() + keys.segments.start(work.request) + work.first_token + rows.me * ROWS
    index = STRIP_TILE.per_row(row), work.head, STRIP_TILE.column_numbers() * (PANEL // STRIP_TILE.run)
    for source in (keys.k, keys.v):
        indexed.prefetch(source, index, STRIP_TILE.layout)


def receive_keys(rows: KeyRows, pipeline: Pipeline) -> None:
    """Waits for a tile of K or V, and zeroes the rows that no query sees."""
    first, end = rows.request.live_keys()
    pipeline.tiles.keep_rows(pipeline.wait(rows.me), first - rows.first_key, end - rows.first_key)


def fetch_terms(rows: KeyRows, table: TermTable, place: Place, terms: Ref, barrier: Ref) -> None:
    first_column = table.first_column(rows.problem.queries, rows.request.index)
    columns = pl.ds(first_column + place.token, rows.tiling.tokens)
    plgpu.copy_gmem_to_smem(sized.memory_of(table.values).at[place.head, :, columns], terms, barrier)


def load_terms(terms: Ref, tile: Fragment) -> RowTerms:
    """Returns each query's terms, repeated down its column."""
    vectors = (plgpu.load(terms.at[i], layout=tile.column_layout, optimized=False) for i in range(terms.shape[0]))
    return RowTerms(*map(tile.per_column, vectors))


def write_gradient(rows: KeyRows, ref: Ref, gradient: Array, staging: Tiles) -> None:
    """The caller waits for the copy before it ends."""
    keys = rows.problem.keys
    if isinstance(keys, PagedKeys) or rows.tiling.parts > 1:
        rows.store(ref, gradient)
        return

    def by_tma() -> None:
        own = pl.ds(keys.segments.start(rows.work.request) + rows.first_key, ROWS)
        staging.write(rows.me, gradient)
        plgpu.commit_smem()
        staging.store(rows.me, 0, Window(ref, (own, rows.work.head)))
        plgpu.commit_smem_to_gmem_group()

    lax.cond(rows.are_all_live(), by_tma, lambda: rows.store(ref, gradient))
