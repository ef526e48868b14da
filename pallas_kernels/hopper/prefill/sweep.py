"""Takes tiles of queries past the keys that they see: dense, packed or paged.

A block stays on its multiprocessor and works through tiles of queries. The producer warpgroup claims them and
fetches their keys, last to first, running ahead into the next tile. The consumers hold 64 query rows each, and
while one of them is in its softmax, another has the tensor cores. On a quantised cache, V may have a second producer.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import sized
from pallas_kernels.core.integers import divide, unravel
from pallas_kernels.core.sizes import are_same, if_less, least, varies
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch, warpgroup_index
from pallas_kernels.device.machine import Window
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.device.squares import store_square
from pallas_kernels.device.warp_scan import WarpScan
from pallas_kernels.hopper.key_copies import arrivals, share_out
from pallas_kernels.hopper.prefill.columns import Columns, Exchange
from pallas_kernels.hopper.prefill.dequantise import (
    allocate_dequantised_pipelines,
    allocate_stored_pipelines,
    fill_dequantised,
)
from pallas_kernels.hopper.prefill.tiling import PrefillTiling
from pallas_kernels.hopper.prefill.transposed_values import TransposedKeys
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Request
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.memory.kv_stream import KeyStream, allocate_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline, take_roles
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for
from pallas_kernels.tiled.query_tiles import Inputs, result_index

_SCAN = WarpScan(lean=True)


class _Verdict(NamedTuple):
    """The producer finds this out. In a consumer it would take registers from the loop over the keys."""

    is_bad: Flag = False
    has_bad_rows: Flag = False  # then all of its span counts as live, and gets NaN


class _Outputs(NamedTuple):
    results: Any
    counter: Ref | None  # of the tasks that blocks have claimed beyond their first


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
                rows = _of_head(ref, self.rows.request.start, self.rows, member)
                tiles.narrowed(values.shape[1]).store(slot, member * self.rows.tokens, rows, first_panel=first_panel)
            plgpu.commit_smem_to_gmem_group()

        if ref.dtype == tiles.dtype:  # TMA is faster, but cannot stop at the end of a span
            lax.cond(self.rows.first_token + self.rows.tokens <= self.rows.request.span, by_tma, by_threads)
        else:
            by_threads()


class Shared(NamedTuple):
    queries: Pipeline  # a slot has a tile per consumer and source
    work: Ref  # what each slot of queries is for, and the verdict on its request
    claimed: Ref  # passes a claimed task from one thread to its warpgroup
    k: Pipeline
    v: Pipeline
    quantised: tuple[Pipeline, ...] | None  # a quantised cache's tiles, on their way to `k` and `v`
    outputs: Tiles | None  # a tile for each consumer, if the queries' are too narrow to hold them
    exchange: Exchange | None


def sweep(
    name: str,
    target: Target,
    tiling: PrefillTiling,
    serve: Callable[[Job, Inputs, Any], None],
    inputs: Inputs,
    outputs: Any,
    *,
    skip: int = 0,
) -> Any:
    """Runs `serve(job, inputs, outputs)` for every job. Requests of up to `skip` queries count as empty.

    With several parts, the outputs have the rows of each in turn.
    """
    problem = inputs.problem
    forward = inputs.d_out is None
    widths = [source.shape[-1] for source in inputs.sources]
    consumers = tiling.bands * tiling.sharers
    stages = tiling.query_stages
    tasks = tiling.schedule(problem, skip).tasks
    blocks = least(tasks, target.multiprocessors)

    def body(inputs: Inputs, outputs: _Outputs, shared: Shared) -> None:
        block = _Block(inputs.problem, inputs.lists, inputs.sources, tiling, skip, shared, warpgroup_index(), forward)
        produce = functools.partial(block.produce, outputs.counter, blocks)
        if tiling.producers > 1:
            produce = functools.partial(lax.cond, block.me == consumers, produce, block.produce_values)
        consume = functools.partial(block.consume, lambda job: serve(job, inputs, outputs.results))
        take_roles(block.me, consumers, tiling.registers, produce, consume)

    keys = problem.keys
    dtype = problem.q.dtype
    queries = Tiles.allocate(
        stages * tiling.bands * len(widths), ROWS, max(*widths, 0 if dtype == FP8 else problem.value_dim), dtype
    )
    copies = sum(arrivals(tiling.bands * tiling.pack * panels_for(width, dtype.itemsize)) for width in widths)
    if keys.is_quantised:
        k, v = allocate_dequantised_pipelines(keys, dtype, tiling.keys, tiling.key_stages, consumers)
    elif isinstance(keys, TransposedKeys):
        k = allocate_pipelines(keys, tiling.keys, tiling.key_stages, consumers)[0]
        v = keys.allocate_values(tiling.key_stages, consumers)
    else:
        k, v = allocate_pipelines(keys, tiling.keys, tiling.key_stages, consumers, banded_values=forward)
    shared = Shared(
        Pipeline.allocate(queries, stages, copies=copies, consumers=consumers + tiling.producers - 1),
        plgpu.SMEM((stages, len(Work._fields) + len(_Verdict._fields)), jnp.int32),
        plgpu.SMEM((1,), jnp.int32),
        k,
        v,
        allocate_stored_pipelines(problem, tiling.keys) if keys.is_quantised else None,
        Tiles.allocate(consumers, ROWS, problem.value_dim, jnp.bfloat16) if dtype == FP8 else None,
        Exchange.allocate(problem) if tiling.sharers > 1 else None,
    )
    inputs = inputs._replace(lists=list_tiles(problem, tiling.shape))
    counters = if_less(blocks, tasks, 1, 0)  # zeroing one takes as long as a launch
    counter = None if are_same(counters, 0) else jnp.zeros(counters, jnp.int32)
    options: dict[str, Any] = {"scratch": shared, "warpgroups": consumers + tiling.producers, "manual_barriers": True}
    return launch(name, body, inputs, _Outputs(outputs, counter), blocks=blocks, **options).results


@dataclass(frozen=True)
class _Block:
    """A job is one tile of queries, and a step one tile of keys. Both are counted over the block's life."""

    problem: Attention
    lists: TileLists | None
    sources: list[Ref]
    tiling: PrefillTiling
    skip: int
    shared: Shared
    me: Array  # this warpgroup
    forward: bool

    def produce(self, counter: Ref | None, blocks: int) -> None:
        schedule = self.tiling.schedule(self.problem, self.skip)
        shortcut = schedule.shortcut()
        locate = schedule.locator()
        shared = self.shared

        def nth_task(number: Array) -> Array:
            return number if shortcut is None else shortcut.task(number)

        def claim(task: Array) -> Array:
            """Returns how many tasks have been claimed. Without a counter, each block has only its first."""
            if counter is None:
                return task
            increment = functools.partial(intrinsics.fetch_and_increment, sized.memory_of(counter), shared.claimed)
            return (
                lax.cond(jnp.asarray(counter.shape[0]) > 0, increment, lambda: task)
                if varies(*counter.shape)
                else increment()
            )

        def serve(work: Work, job: Array, step: Array, cleared: Array) -> tuple[Array, Array, Array]:
            has_bad_rows = self.forward and self.problem.queries.is_bad(work.request)
            request, key_tiles = self._resolve(work, has_bad_rows)
            kv_head = divide(self.tiling.first_head(work), self.problem.group)
            is_bad, cleared = self._inspect(work, request, cleared)
            self._post(job, work, request, _Verdict(faults.any_of(is_bad, has_bad_rows), has_bad_rows))
            stream = KeyStream(shared.k, shared.v, request, key_tiles, step)
            keys = self.problem.keys
            if shared.quantised is not None:
                fill_dequantised(
                    stream, shared.quantised, keys, kv_head, (0, 1) if self.tiling.producers == 1 else (0,)
                )
            elif isinstance(keys, TransposedKeys):
                keys.fill(stream, kv_head)
            elif self.tiling.keys_first:
                stream.fill_keys_first(keys, kv_head)
            else:
                pl.loop(0, key_tiles.total)(lambda i: stream.fill(i, stream.loads(keys, kv_head, i)))
            return job + 1, step + key_tiles.total, cleared

        def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            task, *progress = carry
            work = locate(task)
            after = lax.cond(work.exists, lambda: serve(work, *progress), lambda: tuple(progress))
            return nth_task(blocks + claim(task)), *after

        zero = block_index() * 0
        start: tuple[Array, ...] = nth_task(block_index()), zero, zero, zero - 1
        _, job, _, _ = lax.while_loop(lambda carry: carry[0] < schedule.tasks, advance, start)
        end = Work(zero, zero, zero, zero)
        self._post(job, end, self._resolve(end, False)[0], _Verdict())

    def produce_values(self) -> None:
        """The second producer learns its jobs as a consumer does."""
        shared = self.shared

        def advance(carry: tuple[Work, Array, Array]) -> tuple[Work, Array, Array]:
            work, job, step = carry
            request, key_tiles = self._resolve(work, self._verdict(shared.queries.slot(job)).has_bad_rows)
            shared.queries.release(job)
            kv_head = divide(self.tiling.first_head(work), self.problem.group)
            stream = KeyStream(shared.k, shared.v, request, key_tiles, step)
            assert shared.quantised is not None
            fill_dequantised(stream, shared.quantised, self.problem.keys, kv_head, sides=(1,))
            return self._receive(job + 1), job + 1, step + key_tiles.total

        lax.while_loop(lambda carry: carry[0].exists != 0, advance, (self._receive(0), self.me * 0, self.me * 0))

    def consume(self, serve: Callable[[Job], None]) -> None:
        queries = self.shared.queries
        me = self.me
        band = me if self.tiling.sharers == 1 else me * 0
        columns = Columns(self.shared.v.tiles, self.shared.exchange, me)

        def advance(carry: tuple[Work, Array, Array]) -> tuple[Work, Array, Array]:
            work, job, step = carry
            is_bad, has_bad_rows = self._verdict(queries.slot(job))
            request, key_tiles = self._resolve(work, has_bad_rows)
            rows = self.tiling.rows(self.problem, work, request, band)
            tile = self._first_tile(queries.slot(job), band)

            def release_earlier() -> None:
                """By now the last job's output has left its tile, so this does not stall."""
                if queries.stages > 1:
                    pl.when(job > 0)(lambda: self._release(job - 1))

            def multiplied() -> None:
                if self._releases_early:
                    queries.release(job)

            in_tiles = (queries.tiles, tile) if self.shared.outputs is None else (self.shared.outputs, me)
            staging = None if self._releases_early else in_tiles
            is_first = self.tiling.is_first_part(work)
            stream = KeyStream(self.shared.k, self.shared.v, request, key_tiles, step)

            def take_part() -> None:
                differs = self.tiling.consumers_differ and self.lists is None
                with stream.seen_by(rows.first_token, rows.tokens) if differs else nullcontext(stream) as own:
                    serve(
                        Job(
                            rows,
                            own,
                            queries.tiles,
                            tile,
                            release_earlier,
                            multiplied,
                            staging,
                            is_first,
                            is_bad,
                            columns,
                        )
                    )

            def sit_out() -> None:
                release_earlier()
                multiplied()
                stream.pass_over(0, key_tiles.total)

            if self._has_short_spans:
                lax.cond(rows.first_token < request.span, take_part, sit_out)
            else:
                take_part()
            if queries.stages == 1 and not self._releases_early:
                self._release(job)
            return self._receive(job + 1), job + 1, step + key_tiles.total

        lax.while_loop(lambda carry: carry[0].exists != 0, advance, (self._receive(0), me * 0, me * 0))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    @property
    def _releases_early(self) -> bool:
        """Whether results leave from registers, so that the only slot for queries can be refilled meanwhile."""
        return self.shared.queries.stages == 1 and self.tiling.sharers == 1

    @property
    def _has_short_spans(self) -> bool:
        """Whether this is a large packed batch whose mean span ends within the first consumer's rows."""
        queries = self.problem.queries
        is_large = queries.summary is not None
        return is_large and not self.skip and queries.rows <= queries.count * self.tiling.tokens

    def _inspect(self, work: Work, request: Request, cleared: Array) -> tuple[Flag, Array]:
        """Returns whether a request has bad keys or options, and the last request whose pages were all found.

        The next job is mostly that one's too.
        """
        if not self.forward:
            return False, cleared
        end_key = jnp.where(work.request == cleared, 0, MAX_ROWS)
        lacks_pages = faults.lacks_pages(self.problem, request, 0, end_key, _SCAN)
        if lacks_pages is not False:
            cleared = jnp.where(lacks_pages | (request.length == 0), -1, work.request)
        return faults.any_of(lacks_pages, faults.has_bad_numbers(self.problem, request, _SCAN)), cleared

    def _receive(self, job: Int) -> Work:
        slot = self.shared.queries.wait(job)
        return Work(*(self.shared.work[slot, i] for i in range(len(Work._fields))))

    def _verdict(self, slot: Array) -> _Verdict:
        if not self.forward:
            return _Verdict()
        is_bad, has_bad_rows = (self.shared.work[slot, len(Work._fields) + i] != 0 for i in range(2))
        return _Verdict(is_bad, self.problem.queries.may_be_bad and has_bad_rows)

    def _resolve(self, work: Work, has_bad_rows: Flag) -> tuple[Request, Any]:
        return self.tiling.resolve(self.problem, self.lists, work, self.skip, has_bad_rows)

    def _first_tile(self, slot: Array, consumer: Array) -> Array:
        return (slot * self.tiling.bands + consumer) * len(self.sources)

    def _post(self, job: Array, work: Work, request: Request, verdict: _Verdict) -> None:
        """Hands the consumers a job. The copies' arrivals publish its description too."""

        def load(queries: Tiles, slot: Array, barrier: Ref) -> None:
            for i, value in enumerate((*work, *verdict) if self.forward else work):
                self.shared.work[slot, i] = jnp.asarray(value, jnp.int32)

            def copy(i: int, panels: int, piece: Array) -> None:
                consumer, member, panel = unravel(piece, (self.tiling.bands, self.tiling.pack, panels))
                rows = self.tiling.rows(self.problem, work, request, consumer)
                source = _of_head(self.sources[i], request.source, rows, member)
                queries.load_panel(self._first_tile(slot, consumer) + i, member * rows.tokens, panel, source, barrier)

            for i, source in enumerate(self.sources):
                panels = panels_for(source.shape[-1], source.dtype.itemsize)
                share_out(self.tiling.bands * self.tiling.pack * panels, functools.partial(copy, i, panels), barrier)

        self.shared.queries.fill(job, load)

    def _release(self, job: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job's output has left its tile
        self.shared.queries.release(job)


def _of_head(ref: Ref, start: Array, rows: QueryRows, member: Int) -> Window:
    """Returns one head's piece of a tile, in a [rows, heads, dim] array."""
    return Window(ref, (pl.ds(start + rows.first_token, rows.tokens), rows.first_head + member))
