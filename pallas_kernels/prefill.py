"""Flash attention for many queries: dense, packed or paged.

A block stays on its multiprocessor and works through tiles of queries. One warpgroup claims them and
fetches their keys, last to first, running ahead into the next tile. The others hold 64 query rows each, and
while one of them is in its softmax, the other has the tensor cores.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed, intrinsics, tiles
from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import divide
from pallas_kernels.key_stream import KeyStream, KeyTiles, allocate_rings
from pallas_kernels.launch import block_index, launch, warpgroup_index
from pallas_kernels.primitive import Target
from pallas_kernels.problem import Attention, Request
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.ring import Ring
from pallas_kernels.schedule import Work
from pallas_kernels.softmax import ROW_LAYOUT, QueryRows, Running
from pallas_kernels.tiles import PANEL, ROWS, Tiles, panels_for
from pallas_kernels.tiling import Tiling


class Shared(NamedTuple):
    queries: Ring  # a slot has a tile per reader, which later holds its output
    work: Ref  # what each slot of queries is for
    claimed: Ref  # passes a claimed task from one thread to its warpgroup
    k: Ring
    v: Ring


def prefill(target: Target, problem: Attention, *, skip: int = 0) -> tuple[Array, Array | None]:
    """Attends. Requests of up to `skip` queries are left to another kernel, with their live rows."""
    tiling, key_dim = Tiling.choose(problem), problem.q.shape[-1]
    readers, stages, tasks = tiling.readers, tiling.query_stages, tiling.schedule(problem, skip).tasks
    blocks = min(tasks, target.multiprocessors)

    def body(problem: Attention, outputs: Any, shared: Shared) -> None:
        block, (results, counter) = _Block(problem, tiling, skip, shared, warpgroup_index()), outputs

        @pl.when(block.me == readers)
        def _() -> None:
            plgpu.set_max_registers(tiling.registers[0], action="decrease")
            block.fetch(counter, blocks)

        @pl.when(block.me < readers)
        def _() -> None:
            plgpu.set_max_registers(tiling.registers[1], action="increase")
            block.compute(results)

    queries = Tiles.allocate(stages * readers, ROWS, max(key_dim, problem.value_dim), problem.q.dtype)
    shared = Shared(
        Ring.allocate(queries, stages, copies=readers * tiling.pack * panels_for(key_dim), readers=readers),
        plgpu.SMEM((stages, len(Work._fields)), jnp.int32),
        plgpu.SMEM((1,), jnp.int32),
        *allocate_rings(problem.keys, tiling.keys, tiling.key_stages, readers),
    )
    outputs = problem.result_types(), jnp.zeros(1, jnp.int32) if tasks > blocks else None
    options: dict[str, Any] = {"scratch": shared, "warpgroups": readers + 1, "manual_barriers": True}
    return launch("prefill", body, problem, outputs, blocks=blocks, **options)[0]


@dataclass(frozen=True)
class _Block:
    """A job is one tile of queries, and a step one tile of keys. Both are counted over the block's life."""

    problem: Attention
    tiling: Tiling
    skip: int
    shared: Shared
    me: Array  # this warpgroup

    def fetch(self, counter: Ref | None, blocks: int) -> None:
        schedule, shared = self.tiling.schedule(self.problem, self.skip), self.shared

        def serve(work: Work, job: Array, step: Array) -> tuple[Array, Array]:
            request, key_tiles = self._resolve(work)
            kv_head = divide(work.head * self.tiling.pack, self.problem.group)
            self._post(job, work, request)
            stream = KeyStream(shared.k, shared.v, request, key_tiles, step)
            pl.loop(0, key_tiles.total)(lambda i: stream.fill(i, stream.loads(self.problem.keys, kv_head, i)))
            return job + 1, step + key_tiles.total

        def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (task, job, step), work = carry, schedule.locate(carry[0])
            job, step = lax.cond(work.exists, lambda: serve(work, job, step), lambda: (job, step))
            taken = task if counter is None else intrinsics.fetch_and_increment(counter, shared.claimed)
            return blocks + taken, job, step

        zero = block_index() * 0
        _, job, _ = lax.while_loop(lambda carry: carry[0] < schedule.tasks, advance, (block_index(), zero, zero))
        end = Work(zero, zero, zero, zero)
        self._post(job, end, self._resolve(end)[0])

    def compute(self, results: Any) -> None:
        queries, me = self.shared.queries, self.me

        def receive(job: Int) -> Work:
            slot = queries.wait(job)
            return Work(*(self.shared.work[slot, i] for i in range(len(Work._fields))))

        def advance(carry: tuple[Work, Array, Array]) -> tuple[Work, Array, Array]:
            work, job, step = carry
            request, key_tiles = self._resolve(work)
            rows, tile = self._rows(work, request, me), queries.slot(job) * self.tiling.readers + me

            def release_earlier() -> None:
                """By now the last job's output has left its tile, so this does not stall."""
                if queries.stages > 1:
                    pl.when(job > 0)(lambda: self._release(job - 1))

            stream = KeyStream(self.shared.k, self.shared.v, request, key_tiles, step)
            _write(results, rows, *_attend(rows, stream, queries.tiles, tile, release_earlier), queries.tiles, tile)
            if queries.stages == 1:
                self._release(job)
            return receive(job + 1), job + 1, step + key_tiles.total

        lax.while_loop(lambda carry: carry[0].exists != 0, advance, (receive(0), me * 0, me * 0))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _resolve(self, work: Work) -> tuple[Request, KeyTiles]:
        request, tiling = self.problem.request(work.request), self.tiling
        if self.skip:
            request = replace(request, length=jnp.where(request.length > self.skip, request.length, 0))
        return request, KeyTiles.visible(request, work.first_token, tiling.readers * tiling.tokens, tiling.keys)

    def _rows(self, work: Work, request: Request, reader: Int) -> QueryRows:
        tokens = self.tiling.tokens
        return QueryRows(
            self.problem.scores, request, work.first_token + reader * tokens, work.head * self.tiling.pack, tokens
        )

    def _post(self, job: Array, work: Work, request: Request) -> None:
        """Hands the readers a job. The copies' arrivals publish its description too."""

        def load(queries: Tiles, slot: Array, barrier: Ref) -> None:
            for i, value in enumerate(work):
                self.shared.work[slot, i] = value.astype(jnp.int32)

            @pl.loop(0, self.tiling.readers)
            def _(reader: Array) -> None:
                for row, source in _by_head(self.problem.q, self._rows(work, request, reader)):
                    queries.load(slot * self.tiling.readers + reader, row, source, barrier)

        self.shared.queries.fill(job, load)

    def _release(self, job: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job's output has left its tile
        self.shared.queries.release(job)


def _attend(
    rows: QueryRows, stream: KeyStream, queries: Tiles, tile: Array, started: Callable[[], None]
) -> tuple[Array, Array]:
    """Issues each key tile's QK together with the PV of the tile before. Calls `started` after the first QK."""
    logits, output = Fragment(ROWS, stream.tiles.size), Fragment(ROWS, stream.v.tiles.panels * PANEL)
    slopes, dtype, last = rows.slopes(), queries.dtype, stream.tiles.total - 1

    def absorb(i: Int, running: Running, products: Array) -> tuple[Running, Array, Array]:
        stream.k.release(stream.first_step + i)
        return rows.absorb(running, products, stream.tiles.first_key(i), slopes)

    def advance(i: Array, carry: Any) -> Any:
        out, running, weights, rescale = carry
        values, keys = stream.values(i - 1), stream.keys(i)

        def multiply(products: Ref) -> Any:
            tiles.issue_row_products(products, queries, tile, stream.k.tiles, keys)

            def meanwhile(refs: tuple[Ref, Any]) -> None:
                tiles.issue_weighted_rows(refs[0], weights, stream.v.tiles, values)
                ready = plgpu.wgmma_accumulator_load(products, wait_n=stream.v.tiles.bands)
                jax.tree.map(lambda ref, value: ref.set(value), refs[1], absorb(i, running, ready))

            # Most tiles raise no peak. The branch also keeps ptxas from moving this ahead of QK, which hides it.
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            rescaled = lax.cond(raised, lambda: out * output.per_row(rescale), lambda: out)
            return pl.run_state(meanwhile)((plgpu.ACC.init(rescaled), (running, logits.full(0.0), rescale)))

        new_out, (new_running, new_weights, new_rescale) = pl.run_scoped(multiply, plgpu.ACC(logits.shape, F32))
        stream.v.release(stream.first_step + i - 1)
        return new_out, new_running, new_weights.astype(dtype), new_rescale

    running, weights, rescale = absorb(
        0, Running.empty(), tiles.row_products(queries, tile, stream.k.tiles, stream.keys(0))
    )
    carry = output.full(0.0), running, weights.astype(dtype), rescale
    started()
    out, running, weights, rescale = lax.fori_loop(1, last + 1, advance, carry)
    out = tiles.add_weighted_rows(out * output.per_row(rescale), weights, stream.v.tiles, stream.values(last))
    stream.v.release(stream.first_step + last)
    return rows.finish(running, out)


def _by_head(ref: Ref, rows: QueryRows) -> list[tuple[int, Ref]]:
    """The pieces of a [rows, heads, dim] array that make up a tile, each with its first row there."""
    tokens = pl.ds(rows.request.start + rows.first_token, rows.tokens)
    return [(row, ref.at[tokens, rows.first_head + row // rows.tokens]) for row in range(0, ROWS, rows.tokens)]


def _write(results: Any, rows: QueryRows, out: Array, lse: Array, staging: Tiles, tile: Array) -> None:
    (out_ref, lse_ref), request, (token, head) = results, rows.request, rows.token_and_head()
    index = jnp.where(token < request.span, request.start + token, -1), head

    def by_threads() -> None:
        indexed.store_rows(out_ref, index, out, Fragment(*out.shape))

    def by_tma() -> None:
        staging.write(tile, out)
        plgpu.commit_smem()
        for row, destination in _by_head(out_ref, rows):
            staging.store(tile, row, destination)
        plgpu.commit_smem_to_gmem_group()

    if lse_ref is not None:
        indexed.scatter(lse_ref, index, lse, ROW_LAYOUT)
    if out_ref.dtype == staging.dtype:  # TMA is faster, but cannot stop at the end of a span
        lax.cond(rows.first_token + rows.tokens <= request.span, by_tma, by_threads)
    else:
        by_threads()
