"""Absorbed multi-head latent attention (MLA; DeepSeek-V2, 2024), which reads each tile once, as keys and as values.

    products [64, 64]    = q_latent [64, latent dim] @ latent.T + q_rope [64, rope dim] @ k_rope.T
    out [64, latent dim] = softmax(scale * products) @ latent [64, latent dim]

The 64 rows are the heads of one token after another's, and a tile has 64 keys. One warpgroup keeps the queries in its
registers, which leaves room for three tiles, and turns a tile into weights. Those take the place of the tile's rotary
keys. The other warpgroup adds up the weighted values and fetches, while the first goes on to the next tile. It has
registers for 448 columns, so the first adds up the rest.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.launch import warpgroup_index
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows, Running, normalised
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.hopper.latent.feed import Feed, allocate_pipelines
from pallas_kernels.hopper.latent.splitting import LatentSplitting, Task
from pallas_kernels.hopper.memory import tiles
from pallas_kernels.hopper.memory.kv_stream import KeyStream
from pallas_kernels.hopper.memory.pipeline import Pipeline
from pallas_kernels.hopper.memory.quantised_tiles import TOP, unit_for
from pallas_kernels.hopper.memory.tiles import MOST_BYTES, Tiles, tile_bytes
from pallas_kernels.portable.split_keys import SplitBlock, launch_split
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Results
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.merge import Part
from pallas_kernels.problems.quantised import Descales

_MOST_SUMS = 448  # columns in one warpgroup
_SQUARE = Fragment(ROWS, PANEL)


class Shared(NamedTuple):
    keys: Pipeline
    quantised: Pipeline | None
    q_rope: Tiles
    weighed: Ref  # keeps the sums from a slot until its weights and its factor are there
    turns: Ref | None  # then holds them until the next softmax, if a third slot can fill meanwhile
    factors: Ref  # for the sums so far, with each slot. The last holds `_check`'s result, then the final factor
    checked: Ref  # keeps the softmax from `_check`'s result until it is there
    finished: Ref  # keeps the sums from the final factor
    left: Ref  # keeps every warpgroup from a block's next task until all have left this one


def latent_attention(target: Target, problem: Attention) -> Results:
    splitting = LatentSplitting.choose(problem, target.multiprocessors)

    def body(block: SplitBlock) -> None:
        shared: Shared = block.shared
        me = warpgroup_index()

        def each_job(serve: Callable[[_Job], None]) -> None:
            def one(number: Array, step: Int) -> Array:
                assert block.plan is not None
                task = splitting.task(block.problem, block.plan, number)
                stream = KeyStream(shared.keys, shared.keys, task.request, task.tiles, step)
                serve(_Job(block.problem, task, stream, shared, block.results, block.partials))
                if block.takes_turns:
                    plgpu.barrier_arrive(shared.left)
                    plgpu.barrier_wait(shared.left)
                return step + task.tiles.total

            block.each_task(one)

        pl.when(me == 0)(lambda: each_job(_Job.weigh))
        pl.when(me == 1)(lambda: each_job(_Job.add_up))

    cuts = splitting.cuts(problem)
    scratch = _allocate(problem)
    made = launch_split("latent_attention", body, problem, cuts, problem.result_types(), scratch=scratch, warpgroups=2)
    return splitting.merge(problem, made)


def _allocate(problem: Attention) -> Shared:
    dtype = jnp.float16 if problem.keys.is_quantised else problem.keys.k.dtype
    rope_dim = problem.keys.dims[0] - problem.value_dim
    keys, quantised = allocate_pipelines(problem.keys, dtype, MOST_BYTES - tile_bytes(ROWS, rope_dim))
    return Shared(
        keys,
        quantised,
        Tiles.allocate(1, ROWS, rope_dim, dtype),
        plgpu.Barrier(num_arrivals=1, num_barriers=keys.stages),
        plgpu.Barrier(num_arrivals=1, num_barriers=keys.stages) if keys.stages > 2 else None,
        plgpu.SMEM((keys.stages + 1, ROWS), F32),
        plgpu.Barrier(num_arrivals=1),
        plgpu.Barrier(num_arrivals=1),
        plgpu.Barrier(num_arrivals=2),
    )


@dataclass(frozen=True, kw_only=True)
class _Rows(QueryRows):
    """The heads of one token after another's, from `first_head` of `first_token` on."""

    heads: int

    def token_and_head(self, row: Array | None = None) -> tuple[Array, Array]:
        token, head = split(self.first_head + (self.numbers() if row is None else row), self.heads)
        return self.first_token + token, head


