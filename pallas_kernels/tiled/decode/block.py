"""One block's work in a decode: a few queries of one KV head, on one part of the keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.machine import machine
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows, Running
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.merge import Outlet
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.faults import Flag
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.kv_stream import KeyStream, allocate_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles, tile_bytes

BLOCKS_PER_MULTIPROCESSOR = 2
_MOST_STAGES = 4


def stages_for(stage_bytes: int, other_bytes: int = 0) -> int:
    """Returns the stages that leave room for a second block. But two come before that, if they fit at all."""
    beside_another = (tiles.room_for_tiles() // BLOCKS_PER_MULTIPROCESSOR - other_bytes) // stage_bytes
    alone = (tiles.room_for_tiles() - other_bytes) // stage_bytes
    return min(_MOST_STAGES, max(beside_another, min(2, alone), 1))


class Shared(NamedTuple):
    k: Pipeline
    v: Pipeline
    queries: Tiles | None  # a quantised cache's stay in registers


class DecodeBlock(NamedTuple):
    problem: Attention
    rows: QueryRows
    head: Array  # of K and V
    stream: KeyStream
    locate: Callable[[Array, Any], tuple[Array, Array, Array]]
    """From row numbers and their layout, to rows of q, heads, and rows of the results. A row with no query has -1."""
    takes_sinks: Array | bool
    outlet: Outlet
    is_shared: bool = False  # whether the rows are those of many requests, on their common prefix

    def is_bad(self) -> Flag:
        """A NaN in one part reaches all of the request's rows in the merge, so each looks at its own pages alone."""
        problem = self.problem
        request = self.stream.request
        first_key, end_key = self.stream.tiles.key_range()
        lacks_pages = faults.lacks_pages(problem, request, first_key, end_key, IN_WARP)
        if self.is_shared:
            return lacks_pages
        return faults.any_of(
            lacks_pages, problem.queries.is_bad(request.index), faults.has_bad_numbers(problem, request, IN_WARP)
        )

    def start(self) -> None:
        stream = self.stream
        steps = jnp.minimum(stream.k.stages, stream.tiles.total)
        pl.loop(0, steps)(lambda i: stream.fill(i, stream.loads(self.problem.keys, self.head, i)))

    def scan[Carry](self, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """Memory is the limit, so one warpgroup both fetches and computes."""
        stream = self.stream
        stages = self.stream.k.stages
        steps = self.stream.tiles.total

        def advance(i: Array, carry: Carry) -> Carry:
            ahead = stream.loads(self.problem.keys, self.head, jnp.minimum(i + stages, steps - 1))
            carry = step(i, carry)
            machine().publish()  # every warp has finished with the slots before they are refilled
            pl.when(i + stages < steps)(lambda: stream.fill(i + stages, ahead))
            return carry

        return lax.fori_loop(0, steps, advance, carry)


class UnquantisedKeys:
    """Attends to keys of q's type, with 64 queries on the rows of a warpgroup's products."""

    height = ROWS

    @staticmethod
    def keys(problem: Attention) -> int:
        """Returns the number of keys in a tile."""
        return 2 * ROWS if max(problem.keys.dims) * problem.q.dtype.itemsize <= 2 * PANEL else ROWS

    @classmethod
    def allocate(cls, problem: Attention) -> Shared:
        key_dim = problem.q.shape[-1]
        keys = cls.keys(problem)
        size = problem.q.dtype.itemsize
        stage_bytes = sum(tile_bytes(keys, dim, size) for dim in problem.keys.dims)
        stages = stages_for(stage_bytes, tile_bytes(ROWS, key_dim, size))
        k, v = allocate_pipelines(problem.keys, keys, stages)
        return Shared(k, v, Tiles.allocate(1, ROWS, key_dim, problem.q.dtype))

    @staticmethod
    def attend(block: DecodeBlock, queries: Tiles) -> None:
        rows = block.rows
        stream = block.stream
        output = Fragment(ROWS, stream.v.tiles.panels * stream.v.tiles.columns)
        slopes = rows.slopes()

        def step(i: Array, carry: tuple[Running, Array]) -> tuple[Running, Array]:
            running, out = carry
            products = tiles.row_products(queries, 0, stream.k.tiles, stream.keys(i))
            running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), slopes)
            out *= output.per_row(rescale)
            return running, tiles.add_weighted_rows(
                out, weights.astype(queries.dtype), stream.v.tiles, stream.values(i)
            )

        block.start()
        query_row, head, result_row = block.locate(rows.numbers(), ROW_LAYOUT)
        q = indexed.load_rows(block.problem.q, (query_row, head), Fragment(ROWS, queries.panels * queries.columns))
        running = Running.empty(block.is_bad())  # while q and the first keys are on their way
        queries.write(0, q)
        machine().publish()  # the tensor cores see the queries
        results = rows.finish(*block.scan(step, (running, output.full(0.0))), takes_sinks=block.takes_sinks)
        block.outlet.store(output, (result_row, head), 0, results)
