"""The warpgroups that prepare, ahead of the scanners, all of a chunk that does not depend on the state.

With `spent` the running sum of the chunk's decays, for its tokens j <= i:

    weights  [64, 64] = strength[j] * exp(spent[j] - spent[i])
    scores   [64, 64] = q @ k.T * weights
    overlaps [64, 64] = k @ k.T * weights

q and k stay as they came: the scale and their norms go into these and into the `Factor`s. A decay for each channel is
no weight on a product, so `channel_decays` takes the products and fades the tiles, and `spent` is zero here.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide_up, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.rules import NORM_EPSILON
from pallas_kernels.tiled.gated.channel_decays import ChannelDecays
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.gates import TOKEN_LANES, inverse_norms, read_decays, spent_in
from pallas_kernels.tiled.gated.layout import Factor
from pallas_kernels.tiled.gated.run import (
    Chunk,
    Pairs,
    Run,
    along_columns,
    by_rows,
    fetch_keys,
    lower_triangle,
    panels_of,
    products,
)
from pallas_kernels.tiled.linear.chunks import CHUNK, RoundedWeights
from pallas_kernels.tiled.memory.tiles import Tiles


class _Gates(NamedTuple):
    """A chunk's vectors as they are stored."""

    decay: Array | None  # along the columns of `TOKEN_LANES`
    strength: Array | None  # along a square's rows


class _Scales(NamedTuple):
    """The factors on q and k: scalars, or vectors along the rows."""

    q: Any
    k: Any


class _Exchange(NamedTuple):
    """The vectors that a solver's warps pass to each other."""

    sums: Ref  # the running sums of the decays, in base 2
    columns: Ref  # each token's share of its column of the weights


