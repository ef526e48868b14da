"""The steps of `key_gradients`.

Without a producer, the first warpgroup fetches in passing.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE, Fragment
from pallas_kernels.device.machine import Window
from pallas_kernels.hopper.backward.dkv_tiles import (
    fetch_keys,
    fetch_terms,
    load_terms,
    prefetch_later_keys,
    receive_keys,
)
from pallas_kernels.hopper.backward.dq_sums import Corner, TmaSums
from pallas_kernels.problems.backward import Gradients, RowTerms
from pallas_kernels.tiled.backward.key_rows import KeyRows, Place
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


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


@dataclass(frozen=True)
class KeyWalk(KeyRows):
    d_out: Ref
    table: TermTable
    shared: Shared
    sums: TmaSums | None

    def start(self) -> None:
        fetch_keys(self, self.shared.k, self.shared.v)
        if not self.tiling.has_producer:
            pl.loop(0, self.tiling.stages)(self.fetch)
            prefetch_later_keys(self)
        receive_keys(self, self.shared.k)
        receive_keys(self, self.shared.v)

    def advance(self, step: Array, gradients: dict[str, Ref]) -> None:
        """The product for q's gradient lags by a step, so that no warpgroup waits for another's softmax."""
        shared = self.shared
        place = self.locate(step)  # a list's entry is loaded once, while the step's tiles arrive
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
            square = pl.run_scoped(with_query_gradient, plgpu.ACC(SQUARE.shape, F32))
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
        self._add_query_gradient(pl.run_scoped(multiply, plgpu.ACC(SQUARE.shape, F32)), self.steps - 1)

    def fetch(self, step: Array) -> None:
        shared = self.shared
        problem = self.problem
        place = self.locate(step)

        def load(queries: Tiles, slot: Array, barrier: Ref) -> None:
            rows = pl.ds(self.request.start + place.token, self.tiling.tokens), place.head
            queries.load(slot, 0, Window(problem.q, rows), barrier)
            shared.d_out.load(slot, 0, Window(self.d_out, rows), barrier)
            fetch_terms(self, self.table, place, shared.terms.at[slot], barrier)

        fetcher = self.tiling.warpgroups if self.tiling.has_producer else 0
        pl.when((self.me == fetcher) & (step < self.steps))(lambda: shared.queries.fill(step, load))

    def square_place(self, step: Array, warpgroup: Int) -> tuple[Corner, Array]:
        """Returns where a warpgroup's share of a step's gradient of q belongs, and its first token."""
        band, panel = self._square_of(warpgroup)
        token, head, _ = self.locate(step)
        token += band * ROWS
        return (head, self.request.start + token, panel * PANEL), token

    def _receive(self, step: Array, place: Place) -> Array:
        """Waits for a step's tiles, and zeroes the rows that see no key: they may hold anything."""
        slot = self.shared.queries.wait(step)
        token = place.token
        first, end = self.live_tokens()
        for buffer in (self.shared.queries.tiles, self.shared.d_out):
            buffer.keep_rows(slot, first - token, end - token)
        return slot

    def _differentiate(
        self, step: Array, place: Place, slot: Array, products: Ref, d_weights: Ref | None = None
    ) -> Gradients:
        """Returns the left factors of the gradients of v and of k: the weights, and the products' cotangents."""
        shared = self.shared
        tile = Fragment(*products.shape)
        dtype = self.shared.d_out.dtype

        def terms() -> RowTerms:
            """Loads the terms for each use, so that they hold no registers in between."""
            return load_terms(shared.terms.at[slot], tile)

        # A load waits behind the products issued before it. Only with a producer does that outweigh the registers.
        early = terms() if self.tiling.has_producer else None
        tiles.issue_row_products(products, shared.k.tiles, self.me, shared.queries.tiles, slot)
        if d_weights is not None:
            tiles.issue_row_products(d_weights, shared.v.tiles, self.me, shared.d_out, slot)

        def join() -> None:
            plgpu.barrier_wait(shared.done)
            if not self.tiling.has_producer:
                self.fetch(step - 1 + self.tiling.stages)

        if not self.tiling.has_producer:
            pl.when(step > 0)(join)
        ready = plgpu.wgmma_accumulator_load(products, wait_n=0 if d_weights is None else shared.d_out.panels)
        softmax = self.recompute(place, ready, early or terms())
        factors = {"v": softmax.dropped().astype(dtype)}
        if self.tiling.has_producer:  # no fetch waits for it, so the warpgroups may drift further apart
            pl.when(step > 0)(join)
        if d_weights is not None:
            factors["k"] = softmax.d_products(d_weights[...], terms().delta).astype(dtype)
        return factors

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
        first, end = self.live_tokens()
        kept = first - token, end - token  # a NaN among the keys must not reach the next request's rows
        assert self.sums is not None
        if not self.tiling.has_producer:
            return self.sums.add(place, square, kept, shared.staging, self.me)
        pl.when(step > 0)(lambda: plgpu.barrier_wait(shared.sent))
        self.sums.stage(square, kept, shared.staging, self.me)
        plgpu.barrier_arrive(shared.staged.at[self.me])
