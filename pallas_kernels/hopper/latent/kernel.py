"""Absorbed multi-head latent attention (MLA; DeepSeek-V2, 2024), which reads each tile once, as keys and as values.

    products [64, 64]    = q_latent [64, latent dim] @ latent.T + q_rope [64, rope dim] @ k_rope.T
    out [64, latent dim] = softmax(scale * products) @ latent [64, latent dim]

The 64 rows are the heads of one token after another's, and a tile has 64 keys. One warpgroup keeps the queries in its
registers, which leaves room for three tiles, and turns a tile into weights. Those take the place of the tile's rotary
keys, or else have a panel after the latents. The other warpgroup adds up the weighted values and fetches, while the
first goes on to the next tile. It has registers for 448 columns, so the first adds up the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE, Fragment
from pallas_kernels.device.launch import block_index, warpgroup_index
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.hopper.key_copies import received
from pallas_kernels.hopper.latent.feed import Feed, allocate_pipelines
from pallas_kernels.hopper.latent.products import issue_own_product
from pallas_kernels.portable.list_chosen import with_listed_keys
from pallas_kernels.portable.split_keys import SplitBlock, launch_split
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.tiled.latent.job import LatentJob, product_type
from pallas_kernels.tiled.latent.splitting import LatentSplitting
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.quantised_tiles import SLACK
from pallas_kernels.tiled.memory.tiles import Tiles, most_room, tile_bytes

_MOST_SUMS = 448  # columns in one warpgroup


class Shared(NamedTuple):
    keys: Pipeline
    quantised: Pipeline | None
    q_rope: Tiles | None
    weighed: Ref  # keeps the sums from a slot until its weights and its factor are there
    turns: Ref | None  # then holds them until the next softmax, if a third slot can fill meanwhile
    factors: Ref  # for the sums so far, with each slot. The last holds `_check`'s result, then the final factor
    checked: Ref  # keeps the softmax from `_check`'s result until it is there
    finished: Ref  # keeps the sums from the final factor


def latent_attention(target: Target, problem: Attention) -> Results:
    problem = with_listed_keys(problem)
    splitting = LatentSplitting.choose(problem, target.multiprocessors)

    def body(block: SplitBlock) -> None:
        shared: Shared = block.shared
        me = warpgroup_index()

        def job(number: Array, step: Int) -> _Job:
            task = splitting.task(block.problem, block.plan, number)
            if block.plan is not None:  # otherwise its operands are kept for the end, in more registers
                task = task._replace(partial_row=intrinsics.uniform(task.partial_row))
            stream = KeyStream(shared.keys, shared.keys, task.request, task.tiles, step)
            return _Job(block.problem, task, block.results, block.partials, stream, shared)

        def weigh(number: Array, step: Int) -> Array:
            own = job(number, step)
            own.weigh()
            return step + own.task.tiles.total

        def add_up(number: Array, step: Int) -> Array:
            own = job(number, step)
            next_step = step + own.task.tiles.total

            def with_next(act: Callable[[_Job], None]) -> None:
                following = intrinsics.uniform(number) + block.cuts.blocks
                pl.when(following < block.cuts.most_tasks)(lambda: act(job(following, next_step)))

            if looks_ahead:
                if shared.quantised is None:  # dequantising leaves no register for it
                    with_next(_Job.prefetch_queries)
                own.add_up(before_writing=lambda: with_next(lambda following: following.feed.ask()))
            else:
                own.feed.ask()
                own.add_up(before_writing=lambda: None)
            return next_step

        looks_ahead = block.takes_turns and block.plan is None  # to find a planned task would take too many registers
        if looks_ahead:
            pl.when(me == 1)(lambda: job(block_index(), 0).feed.ask())
        pl.when(me == 0)(lambda: block.each_task(weigh))
        pl.when(me == 1)(lambda: block.each_task(add_up))

    cuts = splitting.cuts(problem)
    scratch = _allocate(problem)
    made = launch_split("latent_attention", body, problem, cuts, problem.result_types(), scratch=scratch, warpgroups=2)
    return splitting.merge(problem, made)


def _allocate(problem: Attention) -> Shared:
    dtype = product_type(problem)
    rope_dim = problem.keys.dims[0] - problem.value_dim
    keys, quantised = allocate_pipelines(problem.keys, dtype, most_room() - tile_bytes(ROWS, rope_dim))
    return Shared(
        keys,
        quantised,
        Tiles.allocate(1, ROWS, rope_dim, dtype) if rope_dim else None,
        plgpu.Barrier(num_arrivals=1, num_barriers=keys.stages),
        plgpu.Barrier(num_arrivals=1, num_barriers=keys.stages) if keys.stages > 2 else None,
        plgpu.SMEM((keys.stages + 1, ROWS), F32),
        plgpu.Barrier(num_arrivals=1),
        plgpu.Barrier(num_arrivals=1),
    )


@dataclass(frozen=True)
class _Job(LatentJob):
    """A task, as either warpgroup sees it."""

    stream: KeyStream
    shared: Shared

    @property
    def feed(self) -> Feed:
        return Feed(self.stream, self.shared.quantised, self.problem.keys)

    def weigh(self) -> None:
        problem = self.problem
        stream = self.stream
        shared = self.shared
        keys = self.stream.k.tiles
        queries, q_rope, rows = self.queries(keys.dtype)
        rows = replace(rows, slack=SLACK)
        lefts: list[Any] = list(queries)
        if shared.q_rope is not None and q_rope is not None:
            shared.q_rope.write(0, q_rope)
            plgpu.commit_smem()  # the tensor cores see it
            lefts += [shared.q_rope.panel(0, panel) for panel in range(shared.q_rope.panels)]

        def step(i: Array, carry: tuple[Running, Array | None]) -> tuple[Running, Array | None]:
            running, out = carry
            slot = received(stream, problem.keys, i)

            def multiply(products: Ref) -> Array:
                for panel, left in enumerate(lefts):
                    plgpu.wgmma(products, left, keys.panel(slot, panel).T)
                    if panel == len(queries) - 1:
                        pl.when(i > 0)(lambda: self._give_turn(i - 1))
                return products[...]

            def add_own(sums: Ref) -> None:
                plgpu.wgmma(sums, weights, keys.panel(slot, len(queries) - 1))

            products = pl.run_scoped(multiply, plgpu.ACC(SQUARE.shape, F32))
            running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), None)
            weights = weights.astype(keys.dtype)
            intrinsics.join_warps()  # all have finished with the rotary keys
            keys.panel(slot, len(queries))[...] = weights
            shared.factors[slot] = rescale
            plgpu.commit_smem()  # the tensor cores see the weights
            plgpu.barrier_arrive(shared.weighed.at[slot])
            if out is not None:
                out = pl.run_state(add_own)(plgpu.ACC.init(out * SQUARE.per_row(rescale)))
            stream.k.release(stream.first_step + i)
            return running, out

        empty = Running.empty(is_bad=False), SQUARE.full(0.0) if problem.value_dim > _MOST_SUMS else None
        running, out = lax.fori_loop(0, stream.tiles.total, step, empty)
        self._give_turn(stream.tiles.total - 1)
        plgpu.barrier_wait(shared.checked)
        factor, lse, remainder = rows.normaliser(running.plus(self._factor(stream.k.stages)), self.task.is_first)
        shared.factors[stream.k.stages] = factor = self.output_factor(factor)
        plgpu.barrier_arrive(shared.finished)
        self.write(out, factor, _MOST_SUMS, (lse, remainder))

    def add_up(self, before_writing: Callable[[], None]) -> None:
        problem = self.problem
        stream = self.stream
        shared = self.shared
        tile = Fragment(ROWS, min(problem.value_dim, _MOST_SUMS))
        feed = self.feed

        def add(i: Array, out: Array) -> Array:
            feed.dequantise_next(i)
            slot = stream.k.slot(stream.first_step + i)
            plgpu.barrier_wait(shared.weighed.at[slot])
            rescale = self._factor(slot)
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            rescaled = lax.cond(raised, lambda: out * tile.per_row(rescale), lambda: out)
            if shared.turns is not None:
                plgpu.barrier_wait(shared.turns.at[slot])
            issued = issue_own_product(rescaled, stream.k.tiles, slot, problem.value_dim // PANEL)
            refill = feed.prepare_refill(i)
            out = intrinsics.awaited(issued)
            stream.k.release(stream.first_step + i)
            refill()
            return out

        feed.start()
        self._check()
        out = lax.fori_loop(0, stream.tiles.total, add, tile.full(0.0))
        before_writing()
        plgpu.barrier_wait(shared.finished)
        last = stream.k.stages + (intrinsics.uniform(stream.tiles.total) >> 31)  # so that its address is found anew
        self.write(out, self._factor(last), 0)

    def _factor(self, slot: Int) -> Array:
        return plgpu.load(self.shared.factors.at[slot], layout=ROW_LAYOUT, optimized=False)

    def _check(self) -> None:
        """Leaves NaN for the totals of a bad request, and else 0. The sums have time for it until the first weights."""
        self.shared.factors[self.stream.k.stages] = SQUARE.row_vector(jnp.where(self.is_bad(), jnp.nan, 0.0))
        plgpu.barrier_arrive(self.shared.checked)

    def _give_turn(self, i: Array) -> None:
        if self.shared.turns is not None:
            plgpu.barrier_arrive(self.shared.turns.at[self.stream.k.slot(self.stream.first_step + i)])