@dataclass(frozen=True)
class _Job:
    """A task, as either warpgroup sees it."""

    problem: Attention
    task: Task
    stream: KeyStream
    shared: Shared
    results: Results
    partials: Part

    def weigh(self) -> None:
        problem = self.problem
        stream = self.stream
        shared = self.shared
        keys = self.stream.k.tiles
        queries, rows = self._queries()
        top = TOP if problem.keys.is_quantised else 1.0
        lefts = [*queries, *(shared.q_rope.panel(0, panel) for panel in range(shared.q_rope.panels))]

        def step(i: Array, carry: tuple[Running, Array | None]) -> tuple[Running, Array | None]:
            running, out = carry
            slot = stream.cleaned(stream.k, i)

            def multiply(products: Ref) -> Array:
                for panel, left in enumerate(lefts):
                    plgpu.wgmma(products, left, keys.panel(slot, panel).T)
                    if panel == len(queries) - 1:
                        pl.when(i > 0)(lambda: self._give_turn(i - 1))
                return products[...]

            def hand_over(sums: Ref | None) -> None:
                if sums is not None:
                    plgpu.wgmma(sums, weights, keys.panel(slot, len(queries) - 1))
                intrinsics.join_warps()  # all have finished with the rotary keys
                keys.panel(slot, len(queries))[...] = weights
                shared.factors[slot] = rescale
                plgpu.commit_smem()  # the tensor cores see the weights
                plgpu.barrier_arrive(shared.weighed.at[slot])

            products = pl.run_scoped(multiply, plgpu.ACC(_SQUARE.shape, F32))
            running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), None)
            weights = (weights * top).astype(keys.dtype)
            if out is None:
                hand_over(None)
            else:
                out = pl.run_state(hand_over)(plgpu.ACC.init(out * _SQUARE.per_row(rescale)))
            stream.k.release(stream.first_step + i)
            return running, out

        empty = Running.empty(is_bad=False), _SQUARE.full(0.0) if problem.value_dim > _MOST_SUMS else None
        running, out = lax.fori_loop(0, stream.tiles.total, step, empty)
        self._give_turn(stream.tiles.total - 1)
        plgpu.barrier_wait(shared.checked)
        factor, lse, remainder = rows.normaliser(running.plus(self._factor(stream.k.stages)))
        shared.factors[stream.k.stages] = factor = factor * (self._descale(Descales.of_output) / top)
        plgpu.barrier_arrive(shared.finished)
        self._write(out, factor, _MOST_SUMS, (lse, remainder))

    def add_up(self) -> None:
        problem = self.problem
        stream = self.stream
        shared = self.shared
        tile = Fragment(ROWS, min(problem.value_dim, _MOST_SUMS))
        feed = Feed(stream, shared.quantised, problem.keys)

        def add(i: Array, out: Array) -> Array:
            slot = stream.k.slot(stream.first_step + i)
            plgpu.barrier_wait(shared.weighed.at[slot])
            rescale = self._factor(slot)
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            rescaled = lax.cond(raised, lambda: out * tile.per_row(rescale), lambda: out)
            if shared.turns is not None:
                plgpu.barrier_wait(shared.turns.at[slot])
            out = tiles.add_own_product(rescaled, stream.k.tiles, slot, problem.value_dim // PANEL)
            stream.k.release(stream.first_step + i)
            return out

        feed.start()
        self._check()
        out = lax.fori_loop(0, stream.tiles.total, lambda i, out: feed.during(i, lambda: add(i, out)), tile.full(0.0))
        plgpu.barrier_wait(shared.finished)
        self._write(out, self._factor(stream.k.stages), 0)

    def _factor(self, slot: Int) -> Array:
        return plgpu.load(self.shared.factors.at[slot], layout=ROW_LAYOUT, optimized=False)

    def _check(self) -> None:
        """Leaves NaN for the totals of a bad request, and else 0. The sums have time for it until the first weights."""
        self.shared.factors[self.stream.k.stages] = _SQUARE.row_vector(jnp.where(self._is_bad(), jnp.nan, 0.0))
        plgpu.barrier_arrive(self.shared.checked)

    def _is_bad(self) -> Flag:
        """A NaN in one part reaches the rows in the merge, so each part looks at its own pages alone."""
        problem = self.problem
        task = self.task
        first_key, end_key = task.tiles.key_range()
        end_key = jnp.where(task.is_whole, MAX_ROWS, end_key)  # later rows of the request may see more
        return faults.any_of(
            faults.lacks_pages(problem, task.request, first_key, end_key, IN_WARP),
            faults.has_bad_numbers(problem, task.request, IN_WARP),
            problem.queries.is_bad(task.request.index),
        )

    def _queries(self) -> tuple[list[Array], _Rows]:
        """Returns the panels of the latent part, and puts the rotary part in shared memory.

        fp8 dequantises fastest to float16, so bfloat16 queries are scaled into that one's range.
        """
        problem = self.problem
        dtype = self.shared.q_rope.dtype
        index = self._index(self.task.request.start)
        squares = [
            indexed.load_rows(q, index, _SQUARE, column)
            for q in (problem.q, problem.q_rope)
            if q is not None
            for column in range(0, q.shape[-1], PANEL)
        ]
        descale = self._descale(Descales.of_products)
        count = problem.value_dim // PANEL
        if problem.q.dtype == jnp.bfloat16 != dtype:
            largest = functools.reduce(jnp.maximum, (jnp.abs(x.astype(F32)).max(axis=1) for x in squares))
            inverse = _SQUARE.per_row((1 / (unit := unit_for(largest))).astype(jnp.bfloat16))
            squares = [x * inverse for x in squares]
            descale = descale * unit
        squares = [x if x.dtype == dtype else x.astype(F32).astype(dtype) for x in squares]
        self.shared.q_rope.write(0, jnp.concatenate(squares[count:], axis=1))
        plgpu.commit_smem()  # the tensor cores see it
        rows = self._rows()
        if not isinstance(descale, float):
            rows = replace(rows, descale=_SQUARE.row_vector(1.0) * descale)
        return squares[:count], rows

    def _descale(self, which: Callable[[Descales, Array, Array], Any]) -> Any:
        descales = indexed.with_vector_indexing(self.problem.descales, ROW_LAYOUT)
        return 1.0 if descales is None else which(descales, self.task.request.index, self._rows().token_and_head()[1])

    def _give_turn(self, i: Array) -> None:
        if self.shared.turns is not None:
            plgpu.barrier_arrive(self.shared.turns.at[self.stream.k.slot(self.stream.first_step + i)])

    def _rows(self) -> _Rows:
        heads = self.problem.heads
        token, head = split(self.task.first_row, heads)
        return _Rows(self.problem.scores, self.task.request, token, head, pl.cdiv(ROWS, heads) + 1, heads=heads)

    def _index(self, first: Array) -> tuple[Array, Array]:
        """Into an array in which the request's first token has that row."""
        token, head = self._rows().token_and_head()
        return jnp.where(token < self.task.request.length, first + token, -1), head

    def _write(self, sums: Array | None, factor: Array, first_column: int, vectors: tuple[Array, ...] = ()) -> None:
        # Otherwise the indices of the queries are kept for this, in registers that the loop needs.
        anew = replace(self, task=self.task._replace(first_row=intrinsics.uniform(self.task.first_row)))

        def store(refs: Any, first_row: Array, epilogue: Any) -> None:
            index = anew._index(first_row)
            for ref, vector in zip((refs.lse, refs.remainder), vectors, strict=False):
                if ref is not None:
                    indexed.scatter(ref, index, vector, ROW_LAYOUT)
            for column in range(0, 0 if sums is None else sums.shape[1], PANEL):
                assert sums is not None
                out = normalised(sums[:, column : column + PANEL], factor, _SQUARE)
                out = out if epilogue is None else epilogue.apply(out, refs.out.dtype, None)
                indexed.store_rows(refs.out, index, out, _SQUARE, first_column + column)

        pl.when(self.task.is_whole)(lambda: store(self.results, self.task.request.start, self.problem.epilogue))
        pl.when(~self.task.is_whole)(lambda: store(self.partials, self.task.partial_row, None))
