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

from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.types import Int
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import LOG2E, WARP_ROWS
from pallas_kernels.device.warp_products import BLOCKS
from pallas_kernels.hopper.gated.channel_decays import ChannelDecays, load_decays
from pallas_kernels.hopper.gated.layout import Factor
from pallas_kernels.hopper.gated.run import (
    STEEPEST,
    Chunk,
    Run,
    along_columns,
    by_rows,
    lower_triangle,
    panels_of,
    products,
)
from pallas_kernels.hopper.gated.writer import Writer
from pallas_kernels.hopper.linear.chunks import SQUARE, RoundedWeights
from pallas_kernels.hopper.memory.tiles import Tiles
from pallas_kernels.problems.rules import NORM_EPSILON, safe_decay


class _Gates(NamedTuple):
    """A chunk's vectors as they are stored, along the rows."""

    decay: Array | None
    strength: Array | None


class _Scales(NamedTuple):
    """The factors on q and k: scalars, or vectors along the rows."""

    q: Any
    k: Any


class Solver(NamedTuple):
    run: Run
    writer: Writer
    number: Int

    def solve(self) -> None:
        run = self.run
        solvers = run.layout.solvers

        def take_turn(turn: Array, gates: _Gates) -> _Gates:
            chunk = Chunk(run, turn * solvers + self.number)
            following = _load_gates(chunk.later(solvers))  # they arrive while this chunk is solved
            self._prepare(chunk, gates)
            return following

        @pl.when(self.number == 0)
        def _() -> None:
            pl.loop(0, run.layout.stages.keys)(lambda number: _fetch_keys(Chunk(run, number)))

        turns = divide_up(run.chunks - self.number, solvers)
        lax.fori_loop(0, turns, take_turn, _load_gates(Chunk(run, self.number)))
        run.finish()

    def _prepare(self, chunk: Chunk, gates: _Gates) -> None:
        layout = self.run.layout
        shared = self.run.shared
        earlier = chunk.later(-layout.stages.solved)
        decays = load_decays(chunk) if layout.by_channel else None

        @pl.when(earlier.number >= 0)
        def _() -> None:
            plgpu.barrier_wait(shared.barriers.scanned.at[earlier.key_slot])
            _fetch_keys(earlier.later(layout.stages.keys))

        plgpu.barrier_wait(shared.barriers.keys_loaded.at[chunk.key_slot])
        shared.k.keep_rows(chunk.key_slot, 0, chunk.tokens)
        if decays is None:
            self._with_token_decays(chunk, gates)
        else:
            self._with_channel_decays(chunk, gates, decays)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.barriers.solved.at[chunk.key_slot])

    def _with_token_decays(self, chunk: Chunk, gates: _Gates) -> None:
        shared = self.run.shared
        keys = panels_of(shared.k, chunk.key_slot)
        scales = self._scales(chunk)

        def weigh() -> list[Array]:
            return [self._weigh(chunk, gates, scales)]

        if shared.q is None and not self.writer.recalls:
            weigh()
            return
        if shared.q is None:
            overlaps, weights = products(by_rows(keys, keys), meanwhile=weigh)
        else:
            scores, weights = products(by_rows(panels_of(shared.q, chunk.key_slot), keys), meanwhile=weigh)
            if not self.writer.recalls:
                _publish_scores(chunk, scores * weights, scales)
                return
            (overlaps,) = products(
                by_rows(keys, keys), meanwhile=lambda: _publish_scores(chunk, scores * weights, scales)
            )
        self.writer.solve(chunk, overlaps * weights * SQUARE.per_row(scales.k))

    def _with_channel_decays(self, chunk: Chunk, gates: _Gates, decays: list[Array]) -> None:
        channels = ChannelDecays(chunk, self.number)
        channels.publish(decays)
        scales = self._scales(chunk)
        scores, overlaps = channels.products()
        weights = self._weigh(chunk, gates, scales)
        if scores is not None:
            _publish_scores(chunk, scores * weights, scales)
        if overlaps is not None:
            self.writer.solve(chunk, overlaps * weights * SQUARE.per_row(scales.k))
        channels.fade_tiles()

    def _scales(self, chunk: Chunk) -> _Scales:
        problem = self.run.problem
        shared = self.run.shared
        if not problem.normalize:
            return _Scales(problem.scale[0], 1.0)
        of_q = 1.0 if shared.q is None else _inverse_norms(shared.q, chunk.key_slot)
        return _Scales(of_q * problem.scale[0], _inverse_norms(shared.k, chunk.key_slot))

    def _weigh(self, chunk: Chunk, gates: _Gates, scales: _Scales) -> Array:
        """Publishes the chunk's factors, and returns its weights, which include the norm of the key that writes."""
        shared = self.run.shared
        rule = self.run.problem.rule
        rates, sums, strengths = (shared.exchange.at[self.number, i] for i in range(3))
        ones = SQUARE.row_vector(1.0)
        strength = (ones if gates.strength is None else rule.safe_strength(gates.strength)) * scales.k
        strengths[...] = strength
        if gates.decay is None:
            _publish_factors(chunk, scales, ones, strength)
            intrinsics.join_warps()
            return lower_triangle(along_columns(strengths))
        rate = safe_decay(gates.decay, STEEPEST / LOG2E) * LOG2E
        rates[...] = jnp.where(SQUARE.row_numbers() < chunk.tokens, rate, 0.0)
        intrinsics.join_warps()
        spent = lower_triangle(along_columns(rates)).sum(axis=1)
        total = plgpu.load(rates, layout=SQUARE.column_layout, optimized=False).sum()
        sums[...] = spent
        shared.fades[chunk.stage] = jnp.exp2(-total)
        _publish_factors(chunk, scales, jnp.exp2(-spent), strength * jnp.exp2(spent - total))
        intrinsics.join_warps()
        return lower_triangle(jnp.exp2(along_columns(sums) - SQUARE.per_row(spent)) * along_columns(strengths))


