"""Takes tiles of queries past the keys that they see: dense, packed or paged.

A block is one warpgroup, which both fetches and computes, and has one tile of queries. Two blocks share a
multiprocessor where they fit, and while one of them is in its softmax, the other has the tensor cores.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import machine
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.mma.key_feed import KeyBuffers, KeyFeed
from pallas_kernels.mma.products import Matrix
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Attention
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.schedule import Work
from pallas_kernels.tiled.memory import copies
from pallas_kernels.tiled.memory.copies import Panels, Rows
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for, room_for_tiles, tile_bytes
from pallas_kernels.tiled.query_tiles import Inputs, QueryTiling, pack_of, result_index

_BLOCKS_PER_MULTIPROCESSOR = 2  # that its registers allow


def choose_tiling(target: Target, problem: Attention, *, forward: bool) -> QueryTiling:
    """Takes the largest tiles of which two blocks fit in shared memory, or else of which one does."""
    itemsize = problem.q.dtype.itemsize
    width = max(problem.q.shape[-1], problem.value_dim)

    def size(bands: int, keys: int) -> int:
        queries = bands * (1 if forward else 2) * tile_bytes(ROWS, width, itemsize)
        return queries + KeyBuffers.size(problem.keys, keys, itemsize)

    sizes = [ROWS] if problem.keys.is_quantised else [ROWS, ROWS // 2]
    bands = [2, 1] if forward and _suits_two_bands(target, problem) else [1]
    choices = [(count, keys) for count in bands for keys in sizes]
    for at_once in (_BLOCKS_PER_MULTIPROCESSOR, 1):
        for count, keys in choices:
            if at_once * size(count, keys) <= room_for_tiles():
                tiling = QueryTiling(bands=count, keys=keys, pack=pack_of(problem))
                return tiling.spread(target, problem, at_once) if forward else tiling
    return QueryTiling(bands=1, keys=ROWS // 4, pack=pack_of(problem))


def _suits_two_bands(target: Target, problem: Attention) -> bool:
    """Two halve the loads from shared memory for each product. They leave no registers for options."""
    queries = problem.queries
    scores = problem.scores
    plain = bool(scores.plain_factor) and scores.dropout is None and not problem.keys.is_quantised
    plain &= problem.visibility.tree is None and not problem.visibility.masks
    small = problem.value_dim <= 128 and problem.q.dtype.itemsize == 2
    tall = queries.rows // queries.count * pack_of(problem) >= 2 * ROWS
    many = queries.rows * problem.heads >= 2 * ROWS * _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    return plain and small and tall and many


class Shared(NamedTuple):
    queries: Tiles  # a tile for each band, and then one for each band's cotangents. Results leave through them
    keys: KeyBuffers


class Job(NamedTuple):
    """A block's tile of queries, whose copies have been started."""

    bands: list[QueryRows]
    feed: KeyFeed
    tiles: Tiles
    is_first: Array | bool  # among the parts
    is_bad: Flag  # whether the request has a bad value. Only a forward pass looks

    def queries(self) -> list[Matrix]:
        return [Matrix.tile(self.tiles, band) for band in range(len(self.bands))]

    def cotangents(self) -> list[Matrix]:
        return [Matrix.tile(self.tiles, len(self.bands) + band) for band in range(len(self.bands))]

    def ended(self) -> "Job":
        """Ends the loop over the keys. Indices are computed anew from here on, so that none holds a register in it."""
        copies.await_copies()
        return self._replace(bands=[replace(x, first_token=intrinsics.uniform(x.first_token)) for x in self.bands])

    def write_tile(self, ref: Ref, band: int, values: Array) -> None:
        """16-bit results pass through the band's tile, so that each thread stores 16 bytes at once."""
        rows = self.bands[band]
        if ref.dtype != self.tiles.dtype or ref.dtype.itemsize != 2:
            indexed.store_rows(ref, result_index(rows), values, Fragment(*values.shape))
            return
        self.tiles.write(band, values)
        machine().publish()
        place = result_index(rows, copies.row_numbers(ROWS))
        panels = Panels.of(self.tiles, band, ROWS, panels=range(panels_for(ref.shape[-1])))
        copies.store(panels, Rows.at(ref, place, place[0] >= 0))


def sweep(
    name: str,
    tiling: QueryTiling,
    serve: Callable[[Job, Inputs, Any], None],
    inputs: Inputs,
    outputs: Any,
    skip: int = 0,
) -> Any:
    """Runs `serve(job, inputs, outputs)` for every job. Requests of up to `skip` queries count as empty."""
    problem = inputs.problem

    def body(inputs: Inputs, outputs: Any, shared: Shared) -> None:
        work = tiling.schedule(inputs.problem, skip).locate(block_index())
        pl.when(work.exists)(lambda: serve(_start(inputs, tiling, work, skip, shared), inputs, outputs))

    width = max(problem.q.shape[-1], problem.value_dim)
    queries = Tiles.allocate(tiling.bands * len(inputs.sources), ROWS, width, problem.q.dtype)
    shared = Shared(queries, KeyBuffers.allocate(problem.keys, tiling.keys, problem.q.dtype))
    inputs = inputs._replace(lists=list_tiles(problem, tiling.shape))
    blocks = tiling.schedule(problem, skip).tasks
    return launch(name, body, inputs, outputs, blocks=blocks, scratch=shared, manual_barriers=True)


def _start(inputs: Inputs, tiling: QueryTiling, work: Work, skip: int, shared: Shared) -> Job:
    problem = inputs.problem
    forward = inputs.is_forward
    has_bad_rows = forward and problem.queries.is_bad(work.request)
    request, key_tiles = tiling.resolve(problem, inputs.lists, work, skip, has_bad_rows)
    bands = [tiling.rows(problem, work, request, band) for band in range(tiling.bands)]
    for i, source in enumerate(inputs.sources):
        for band, rows in enumerate(bands):
            token, head = rows.token_and_head(copies.row_numbers(ROWS))
            panels = Panels.of(shared.queries, i * tiling.bands + band, ROWS)
            copies.fetch(panels, Rows.at(source, (request.source + token, head), token < request.length))
    kv_head = divide(tiling.first_head(work), problem.group)
    feed = KeyFeed(problem.keys, shared.keys, request, kv_head, key_tiles, values_first=not forward)
    feed.start()
    is_bad: Flag = False
    if forward:
        lacks_pages = faults.lacks_pages(problem, request, 0, MAX_ROWS, IN_WARP)
        is_bad = faults.any_of(has_bad_rows, lacks_pages, faults.has_bad_numbers(problem, request, IN_WARP))
    return Job(bands, feed, shared.queries, tiling.is_first_part(work), is_bad)
