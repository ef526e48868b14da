"""The gradients of k and v where one warpgroup has no registers for both, as at head dim 256.

Two warpgroups share 64 keys, and each keeps one gradient. A third fetches the queries of all heads of the group, in
steps of 64 tokens. With keys on the rows, a step computes:

    for v:  weights    [64, 64]  = exp(logits(k @ q.T) - lse)
            d_v [64, value dim] += weights @ d_out
    for k:  d_products [64, 64]  = weights * (v @ d_out.T - delta)
            d_k [64, dim]       += d_products @ q

The weights pass from the first to the second through shared memory, so each has two products, and none is repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.device.machine import Window
from pallas_kernels.hopper.backward.dkv_tiles import fetch_keys, fetch_terms, load_terms, receive_keys, write_gradient
from pallas_kernels.problems.backward import Backward, Gradients, deviations
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.key_rows import KeyInputs, KeyRows, Place
from pallas_kernels.tiled.backward.key_tiling import KeyTiling
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory import shares, tiles
from pallas_kernels.tiled.memory.kv_stream import allocate_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline, take_roles
from pallas_kernels.tiled.memory.tiles import Tiles

_REGISTERS = 40, 232


class _Shared(NamedTuple):
    k: Pipeline  # one slot, filled once
    v: Pipeline
    queries: Pipeline  # its barriers stand for the terms as well
    d_out: Pipeline
    terms: Ref
    gains: Ref  # see `Softmax.gains`
    stored: Ref  # keeps the warpgroup for k from a step's gains until they are there
    taken: Ref  # keeps the other from storing the next ones until those are read


def paired_key_gradients(
    backward: Backward, table: TermTable, tiling: KeyTiling, lists: TileLists | None, gradients: Any, only: Array | None
) -> Gradients:
    """Takes the arguments of a `KeyGradients`, with a tiling of one warpgroup."""
    problem = backward.problem
    stages = tiling.stages

    def body(inputs: KeyInputs, refs: dict[str, Ref], shared: _Shared) -> None:
        work, part = inputs.work(tiling)
        me = warpgroup_index()

        def act(role: Callable[[_Walk], None]) -> None:
            @pl.when(work.exists)
            def _() -> None:
                rows = KeyRows.of(inputs.backward.problem, inputs.lists, tiling, work, part, 0)
                role(_Walk(**vars(rows), inputs=inputs, shared=shared))

        def consume() -> None:
            pl.when(me == 0)(lambda: act(lambda walk: walk.sum_for_v(refs["v"])))
            pl.when(me == 1)(lambda: act(lambda walk: walk.sum_for_k(refs["k"])))

        take_roles(me, 2, _REGISTERS, lambda: act(_Walk.produce), consume)

    queries, d_out = (Tiles.allocate(stages, ROWS, x.shape[-1], x.dtype) for x in (problem.q, backward.d_out))
    shared = _Shared(
        *allocate_pipelines(problem.keys, ROWS, 1),
        Pipeline.allocate(queries, stages, copies=queries.panels + 1, consumers=2),
        Pipeline.allocate(d_out, stages, copies=d_out.panels, consumers=2),
        plgpu.SMEM((stages, table.terms, ROWS), F32),
        plgpu.SMEM(SQUARE.shape, F32),
        plgpu.Barrier(num_arrivals=1),
        plgpu.Barrier(num_arrivals=1),
    )
    inputs = KeyInputs(backward, table, lists, only)
    options: dict[str, Any] = {"scratch": shared, "warpgroups": 3, "manual_barriers": True}
    return launch("paired_key_gradients", body, inputs, gradients, blocks=inputs.blocks(tiling), **options)


@dataclass(frozen=True)
class _Walk(KeyRows):
    inputs: KeyInputs
    shared: _Shared

    def produce(self) -> None:
        shared = self.shared
        pl.when(self.steps > 0)(lambda: fetch_keys(self, shared.k, shared.v))

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            place = self.locate(step)
            rows = pl.ds(self.request.start + place.token, ROWS), place.head

            def load_queries(queries: Tiles, slot: Array, barrier: Ref) -> None:
                queries.load(slot, 0, Window(self.problem.q, rows), barrier)
                fetch_terms(self, self.inputs.table, place, shared.terms.at[slot], barrier)

            def load_d_out(d_out: Tiles, slot: Array, barrier: Ref) -> None:
                d_out.load(slot, 0, Window(self.inputs.backward.d_out, rows), barrier)

            shared.queries.fill(step, load_queries)
            shared.d_out.fill(step, load_d_out)

    def sum_for_v(self, ref: Ref) -> None:
        shared = self.shared

        def advance(step: Array, place: Place, gradient: Ref) -> None:
            slot = self._receive(shared.queries, step, place)
            terms = load_terms(shared.terms.at[slot], SQUARE)
            products = tiles.row_products(shared.k.tiles, self._only_slot(step), shared.queries.tiles, slot)
            softmax = self.recompute(place, products, terms)
            pl.when(step > 0)(lambda: plgpu.barrier_wait(shared.taken))
            shares.store(shared.gains, softmax.gains())
            plgpu.barrier_arrive(shared.stored)
            shared.queries.release(step)
            self._add(gradient, softmax.dropped(), shared.d_out, self._receive(shared.d_out, step, place))
            shared.d_out.release(step)

        self._sum("v", ref, advance, left=shared.k)

    def sum_for_k(self, ref: Ref) -> None:
        shared = self.shared

        def advance(step: Array, place: Place, gradient: Ref) -> None:
            slot = self._receive(shared.d_out, step, place)
            d_weights = tiles.row_products(shared.v.tiles, self._only_slot(step), shared.d_out.tiles, slot)
            shared.d_out.release(step)
            self._receive(shared.queries, step, place)
            delta = load_terms(shared.terms.at[slot], SQUARE).delta
            pairs = self.pairs(SQUARE, place)
            plgpu.barrier_wait(shared.stored)
            d_products = shares.load(shared.gains) * deviations(self.problem.scores, pairs, d_weights, delta)
            plgpu.barrier_arrive(shared.taken)
            self._add(gradient, d_products, shared.queries, slot)
            shared.queries.release(step)

        self._sum("k", ref, advance, left=shared.v)

    def _sum(self, name: str, ref: Ref, advance: Callable[[Array, Place, Ref], None], left: Pipeline) -> None:
        """Takes all steps. The gradient leaves through the tile that only this warpgroup reads, if it fits there."""
        panels = getattr(self.shared, name).tiles.panels

        def run(gradient: Ref) -> Array:
            pl.when(self.steps > 0)(lambda: receive_keys(self, left))
            pl.loop(0, self.steps)(lambda step: advance(intrinsics.uniform(step), self.locate(step), gradient))
            return gradient[...]

        gradient = self.finished(name, pl.run_scoped(run, plgpu.ACC((ROWS, panels * PANEL), F32)))
        if left.tiles.panels < panels:
            return self.store(ref, gradient)
        write_gradient(self, ref, gradient, left.tiles.narrowed(panels * PANEL))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _receive(self, pipeline: Pipeline, step: Array, place: Place) -> Array:
        """Waits for a tile, and zeroes the rows that see no key: they may hold anything."""
        slot = pipeline.wait(step)
        first, end = self.live_tokens()
        pipeline.tiles.keep_rows(slot, first - place.token, end - place.token)
        return slot

    @staticmethod
    def _only_slot(step: Array) -> Array:
        """Returns 0. If that were a constant, the addresses of so many panels would be kept in registers."""
        return step >> 31

    @staticmethod
    def _add(gradient: Ref, factor: Array, rows: Pipeline, slot: Array) -> None:
        tiles.issue_weighted_rows(gradient, factor.astype(rows.tiles.dtype), rows.tiles, slot)
        plgpu.wgmma_wait(0)
