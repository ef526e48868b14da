"""What the three warpgroups of `wide_gradients` do."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE, STRIP_TILE, add_strips
from pallas_kernels.device.machine import Loads
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows
from pallas_kernels.device.squares import load_squares, store_square
from pallas_kernels.hopper.key_copies import received, tile_arrivals
from pallas_kernels.hopper.wide_backward import key_sums
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import OF_TERMS, PAIR_SUMS, Backward, Gradients, RowTerms
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.query_rows import add_shares, finish_rows, recompute
from pallas_kernels.tiled.memory import copies, tiles
from pallas_kernels.tiled.memory.copies import Panels, Rows
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles
from pallas_kernels.tiled.query_tiles import QueryTiling, result_index

_MOST_PANELS = 6  # of q's gradient, in the warpgroup that does nothing else
_LOADED_TOGETHER = 16  # panels of the output, times the bytes of an element
_WEIGHTS = 0
_D_PRODUCTS = 1


class Shared(NamedTuple):
    q: Tiles
    d_out: Tiles
    keys: Tiles
    factors: Tiles  # a step's weights and d_products
    places: Ref  # and the rows of the sums for its keys
    has_keys: Ref  # keeps the products from a tile of keys until its copies have landed
    has_values: Ref  # likewise
    has_rows: Ref  # keeps them from q and d_out until those are there
    has_factors: Ref  # keeps the other two warpgroups from a step until its factors are there
    multiplied: Ref  # keeps the next copy from the keys until q's gradient has had them
    taken: Ref  # keeps the next factors out until the gradients of the keys have had these

    @classmethod
    def allocate(cls, problem: Attention) -> "Shared":
        dims = problem.keys.dims
        q, d_out, keys = (Tiles.allocate(1, ROWS, width, problem.q.dtype) for width in (*dims, max(dims)))
        arrivals = [tile_arrivals(problem.keys, keys.narrowed(dim)) for dim in dims]
        of_copies = (plgpu.Barrier(num_arrivals=count, num_barriers=1) for count in arrivals)
        others = (plgpu.Barrier(num_arrivals=1) for _ in range(4))
        factors = Tiles.allocate(2, ROWS, ROWS, problem.q.dtype)
        return cls(q, d_out, keys, factors, plgpu.SMEM((ROWS,), jnp.int32), *of_copies, *others)


@dataclass(frozen=True)
class Job:
    backward: Backward
    rows: QueryRows
    stream: KeyStream
    shared: Shared
    by_row: dict[str, Ref]
    sums: dict[str, Ref]

    @classmethod
    def of(
        cls, backward: Backward, lists: TileLists | None, tiling: QueryTiling, work: Work, shared: Shared, *results: Any
    ) -> "Job":
        problem = backward.problem
        request, key_tiles = tiling.resolve(problem, lists, work, 0, False)
        k = Pipeline(shared.keys.narrowed(problem.keys.dims[0]), shared.has_keys, None, 1)
        v = Pipeline(shared.keys.narrowed(problem.value_dim), shared.has_values, None, 1)
        rows = tiling.rows(problem, work, request, 0)
        return cls(backward, rows, KeyStream(k, v, request, key_tiles), shared, *results)

    def differentiate(self) -> None:
        """Fetches the keys and makes the factors. It also has the panels of q's gradient that are left over."""
        shared = self.shared
        stream = self.stream
        self._fetch_first(0, self._loads(0))
        terms = jax.tree.map(SQUARE.per_row, self._row_terms())
        slopes = self.rows.slopes()

        def step(i: Array, shares: Gradients, panels: dict[int, Ref]) -> Gradients:
            places = self._key_places(i) if self.sums else None
            shares, weights, d_products = self._factors(i, shares, terms, slopes)
            if self.sums:
                pl.when(i > 0)(lambda: plgpu.barrier_wait(shared.taken))
                shared.factors.write_square(_WEIGHTS, 0, weights)
                shared.places[...] = places
            shared.factors.write_square(_D_PRODUCTS, 0, d_products)
            plgpu.commit_smem()  # the tensor cores see them
            plgpu.barrier_arrive(shared.has_factors)
            ahead = self._loads(jnp.minimum(i + 1, stream.tiles.total - 1))
            slot = _only_slot(i, 2)
            for panel, sums in panels.items():
                plgpu.wgmma(sums, d_products, shared.keys.panel(slot, panel))
            plgpu.wgmma_wait(0)
            intrinsics.join_warps()  # all have finished with the keys
            plgpu.barrier_wait(shared.multiplied)
            pl.when(i + 1 < stream.tiles.total)(lambda: self._fetch_first(i + 1, ahead))
            return shares

        def run(panels: dict[int, Ref]) -> tuple[Gradients, dict[int, Array]]:
            shares = {name: STRIP_TILE.full(0.0) for name in self.by_row if name in PAIR_SUMS}
            shares = lax.fori_loop(0, stream.tiles.total, lambda i, shares: step(i, shares, panels), shares)
            return shares, {panel: sums[...] for panel, sums in panels.items()}

        shares, panels = _with_squares(run, range(_MOST_PANELS, shared.q.panels))
        finish_rows(self.rows, shares, None, self.by_row)
        self._store_query_gradient(panels)
        if self.sums:
            plgpu.barrier_wait(shared.taken)

    def add_to_queries(self) -> None:
        shared = self.shared
        self._fetch_rows()

        def run(panels: dict[int, Ref]) -> dict[int, Array]:
            @pl.loop(0, self.stream.tiles.total)
            def _(i: Array) -> None:
                slot = _only_slot(i)
                plgpu.barrier_wait(shared.has_factors)
                for panel, sums in panels.items():
                    plgpu.wgmma(sums, shared.factors.panel(slot + _D_PRODUCTS, 0), shared.keys.panel(slot, panel))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(shared.multiplied)

            return {panel: sums[...] for panel, sums in panels.items()}

        self._store_query_gradient(_with_squares(run, range(min(_MOST_PANELS, shared.q.panels))))

    def add_to_keys(self) -> None:
        """A square of a step's shares is added to the sums while the next is multiplied."""
        if not self.sums:
            return
        shared = self.shared
        squares = [(name, panel) for name, sums in self.sums.items() for panel in range(sums.shape[-1] // PANEL)]

        @pl.loop(0, self.stream.tiles.total)
        def _(i: Array) -> None:
            plgpu.barrier_wait(shared.has_factors)
            slot = _only_slot(i, 3)
            places = plgpu.load(shared.places, layout=key_sums.LINES.row_layout, optimized=False)
            lines = key_sums.LINES.full(0.0)
            add = None
            for name, panel in squares:
                square = self._key_share(name, panel, slot, meanwhile=add)
                if (name, panel) == squares[-1]:
                    plgpu.barrier_arrive(shared.taken)
                lines = intrinsics.right_now(functools.partial(key_sums.in_lines, square), lines)
                add = functools.partial(key_sums.add, self.sums[name], places, lines, panel)
            assert add is not None
            add()

    def _key_share(self, name: str, panel: int, slot: Array, meanwhile: Callable[[], None] | None) -> Array:
        """Returns one square of a step's share in the gradient of k or v."""
        shared = self.shared
        weights, d_products = (shared.factors.panel(slot + x, 0).T for x in (_WEIGHTS, _D_PRODUCTS))
        of_values = [(weights, shared.d_out)]
        terms = {"k": [(d_products, shared.q)] + of_values * self._is_latent, "v": of_values}

        def run(sums: Ref) -> Array:
            for left, right in terms[name]:
                if panel < right.panels:
                    plgpu.wgmma(sums, left, right.panel(slot, panel))
            if meanwhile is not None:
                meanwhile()
            intrinsics.keep_zero()
            return sums[...]

        return pl.run_scoped(run, plgpu.ACC(SQUARE.shape, F32))

    @property
    def _problem(self) -> Attention:
        return self.backward.problem

    @property
    def _is_latent(self) -> bool:
        return isinstance(self._problem.keys, LatentKeys)

    @property
    def _kv_head(self) -> Array:
        return divide(self.rows.first_head, self._problem.group)

    def _loads(self, i: Int) -> Loads:
        return self.stream.loads(self._problem.keys, self._kv_head, i)

    def _fetch_first(self, i: Int, loads: Loads) -> None:
        self.stream.k.fill(i, loads.k) if self._is_latent else self.stream.v.fill(i, loads.v)

    def _factors(
        self, i: Array, shares: Gradients, terms: RowTerms, slopes: Array | None
    ) -> tuple[Gradients, Array, Array]:
        """Returns the `PAIR_SUMS` with the step's shares, its weights, and its d_products."""
        shared = self.shared
        stream = self.stream
        scores = self._problem.scores
        slot = _only_slot(i)

        def run(products: Ref, d_weights: Ref) -> tuple[Gradients, Array, Array]:
            if not self._is_latent:
                loads = self._loads(i)
                stream.values(i)
                tiles.issue_row_products(d_weights, shared.d_out, slot, stream.v.tiles, _only_slot(i, 1))
                plgpu.wgmma_wait(0)
                intrinsics.join_warps()  # all have finished with the values
                stream.k.fill(i, loads.k)
            received(stream, self._problem.keys, i)
            tiles.issue_row_products(products, shared.q, slot, stream.k.tiles, slot)
            if self._is_latent:
                tiles.issue_row_products(d_weights, shared.d_out, slot, stream.v.tiles, _only_slot(i, 1))
            ready = plgpu.wgmma_accumulator_load(products, wait_n=stream.v.tiles.panels * self._is_latent)
            softmax = recompute(self.rows, ready, stream.tiles.first_key(i), slopes, terms, stream.tiles.doubts(i))
            if not scores.plain_factor:  # a bias may hold anything for the rows that have no gradient
                softmax = softmax._replace(weights=jnp.where(terms.lse == jnp.inf, 0.0, softmax.weights))
            ready = d_weights[...]
            d_products = softmax.d_products(ready, terms.delta) * scores.scale[0]
            weights, d_products = (x.astype(shared.factors.dtype) for x in (softmax.dropped(), d_products))
            return add_shares(shares, softmax, ready, terms.delta), weights, d_products

        return pl.run_scoped(run, *[plgpu.ACC(SQUARE.shape, F32)] * 2)

    def _row_terms(self) -> RowTerms:
        """Waits for `_fetch_rows`. It also stores the gradients that follow from the terms alone."""
        backward = self.backward
        d_out = self.shared.d_out
        token, head = self.rows.token_and_head()
        index = self._live_index()
        dots = STRIP_TILE.full(0.0)
        out = backward.results.out
        for panels in itertools.batched(range(d_out.panels), _LOADED_TOGETHER // out.dtype.itemsize):
            squares = load_squares([(out, panel * PANEL) for panel in panels], index)
            if panels[0] == 0:
                plgpu.barrier_wait(self.shared.has_rows)
            for panel, square in zip(panels, squares, strict=True):
                dots = add_strips(dots, square.astype(F32) * d_out.read_square(0, panel).astype(F32))
        request = self.rows.request
        row = jnp.where((token < request.length) & (head < self._problem.heads), request.start + token, -1)
        vectors = backward.results.lse, backward.results.remainder, backward.d_lse
        lse, remainder, d_lse = jax.tree.map(lambda x: indexed.gather(x, (row, head), ROW_LAYOUT), vectors)
        terms = RowTerms.of(row >= 0, dots.sum(axis=1), lse, remainder, d_lse)
        sinks = indexed.with_vector_indexing(self._problem.scores.sinks, ROW_LAYOUT)
        for name in sorted(OF_TERMS & self.by_row.keys()):
            indexed.scatter(self.by_row[name], result_index(self.rows), terms.share(name, sinks, head), ROW_LAYOUT)
        return terms._replace(lse=jnp.where(index[0] >= 0, terms.lse, jnp.inf))

    def _fetch_rows(self) -> None:
        """Starts to copy the output's cotangent and q."""
        problem = self._problem
        shared = self.shared
        token, head = self._live_index(copies.row_numbers(ROWS))
        own = tiles.panels_for(problem.q.shape[-1])
        for source, target, panels in (
            (self.backward.d_out, shared.d_out, range(shared.d_out.panels)),
            (problem.q, shared.q, range(own)),
            (problem.q_rope, shared.q, range(own, shared.q.panels)),
        ):
            if source is not None:
                copies.fetch(Panels.of(target, 0, ROWS, panels=panels), Rows.at(source, (token, head), token >= 0))
        copies.arrive_when_copied(shared.has_rows)

    def _live_index(self, row: Array | None = None) -> tuple[Array, Array]:
        """Returns the rows' places in q, with -1 for those that see no key: they may hold anything."""
        request = self.rows.request
        token, head = self.rows.token_and_head(row)
        first, end = request.seeing_tokens(0, request.key_end)
        return jnp.where((token >= first) & (token < end), request.start + token, -1), head

    def _key_places(self, i: Int) -> Array:
        """Returns the rows of the sums for a tile of keys."""
        request = self.rows.request
        keys = indexed.with_vector_indexing(self._problem.keys, ROW_LAYOUT)
        key = SQUARE.row_numbers() + self.stream.tiles.first_key(i)
        page, row = keys.find(request.index, key)
        first, end = request.live_keys()
        place, *inner = keys.index(page, row, self._kv_head)
        for index, size in zip(inner, keys.k.shape[1:], strict=False):
            place = place * size + index
        return key_sums.or_spare(place, (key >= first) & (key < end), math.prod(keys.k.shape[:-1]))

    def _store_query_gradient(self, panels: dict[int, Array]) -> None:
        # Otherwise the indices of the queries are kept for this, in registers that the loop needs.
        anew = replace(self, rows=replace(self.rows, first_head=intrinsics.uniform(self.rows.first_head)))
        is_live = SQUARE.per_row(anew._live_index()[0]) >= 0
        places = _panels_of(self.by_row["q"], self.by_row.get("q_rope"))
        for panel, square in panels.items():
            ref, column = places[panel]
            store_square(ref, result_index(anew.rows), jnp.where(is_live, square, 0.0), column)


def _only_slot(step: Array, use: int = 0) -> Array:
    """Returns 0, so that ptxas cannot keep the tiles' addresses in registers from one step or one use to the next."""
    return intrinsics.uniform(step) >> 31 - use


def _panels_of(q: Ref, q_rope: Ref | None) -> list[tuple[Ref, int]]:
    """Returns the array and the first column of each panel."""
    return [(ref, column) for ref in (q, q_rope) if ref is not None for column in range(0, ref.shape[-1], PANEL)]


def _with_squares[Result](run: Callable[[dict[int, Ref]], Result], panels: range) -> Result:
    """Gives `run` an accumulator for each panel."""
    return pl.run_scoped(run, {panel: plgpu.ACC(SQUARE.shape, F32) for panel in panels}) if panels else run({})
