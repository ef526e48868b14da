"""The gradients of k and v, and in the fast backward pass that of q too.

Each warpgroup keeps 64 keys and their gradients, while the queries of all heads of the group stream past in steps of 32
or 64 tokens. With keys on the rows, a step computes:

    weights    [64, tokens] = exp(logits(k @ q.T) - lse)
    d_products [64, tokens] = weights * (v @ d_out.T - delta)
    d_v [64, value dim] += weights @ d_out
    d_k [64, dim]       += d_products @ q
    d_q [tokens, dim]   += d_products.T @ k, which is added to float32 sums in global memory

This is the backward pass of FlashAttention-2 (Dao, 2023), but only the last product takes its left operand from shared
memory after the softmax.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.mma.backward.dq_sums import AtomicSums
from pallas_kernels.mma.products import Matrix, add_products, products
from pallas_kernels.problems.backward import Backward, Gradients, RowTerms
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.key_rows import KeyInputs, KeyRows, Place
from pallas_kernels.tiled.backward.key_tiling import KeyTiling, fits_one_warpgroup
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory import copies
from pallas_kernels.tiled.memory.copies import Panels, Rows
from pallas_kernels.tiled.memory.key_copy import KeyCopy
from pallas_kernels.tiled.memory.tiles import Tiles


class Shared(NamedTuple):
    k: Tiles  # one for each warpgroup. The gradients leave through them
    v: Tiles
    q: Tiles  # one for each stage
    d_out: Tiles
    terms: Ref
    d_products: Tiles | None  # with sums: one for each warpgroup
    joined: Ref | None  # for `copies.join_block`


def key_gradients(
    backward: Backward,
    table: TermTable,
    tiling: KeyTiling,
    lists: TileLists | None,
    gradients: Any,
    sums: AtomicSums | None,
    only: Array | None = None,
) -> tuple[Gradients, AtomicSums | None]:
    """This is a `KeyGradients`."""
    problem = backward.problem
    warpgroups = tiling.warpgroups
    dtype = problem.q.dtype
    if len(gradients) > 1 and not fits_one_warpgroup(problem):
        apart = (key_gradients(backward, table, tiling, lists, {x: gradients[x]}, None, only)[0] for x in gradients)
        return functools.reduce(operator.or_, apart), None

    def body(inputs: KeyInputs, outputs: tuple[dict[str, Ref], AtomicSums | None], shared: Shared) -> None:
        backward, table, lists, _only = inputs
        gradients, sums = outputs
        work, part = inputs.work(tiling)

        @pl.when(work.exists)
        def _() -> None:
            rows = KeyRows.of(backward.problem, lists, tiling, work, part, warpgroup_index() if warpgroups > 1 else 0)
            _Walk(**vars(rows), d_out=backward.d_out, table=table, shared=shared, sums=sums).run(gradients)

    k, v = (Tiles.allocate(warpgroups, ROWS, dim, dtype) for dim in problem.keys.dims)
    q, d_out = (Tiles.allocate(tiling.stages, tiling.tokens, dim, dtype) for dim in problem.keys.dims)
    terms = plgpu.SMEM((tiling.stages, table.terms, tiling.tokens), F32)
    d_products = None if sums is None else Tiles.allocate(warpgroups, ROWS, tiling.tokens, dtype)
    joined = plgpu.Barrier(num_arrivals=warpgroups) if warpgroups > 1 else None
    inputs = KeyInputs(backward, table, lists, only)
    return launch(
        "key_gradients_mma",
        body,
        inputs,
        (gradients, sums),
        blocks=inputs.blocks(tiling),
        scratch=Shared(k, v, q, d_out, terms, d_products, joined),
        warpgroups=warpgroups,
        manual_barriers=True,
    )


@dataclass(frozen=True)
class _Walk(KeyRows):
    d_out: Ref
    table: TermTable
    shared: Shared
    sums: AtomicSums | None

    def run(self, refs: dict[str, Ref]) -> None:
        shared = self.shared
        own = {"k": shared.k, "v": shared.v}

        @pl.when(self.steps > 0)
        def _() -> None:
            request = self.request
            copy = KeyCopy.of(
                self.problem.keys, request.index, self.work.head, self.first_key, ROWS, request.live_keys()
            )
            copy.fetch_keys(shared.k, self.me)
            copy.fetch_values(shared.v, self.me)
            self._fetch(0)

        zeros = {name: Fragment(ROWS, own[name].panels * own[name].columns).full(0.0) for name in refs}
        totals = lax.fori_loop(0, self.steps, self._advance, zeros)
        copies.join_block(shared.joined)  # no warp still reads the keys
        for name, total in totals.items():
            self._write(refs[name], self.finished(name, total), own[name])

    def _advance(self, step: Array, totals: Gradients) -> Gradients:
        """With one stage, the next step's queries arrive during the product for their gradient."""
        shared = self.shared
        is_double = self.tiling.stages == 2
        place = self.locate(step)
        slot = self._slot(step)
        copies.await_copies(shared.joined)
        if is_double:
            self._fetch_next(step)
        totals = self._add_step(place, slot, totals)
        if self.sums is not None or not is_double:
            copies.join_block(shared.joined)
        if not is_double:
            self._fetch_next(step)
        if self.sums is not None:
            self._add_query_gradient(self.sums, place)
        return totals

    def _add_step(self, place: Place, slot: Int, totals: Gradients) -> Gradients:
        shared = self.shared
        tile = Fragment(ROWS, self.tiling.tokens)
        queries = Matrix.tile(shared.q, slot)
        d_out = Matrix.tile(shared.d_out, slot)

        def terms() -> RowTerms:
            """Loads the terms for each use, so that they hold no registers in between."""
            rows = (shared.terms.at[slot, i] for i in range(self.table.terms))
            return RowTerms(*(tile.per_column(plgpu.load(x, layout=tile.column_layout, optimized=False)) for x in rows))

        (own,) = products([Matrix.tile(shared.k, self.me)], queries.T)
        softmax = self.recompute(place, own, terms())
        totals = dict(totals)
        if "v" in totals:
            (totals["v"],) = add_products([totals["v"]], [softmax.dropped().astype(d_out.dtype)], d_out)
        if "k" not in totals and shared.d_products is None:
            return totals
        (d_weights,) = products([Matrix.tile(shared.v, self.me)], d_out.T)
        d_products = lax.optimization_barrier(softmax.d_products(d_weights, terms().delta).astype(queries.dtype))
        if shared.d_products is not None:
            shared.d_products.write_square(self.me, 0, d_products)
        if "k" in totals:
            (totals["k"],) = add_products([totals["k"]], [d_products], queries)
        return totals

    def _add_query_gradient(self, sums: AtomicSums, place: Place) -> None:
        """Two warpgroups each take one panel, for the keys of both."""
        shared = self.shared
        warpgroups = self.tiling.warpgroups
        assert shared.d_products is not None
        first, end = self.live_tokens()
        kept = first - place.token, end - place.token
        for panel in range(0, shared.k.panels, warpgroups):
            square = None
            for owner in range(warpgroups):
                left = Matrix.tile(shared.d_products, owner).T
                (square,) = add_products([square], [left], Matrix.tile(shared.k, owner, panel + self.me, panels=1))
            assert square is not None
            sums.add(place.head, self.request.start + place.token, panel + self.me, square, kept)

    def _slot(self, step: Int) -> Int:
        return step & 1 if self.tiling.stages == 2 else 0

    def _fetch_next(self, step: Array) -> None:
        pl.when(step + 1 < self.steps)(lambda: self._fetch(step + 1))

    def _fetch(self, step: Int) -> None:
        """Each warpgroup takes its share of the rows. Those that see no key may hold anything, and arrive as zeros."""
        shared = self.shared
        tokens = self.tiling.tokens
        slot = self._slot(step)
        token, head, _ = self.locate(step)
        share = tokens // self.tiling.warpgroups
        numbers = copies.row_numbers(share, token + self.me * share)
        for tiles, source in ((shared.q, self.problem.q), (shared.d_out, self.d_out)):
            rows = Rows.run(source, (self.request.start, head), 0, numbers, self.live_tokens())
            copies.fetch(Panels.of(tiles, slot, share, self.me * share), rows)
        column = self.table.first_column(self.problem.queries, self.request.index) + token
        pl.when(self.me == 0)(lambda: copies.fetch_vectors(shared.terms.at[slot], self.table.values, head, column))

    def _write(self, ref: Ref, gradient: Array, staging: Tiles) -> None:
        keys = self.problem.keys
        if isinstance(keys, PagedKeys) or self.tiling.parts > 1 or ref.dtype == F32:
            self.store(ref, gradient)
            return

        def by_copy() -> None:
            rows = pl.ds(keys.segments.start(self.work.request) + self.first_key, ROWS)
            staging.write(self.me, gradient)
            machine().publish()
            staging.store(self.me, 0, Window(ref, (rows, self.work.head)))
            machine().send()
            machine().await_sent()

        lax.cond(self.are_all_live(), by_copy, lambda: self.store(ref, gradient))
