"""The passes of a radix select over a run of scores, by one warpgroup.

Four passes count the scores by one more byte each. That leaves the score of the last key that is taken, and how many
that tie with it are taken. A fifth writes the indices, in ascending order. Counts are integers, so the bits repeat.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide_up
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_sums
from pallas_kernels.device.counting import Stretch
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.problems.selection import NO_RESULT, as_ordered_integers

_BITS = 8
BYTES = 32 // _BITS
BINS = Fragment.streaming(1 << _BITS, run=(1 << _BITS) // LANES)
"""Each warp holds a whole vector along its columns."""
STRETCH = Stretch(per_thread=32)
_FILLED = Stretch(per_thread=4)
_LEAST = -(2**31)


class Shared(NamedTuple):
    counts: Ref  # for each bin
    of_warps: Ref

    @classmethod
    def allocate(cls) -> "Shared":
        return cls(plgpu.SMEM((BINS.columns,), jnp.int32), Stretch.allocate_scratch())


class Threshold(NamedTuple):
    score: Array  # as an ordered integer, at the least that its known bytes allow
    ties: Array  # how many are taken of those that agree with it

    @classmethod
    def unknown(cls, taken: Array) -> "Threshold":
        return cls(taken * 0 + _LEAST, taken)

    def refined(self, byte: Int, counts: Array) -> tuple["Threshold", Array]:
        """Takes the whole row's counts by one more byte. Also returns the bin of the last key that is taken."""
        is_short = warp_sums.running_sums(counts, BINS.column_layout, reverse=True) < self.ties
        last_bin = BINS.columns - 1 - is_short.astype(jnp.int32).sum()
        above = jnp.where(is_short, counts, 0).sum()
        return Threshold(self.score ^ (last_bin << _shift(byte)), self.ties - above), last_bin


class _Piece(NamedTuple):
    keys: Array
    scores: Array
    is_candidate: Array

    def has_nan(self) -> Array:
        """Returns 1 in a warp that has one, and else 0."""
        is_nan = self.is_candidate & (self.scores != self.scores)
        return intrinsics.any_in_warp(is_nan, STRETCH.tile.layout).astype(jnp.int32)


class Run(NamedTuple):
    """The keys from `first` to `end`, in one row of the scores."""

    scores: Ref
    row: Array
    first: Array
    end: Array
    shared: Shared

    def counts(self, byte: Int, known: Threshold) -> Array:
        """Counts the scores that agree with the threshold so far, by that byte. An xor with it leaves them no other."""
        counts = self.shared.counts
        layout = BINS.column_layout
        intrinsics.join_warps()  # all have read the counts before
        intrinsics.store_runs(counts, plgpu.layout_cast(jnp.zeros(BINS.columns, jnp.int32), layout), layout)
        intrinsics.join_warps()  # no zero comes after a count

        @pl.loop(0, self._steps)
        def _(step: Array) -> None:
            piece = self._piece(step)
            bins = lax.shift_right_logical(as_ordered_integers(piece.scores) ^ known.score, _shift(byte))
            STRETCH.tally(counts, bins & (BINS.columns - 1), piece.is_candidate & (bins >> _BITS == 0))

        intrinsics.join_warps()  # all counts are in
        return plgpu.load(counts, layout=layout, optimized=False)

    def has_nan(self) -> Array:
        in_warp = lax.fori_loop(0, self._steps, lambda step, found: found | self._piece(step).has_nan(), self.row * 0)
        return Stretch.anywhere(in_warp, self.shared.of_warps)

    def write(self, indices: Ref, row: Array, threshold: Threshold, first_place: Array) -> Array:
        """Writes the keys that are taken, from indices[row, first_place] on. Returns whether a score was NaN."""
        layout = STRETCH.tile.layout

        def write(step: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            written, ties, has_nan = so_far
            piece = self._piece(step)
            scores = as_ordered_integers(piece.scores)
            is_tie = piece.is_candidate & (scores == threshold.score)
            among_ties = STRETCH.ranks(is_tie, self.shared.of_warps)
            is_taken = piece.is_candidate & (scores > threshold.score)
            is_taken |= is_tie & (among_ties.before < threshold.ties - ties)
            places = STRETCH.ranks(is_taken, self.shared.of_warps)
            indexed.scatter(indices, (row, jnp.where(is_taken, written + places.before, -1)), piece.keys, layout)
            return written + places.total, ties + among_ties.total, has_nan | piece.has_nan()

        zero = row * 0
        _, _, in_warp = lax.fori_loop(0, self._steps, write, (first_place, zero, zero))
        return Stretch.anywhere(in_warp, self.shared.of_warps)

    @property
    def _steps(self) -> Array:
        return divide_up(self.end - self.first, STRETCH.size)

    def _piece(self, step: Array) -> _Piece:
        keys = STRETCH.numbers() + step * STRETCH.size + self.first
        return _Piece(keys, indexed.gather(self.scores, (self.row, keys), STRETCH.tile.layout), keys < self.end)


def fill_rest(indices: Ref, row: Array, candidates: Array, is_bad: Array) -> None:
    """Pads a row that has too few candidates with -1, and fills all of a bad one with `NO_RESULT`."""

    @pl.loop(choose(is_bad, 0, candidates), indices.shape[1], step=_FILLED.size)
    def _(first: Array) -> None:
        filling = _FILLED.tile.full(choose(is_bad, NO_RESULT, -1))
        indexed.scatter(indices, (row, _FILLED.numbers() + first), filling, _FILLED.tile.layout)


def _shift(byte: Int) -> Int:
    return 32 - _BITS * (byte + 1)