def _fetch_keys(chunk: Chunk) -> None:
    run = chunk.run
    problem = run.problem
    shared = run.shared

    @pl.when(chunk.exists)
    def _() -> None:
        barrier = shared.barriers.keys_loaded.at[chunk.key_slot]
        shared.k.load(chunk.key_slot, 0, chunk.rows_of(problem.k, problem.key_head(run.head)), barrier)
        if shared.q is not None:
            shared.q.load(
                chunk.key_slot, 0, chunk.rows_of(problem.q, problem.query_head(run.head, run.member)), barrier
            )


def _load_gates(chunk: Chunk) -> _Gates:
    rule = chunk.run.problem.rule
    rows = chunk.row_numbers()

    def read(source: Any, index: tuple[Int, ...]) -> Array:
        return indexed.gather(source, [jnp.broadcast_to(i, rows.shape) for i in index], SQUARE.row_layout)

    return _Gates(
        decay=None if rule.form == "channel" else rule.read_decay(read, rows, chunk.run.head),
        strength=None if rule.strength is None else read(rule.strength, (rows, chunk.run.head)),
    )


def _inverse_norms(tiles: Tiles, slot: Array) -> Array:
    """A row's product with itself takes a fifth of the instructions on the tensor cores."""
    squares = BLOCKS.full(0.0)
    for panel in panels_of(tiles, slot):
        for block in warp_products.blocks_of(plgpu.load(panel, layout=SQUARE.layout)):
            squares = warp_products.add_row_products(squares, block, block)
    is_own = BLOCKS.per_row(warp_products.block_rows() & (WARP_ROWS - 1)) == BLOCKS.column_numbers()
    return lax.rsqrt(jnp.where(is_own, squares, 0.0).sum(axis=1) + NORM_EPSILON)


def _publish_factors(chunk: Chunk, scales: _Scales, left: Array, joining: Array) -> None:
    """`left` is what remains of the state at each token."""
    run = chunk.run
    factors = run.shared.factors.at[chunk.stage]
    factors[int(Factor.JOIN)] = joining
    if run.layout.recalls:
        factors[int(Factor.RECALL)] = left * scales.k
    if run.layout.answers:
        factors[int(Factor.ANSWER)] = left * scales.q


def _publish_scores(chunk: Chunk, scores: Array, scales: _Scales) -> tuple[()]:
    shared = chunk.run.shared
    assert shared.scores is not None
    rounded = RoundedWeights.of(scores * SQUARE.per_row(scales.q), shared.scores.dtype)
    shared.scores.write(chunk.stage, rounded.values)
    if rounded.units is not None:
        shared.factors[chunk.stage, int(Factor.SCORE_UNIT)] = rounded.units
    return ()