class Solver(NamedTuple):
    run: Run
    correction: Correction | None
    number: Int

    def solve(self) -> None:
        run = self.run
        solvers = run.layout.solvers

        def take_turn(turn: Array, gates: list[_Gates]) -> list[_Gates]:
            chunk = Chunk(run, intrinsics.uniform(turn * solvers + self.number))  # or descriptors are hoisted
            following = _load_gates(chunk.later(solvers))  # they arrive while this chunk is solved
            self._prepare(chunk, gates)
            return following

        self.prime()
        turns = divide_up(run.chunks - self.number, solvers)
        lax.fori_loop(0, turns, take_turn, _load_gates(Chunk(run, self.number)))
        run.finish()

    def prime(self) -> None:
        """Unrolled, these copies would take so many uniform registers that others spill."""
        count = intrinsics.uniform(choose(self.number > 0, 0, self.run.layout.stages.keys))
        pl.loop(0, count)(lambda number: fetch_keys(Chunk(self.run, number)))

    def solve_own(self, chunk: Chunk) -> None:
        """For a scanner that solves too: at the first chunk of each round, this solves its own chunk of the round."""
        own = Chunk(self.run, chunk.number + self.number)
        is_due = split(chunk.number, self.run.layout.solvers)[1] == 0
        pl.when(is_due & own.exists)(lambda: self._prepare(own, _load_gates(own)))

    def _prepare(self, chunk: Chunk, gates: list[_Gates]) -> None:
        """There are gates for each of the block's heads."""
        layout = self.run.layout
        shared = self.run.shared
        earlier = chunk.later(-layout.stages.solved)

        @pl.when(earlier.number >= 0)
        def _() -> None:
            plgpu.barrier_wait(shared.barriers.scanned.at[earlier.key_slot])
            if not layout.scanners_fetch:
                fetch_keys(earlier.later(layout.stages.keys))

        if layout.by_channel:
            ChannelDecays(chunk, self.number).load()
        plgpu.barrier_wait(shared.barriers.keys_loaded.at[chunk.key_slot])
        shared.k.keep_first_rows(chunk.key_slot, chunk.tokens)
        if layout.reverse and shared.q is not None:  # the queries then write to the state's gradient
            shared.q.keep_first_rows(chunk.key_slot, chunk.tokens)
        if layout.by_channel:
            self._with_channel_decays(chunk, *gates)
        elif self.correction is None:
            self._with_plain_writes(chunk, gates)
        else:
            self._with_correction(chunk, self.correction, *gates)
        machine().publish()
        plgpu.barrier_arrive(shared.barriers.solved.at[chunk.key_slot])

    def _with_plain_writes(self, chunk: Chunk, gates: list[_Gates]) -> None:
        """The block's heads share their scores and the mask."""
        chunks = [Chunk(self.run.beside(place), chunk.number) for place in range(len(gates))]

        def exchange() -> tuple[_Scales, list[Array]]:
            scales = _Scales(self._query_scale(chunk), self._inverse_norms(self.run.shared.k, chunk))
            strengths = [self._strength(own, scales) for own in gates]
            for own, own_gates, strength in zip(chunks, gates, strengths, strict=True):
                self._sum_decays(own, own_gates)
                self._exchange(own).columns[...] = strength
            intrinsics.join_warps()
            return scales, strengths

        *scores, scales, strengths = products(*_score_operands(chunk), meanwhile=exchange)
        scores = [lower_triangle(x * SQUARE.per_row(scales.q)) for x in scores]
        for own, strength in zip(chunks, strengths, strict=True):
            sums, columns = self._exchange(own)
            spent = self._publish_fades(own, scales, strength)
            for masked in scores:
                left = jnp.exp2(jnp.minimum(along_columns(sums) - SQUARE.per_row(spent), 0.0))
                _publish_scores(own, masked * along_columns(columns) * left)

    def _with_correction(self, chunk: Chunk, correction: Correction, gates: _Gates) -> None:
        """The keys' norms are on the diagonal of their products. Beta is never negative, so it joins the exponent."""
        problem = self.run.problem
        shared = self.run.shared
        columns = self._exchange(chunk).columns
        keys = panels_of(shared.k, chunk.key_slot)

        def exchange() -> list[Any]:
            self._sum_decays(chunk, gates)
            intrinsics.join_warps()
            return [self._query_scale(chunk)]

        overlaps, of_queries = products(by_rows(keys, keys), meanwhile=exchange)
        scales = _Scales(of_queries, _inverse_roots_of_diagonal(overlaps) if problem.normalize else 1.0)
        strength = self._strength(gates, scales)
        spent = self._publish_fades(chunk, scales, strength)
        columns[...] = spent + jnp.log2(strength)
        intrinsics.join_warps()
        rows = spent - jnp.log2(scales.k) if problem.normalize else spent

        def weigh() -> tuple[Array, Any]:
            """These weights have the norm of the key that reads, too."""
            weights = lower_triangle(jnp.exp2(along_columns(columns) - SQUARE.per_row(rows)))
            return weights, correction.rounded(overlaps * weights)

        *scores, weights, rounded = products(*_score_operands(chunk), meanwhile=weigh)
        for own in scores:
            _publish_scores(chunk, own * weights * SQUARE.per_row(scales.q / scales.k))
        correction.solve(chunk, rounded)

    def _with_channel_decays(self, chunk: Chunk, gates: _Gates) -> None:
        channels = ChannelDecays(chunk, self.number)
        columns = self._exchange(chunk).columns
        correction = self.correction
        scores, overlaps = channels.products() if correction is None or correction.needs_overlaps else (None, None)
        scales = _Scales(self._query_scale(chunk), self._inverse_norms(self.run.shared.k, chunk))
        strength = self._strength(gates, scales)
        columns[...] = strength
        _publish_factors(chunk, scales, SQUARE.row_vector(1.0), strength)
        intrinsics.join_warps()
        weights = lower_triangle(along_columns(columns))
        if scores is not None:
            _publish_scores(chunk, scores * weights * SQUARE.per_row(scales.q))
        if correction is not None:
            rounded = None if overlaps is None else correction.rounded(overlaps * weights * SQUARE.per_row(scales.k))
            correction.solve(chunk, rounded)
        channels.fade_tiles()

    def _exchange(self, chunk: Chunk) -> _Exchange:
        own = self.run.shared.exchange.at[chunk.stage]
        return _Exchange(own.at[0], own.at[1])

    def _sum_decays(self, chunk: Chunk, gates: _Gates) -> None:
        assert gates.decay is not None
        intrinsics.store_runs(
            self._exchange(chunk).sums, spent_in(gates.decay, chunk.tokens), TOKEN_LANES.column_layout
        )

    def _strength(self, gates: _Gates, scales: _Scales) -> Array:
        """Returns the factor on what each token writes, which includes its key's norm."""
        if gates.strength is None:
            return SQUARE.row_vector(1.0) * scales.k
        return self.run.problem.rule.safe_strength(gates.strength) * scales.k

    def _query_scale(self, chunk: Chunk) -> Any:
        return self._inverse_norms(self.run.shared.q, chunk) * self.run.problem.scale[0]

    def _inverse_norms(self, tiles: Tiles | None, chunk: Chunk) -> Any:
        """Returns 1 unless the call normalises."""
        if tiles is None or not self.run.problem.normalize:
            return 1.0
        return inverse_norms(plgpu.load(panel, layout=SQUARE.layout) for panel in panels_of(tiles, chunk.key_slot))

    def _publish_fades(self, chunk: Chunk, scales: _Scales, strength: Array) -> Array:
        """Publishes what follows from the running sums of the decays, and returns those along the rows."""
        sums = self._exchange(chunk).sums
        spent = plgpu.load(sums, layout=SQUARE.row_layout, optimized=False)
        total = sums[CHUNK - 1]
        self.run.shared.fades[chunk.stage] = jnp.exp2(-total)
        _publish_factors(chunk, scales, jnp.exp2(-spent), strength * jnp.exp2(spent - total))
        return spent


