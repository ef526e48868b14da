"""The steps of `key_gradients`.

Products are computed transposed, keys on the rows, so that weights feed the next product from registers.
Without a producer, the first warpgroup fetches in passing.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, strips
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment, keep_columns
from pallas_kernels.device.strips import Strips
from pallas_kernels.hopper.backward.dkv_order import QueryOrder
from pallas_kernels.hopper.backward.dkv_tiling import KeyTiling
from pallas_kernels.hopper.backward.dq_sums import Corner, QuerySums
from pallas_kernels.hopper.backward.row_terms import TermTable
from pallas_kernels.hopper.memory import tiles
from pallas_kernels.hopper.memory.kv_stream import tile_loads
from pallas_kernels.hopper.memory.pipeline import Pipeline
from pallas_kernels.hopper.memory.tiles import Tiles
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.backward import Backward, Gradients, RowTerms, Softmax
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.scores import Pairs
from pallas_kernels.problems.tile_lists import Doubts

_SQUARE = Fragment(ROWS, PANEL)


class Shared(NamedTuple):
    k: Pipeline  # a slot per warpgroup, filled once
    v: Pipeline
    queries: Pipeline  # its barriers stand for the next two as well
    d_out: Tiles
    terms: Ref
    done: Ref  # keeps a warpgroup from a step's slot and `d_products` until all have finished that step
    d_products: Any  # with sums: tiles for each warpgroup, of even and of odd steps
    staging: Ref
    staged: Ref  # keeps a producer from a warpgroup's square until it is staged
    sent: Ref  # keeps both from the staging until the producer's copies have read it


class _Place(NamedTuple):
    """A step's queries."""

    token: Array  # the first
    head: Array
    doubts: Doubts | None