def _score_operands(chunk: Chunk) -> list[Pairs]:
    """The list is empty if there are no queries."""
    shared = chunk.run.shared
    return [] if shared.q is None else [by_rows(*(panels_of(x, chunk.key_slot) for x in (shared.q, shared.k)))]


def _load_gates(chunk: Chunk) -> list[_Gates]:
    rule = chunk.run.problem.rule

    def of_head(head: Array) -> _Gates:
        decay = None
        if rule.form != "channel":
            decay = read_decays(rule, chunk.rows(TOKEN_LANES.column_vector_numbers()), head)
        if rule.strength is None:
            return _Gates(decay, None)
        return _Gates(decay, indexed.gather(rule.strength, (chunk.rows(SQUARE.row_numbers()), head), SQUARE.row_layout))

    return [of_head(chunk.run.head + place) for place in range(chunk.run.layout.heads)]


def _inverse_roots_of_diagonal(square: Array) -> Array:
    return lax.rsqrt(warp_products.diagonals(warp_products.diagonal_blocks(square)) + NORM_EPSILON)


def _publish_factors(chunk: Chunk, scales: _Scales, left: Array, joining: Array) -> None:
    """`left` is what remains of the state at each token."""
    run = chunk.run
    factors = run.shared.factors.at[chunk.stage]
    factors[int(Factor.JOIN)] = joining
    if run.layout.recalls:
        factors[int(Factor.RECALL)] = left * scales.k
    if run.layout.answers:
        factors[int(Factor.ANSWER)] = left * scales.q


def _publish_scores(chunk: Chunk, scores: Array) -> None:
    shared = chunk.run.shared
    assert shared.scores is not None
    rounded = RoundedWeights.of(scores, shared.scores.dtype)
    shared.scores.write(chunk.stage, rounded.values)
    if rounded.units is not None:
        shared.factors[chunk.stage, int(Factor.SCORE_UNIT)] = rounded.units