@dataclass(frozen=True)
class KeyWalk:
    """One warpgroup's keys. A step is one tile of one head's queries."""

    backward: Backward
    table: TermTable
    tiling: KeyTiling
    shared: Shared
    sums: QuerySums | None
    request: Request
    work: Work
    part: Array
    order: QueryOrder
    steps: Array
    me: Array

    @property
    def first_key(self) -> Array:
        return self.work.first_token + self.me * ROWS

    def start(self) -> None:
        pipelines = (self.shared.k, self.shared.v)
        first, end = self.request.live_keys()
        loads = tile_loads(self.backward.problem.keys, self.request.index, self.work.head, self.first_key, ROWS)
        for pipeline, load in zip(pipelines, loads, strict=True):
            pipeline.fill(self.me, load)
        if not self.tiling.has_producer:
            pl.loop(0, self.tiling.stages)(self.fetch)
        for pipeline in pipelines:
            pipeline.tiles.keep_rows(pipeline.wait(self.me), first - self.first_key, end - self.first_key)

    def advance(self, step: Array, gradients: dict[str, Ref]) -> None:
        """The product for q's gradient lags by a step, so that no warpgroup waits for another's softmax."""
        shared = self.shared
        place = self._locate(step)  # a list's entry is loaded once, while the step's tiles arrive
        slot = self._receive(step, place)
        logits = [plgpu.ACC((ROWS, self.tiling.tokens), F32)] * (2 if "k" in gradients or self.sums else 1)
        factors = pl.run_scoped(functools.partial(self._differentiate, step, place, slot), *logits)

        def issue_sums() -> int:
            for name, rows in (("v", shared.d_out), ("k", shared.queries.tiles)):
                if name in gradients:
                    tiles.issue_weighted_rows(gradients[name], factors[name], rows, slot)
            return len(gradients) * self.tiling.tokens // ROWS

        def with_query_gradient(square: Ref) -> Array:
            self._issue_query_gradient(square, step + 1)  # the slot of the step before; at step 0, of nothing
            in_flight = issue_sums()
            shared.d_products.write_without_barriers(self._exchange_slot(step, self.me), factors["k"])
            return plgpu.wgmma_accumulator_load(square, wait_n=in_flight)

        if self.sums is None:
            issue_sums()
        else:
            square = pl.run_scoped(with_query_gradient, plgpu.ACC(_SQUARE.shape, F32))
            # Either branch also makes `d_products` visible to the tensor cores.
            lax.cond(step > 0, lambda: self._add_query_gradient(square, step - 1), plgpu.commit_smem)
        plgpu.wgmma_wait(0)
        plgpu.barrier_arrive(shared.done)
        if self.tiling.has_producer:
            shared.queries.release(step)

    def finish(self) -> None:
        def multiply(accumulator: Ref) -> Array:
            self._issue_query_gradient(accumulator, self.steps - 1)
            return accumulator[...]

        plgpu.barrier_wait(self.shared.done)
        self._add_query_gradient(pl.run_scoped(multiply, plgpu.ACC(_SQUARE.shape, F32)), self.steps - 1)

    def write(self, ref: Ref, gradient: Array, staging: Tiles) -> None:
        tile = Fragment(*gradient.shape)
        keys = self.backward.problem.keys
        work = self.work
        key = tile.row_numbers() + self.first_key
        first, end = self.request.live_keys()
        live = jnp.where((key >= first) & (key < end), key, -1)
        if isinstance(keys, PagedKeys):  # requests may share a page
            place = indexed.with_vector_indexing(keys, tile.row_layout).find(self.request.index, live)
            indexed.store_rows(ref, keys.index(*place, work.head), gradient, tile, add=True)
            return
        start = keys.segments.start(work.request)
        span = keys.segments.span(work.request)

        def by_threads() -> None:
            row = jnp.where(key < span, start + key, -1)
            index = (row, work.head) if self.tiling.parts == 1 else (self.part, row, work.head)
            kept = jnp.where(tile.per_row(live) >= 0, gradient, 0.0)
            indexed.store_rows(ref, index, kept, tile, apart=len(index) - 2)

        def by_tma() -> None:
            staging.write(self.me, gradient)
            plgpu.commit_smem()
            staging.store(self.me, 0, ref.at[pl.ds(start + self.first_key, ROWS), work.head])
            plgpu.commit_smem_to_gmem_group()

        if self.tiling.parts == 1:
            lax.cond((self.first_key >= first) & (self.first_key + ROWS <= end), by_tma, by_threads)
        else:
            by_threads()

    def fetch(self, step: Array) -> None:
        shared = self.shared
        problem = self.backward.problem
        token, head, _ = self._locate(step)

        def load(queries: Tiles, slot: Array, barrier: Ref) -> None:
            rows = pl.ds(self.request.start + token, self.tiling.tokens)
            columns = pl.ds(first_column + token, self.tiling.tokens)
            queries.load(slot, 0, problem.q.at[rows, head], barrier)
            shared.d_out.load(slot, 0, self.backward.d_out.at[rows, head], barrier)
            plgpu.copy_gmem_to_smem(self.table.values.at[head, :, columns], shared.terms.at[slot], barrier)

        first_column = self.table.first_column(problem.queries, self.request.index)
        fetcher = self.tiling.warpgroups if self.tiling.has_producer else 0
        pl.when((self.me == fetcher) & (step < self.steps))(lambda: shared.queries.fill(step, load))

    def square_place(self, step: Array, warpgroup: Int) -> tuple[Corner, Array]:
        """Returns where a warpgroup's share of a step's gradient of q belongs, and its first token."""
        band, panel = self._square_of(warpgroup)
        token, head, _ = self._locate(step)
        token += band * ROWS
        return (head, self.request.start + token, panel * PANEL), token

    def _locate(self, step: Int) -> _Place:
        tile, member, doubts = self.order.visit(step * self.tiling.parts + self.part)
        return _Place(tile * self.tiling.tokens, self.work.head * self.backward.problem.group + member, doubts)

    def _receive(self, step: Array, place: _Place) -> Array:
        """Waits for a step's tiles, and zeroes the rows that see no key: they may hold anything."""
        slot = self.shared.queries.wait(step)
        token = place.token
        first, end = self.request.seeing_tokens(0, self.request.key_end)
        for buffer in (self.shared.queries.tiles, self.shared.d_out):
            buffer.keep_rows(slot, first - token, end - token)
        return slot

    def _differentiate(
        self, step: Array, place: _Place, slot: Array, products: Ref, d_weights: Ref | None = None
    ) -> Gradients:
        """Returns the left factors of the gradients of v and of k: the weights, and the products' cotangents."""
        shared = self.shared
        tile = Fragment(*products.shape)
        dtype = self.shared.d_out.dtype

        def terms() -> RowTerms:
            """Loads the terms for each use, so that they hold no registers in between."""
            rows = (shared.terms.at[slot, i] for i in range(self.table.terms))
            return RowTerms(*(tile.per_column(plgpu.load(x, layout=tile.column_layout, optimized=False)) for x in rows))

        # A load waits behind the products issued before it. Only with a producer does that outweigh the registers.
        early = terms() if self.tiling.has_producer else None
        tiles.issue_row_products(products, shared.k.tiles, self.me, shared.queries.tiles, slot)
        if d_weights is not None:
            tiles.issue_row_products(d_weights, shared.v.tiles, self.me, shared.d_out, slot)

        @pl.when(step > 0)
        def _() -> None:
            plgpu.barrier_wait(shared.done)
            if not self.tiling.has_producer:
                self.fetch(step - 1 + self.tiling.stages)

        ready = plgpu.wgmma_accumulator_load(products, wait_n=0 if d_weights is None else shared.d_out.panels)
        softmax = Softmax.recompute(self.backward.problem.scores, self._pairs(tile, place), ready, early or terms())
        softmax = softmax._replace(weights=self._hide(softmax.weights, place))
        factors = {"v": softmax.dropped().astype(dtype)}
        if d_weights is not None:
            factors["k"] = softmax.d_products(d_weights[...], terms().delta).astype(dtype)
        return factors

    def _pairs(self, tile: Fragment, place: _Place) -> Pairs:
        request = self.request
        token, head, _ = place
        key = tile.row_numbers() + self.first_key
        indices = request.index, head, tile.plus_columns(token), tile.per_row(key)
        distance = tile.minus_columns(key - request.position - token)
        slope = self.backward.problem.scores.slope(request.index, head)
        return Pairs(
            *indices,
            distance,
            slope,
            lambda ref, index: indexed.gather_tile(ref, index, tile),
            self._strips(token, head).map,
        )

    def _hide(self, weights: Array, place: _Place) -> Array:
        request = self.request
        token, head, doubts = place
        end_token = token + self.tiling.tokens
        on_edge = doubts.is_on_edge if doubts else request.cuts_tokens(self.first_key, ROWS, token, end_token)

        def hidden() -> Array:
            first_live, end_live = request.live_keys()
            key = _SQUARE.row_numbers() + self.first_key
            end = choose((key >= first_live) & (key < end_live), request.end_token(key), 0)
            return keep_columns(weights, token, None if request.right is None else request.first_token(key), end, 0.0)

        touches = [doubts.is_partial] if doubts else [True for _ in request.masks]
        return strips.masked(
            lambda: self._strips(token, head), lax.cond(on_edge, hidden, lambda: weights), 0.0, touches
        )

    def _strips(self, token: Array, head: Array) -> Strips:
        key = _SQUARE.row_numbers() + self.first_key
        return Strips(self.request, head, key, token, (token, self.first_key), has_keys_on_rows=True)

    def _exchange_slot(self, step: Array, warpgroup: Int) -> Array:
        return (step & 1) * self.tiling.warpgroups + warpgroup

    def _square_of(self, warpgroup: Int) -> tuple[Int, Int]:
        """Returns a warpgroup's square of a step's gradient of q, counted along tokens and along columns."""
        return (warpgroup, 0) if self.tiling.tokens > ROWS else (0, warpgroup)

    def _issue_query_gradient(self, accumulator: Ref, step: Array) -> None:
        band, panel = self._square_of(self.me)
        d_products = self.shared.d_products
        for owner in range(self.tiling.warpgroups):
            left = d_products.panel(self._exchange_slot(step, owner), band).T
            plgpu.wgmma(accumulator, left, self.shared.k.tiles.panel(owner, panel))

    def _add_query_gradient(self, square: Array, step: Array) -> None:
        place, token = self.square_place(step, self.me)
        shared = self.shared
        first, end = self.request.seeing_tokens(0, self.request.key_end)
        kept = first - token, end - token  # a NaN among the keys must not reach the next request's rows
        assert self.sums is not None
        if not self.tiling.has_producer:
            return self.sums.add(place, square, kept, shared.staging, self.me)
        pl.when(step > 0)(lambda: plgpu.barrier_wait(shared.sent))
        self.sums.stage(square, kept, shared.staging, self.me)
        plgpu.barrier_arrive(shared.staged.at[self.me])
