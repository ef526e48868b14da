"""Finds the best scores of each row by a radix select, and lists their indices in ascending order.

A block takes one row. Four passes count its scores by one more byte each, which leaves the score of the last key that
is taken, and how many that tie with it are taken. A fifth writes the indices. Counts are integers, so the bits repeat.
A few long rows take two rounds: blocks choose within parts of each row, and then one among their choices.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide_up, split
from pallas_kernels.core.sizes import least
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed, intrinsics, warp_sums
from pallas_kernels.device.counting import Stretch
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.selection import NO_RESULT, KeyRange, Selection, as_ordered_integers

_BITS = 8
_BINS = 1 << _BITS
_BIN_LAYOUT = Fragment.streaming(_BINS, run=_BINS // LANES).column_layout
_STRETCH = Stretch(per_thread=32)
_FILLED = Stretch(per_thread=4)
_LEAST_THINNING = 4  # keys of a part for each that it chooses
_MOST_PARTS = 8
_LEAST = -(2**31)


class Shared(NamedTuple):
    counts: Ref  # for each bin
    of_warps: Ref


class _Threshold(NamedTuple):
    score: Array  # as an ordered integer, at the least that its known bytes allow
    ties: Array  # how many are taken of those that agree with it


class _Inputs(NamedTuple):
    problem: Selection
    scores: Ref
    first_row: Ref | None
    shortlist: Ref | None = None  # [rows, parts * count], the result of a first round


def top_k(target: Target, problem: Selection, scores: Array, first_row: Array | None, indices: Any) -> Array:
    """`scores` are those of the rows from first_row[0] on. Only these rows of `indices` are written."""
    rows, capacity = scores.shape
    count = problem.count
    fewest_keys = max(_LEAST_THINNING * count, _STRETCH.size)
    parts = least(capacity // fewest_keys, 2 * target.multiprocessors // rows, _MOST_PARTS)

    def within_part(inputs: _Inputs, shortlist: Ref, shared: Shared) -> None:
        place, part = split(block_index(), parts)
        first, end, _ = inputs.problem.key_range(_row_of(inputs, place))
        share = divide_up(end - first, parts)
        own = KeyRange(jnp.minimum(first + part * share, end), jnp.minimum(first + (part + 1) * share, end), False)
        _Row(inputs, place, own, shared).select(shortlist, place * parts + part)

    def within_row(inputs: _Inputs, indices: Ref, shared: Shared) -> None:
        row = _row_of(inputs, block_index())

        @pl.when(row < inputs.problem.queries.rows)
        def _() -> None:
            _Row(inputs, block_index(), inputs.problem.key_range(row), shared).select(indices, row)

    scratch = Shared(plgpu.SMEM((_BINS,), jnp.int32), Stretch.allocate_scratch())
    options: dict[str, Any] = {"scratch": scratch, "manual_barriers": True}
    inputs = _Inputs(replace(problem, q=None, weights=None), scores, first_row)
    if parts > 2:
        type_ = jax.ShapeDtypeStruct((rows * parts, count), jnp.int32)
        shortlist = launch("top_k", within_part, inputs, type_, blocks=rows * parts, **options)
        inputs = inputs._replace(shortlist=shortlist.reshape(rows, parts * count))
    return launch("top_k", within_row, inputs, indices, blocks=rows, **options)


def _row_of(inputs: _Inputs, place: Array) -> Array:
    return place + (0 if inputs.first_row is None else inputs.first_row[0])


class _Piece(NamedTuple):
    keys: Array
    scores: Array
    is_candidate: Array


class _Row(NamedTuple):
    inputs: _Inputs
    place: Array  # among the rows of the scores
    keys: KeyRange
    shared: Shared

    @property
    def wanted(self) -> int:
        return self.inputs.problem.count

    def select(self, indices: Ref, row: Array) -> None:
        candidates = self.keys.end - self.keys.first
        everything = _Threshold(candidates * 0 + _LEAST, candidates)
        threshold = lax.cond(candidates > self.wanted, self._threshold, lambda: everything)
        has_nan = self._write(indices, row, threshold)
        is_bad = self.keys.is_bad | Stretch.anywhere(has_nan, self.shared.of_warps)

        @pl.loop(choose(is_bad, 0, candidates), self.wanted, step=_FILLED.size)
        def _(first: Array) -> None:
            filling = _FILLED.tile.full(choose(is_bad, NO_RESULT, -1))
            indexed.scatter(indices, (row, _FILLED.numbers() + first), filling, _FILLED.tile.layout)

    @property
    def _steps(self) -> Array:
        shortlist = self.inputs.shortlist
        return divide_up(self.keys.end - self.keys.first if shortlist is None else shortlist.shape[1], _STRETCH.size)

    def _piece(self, step: Array) -> _Piece:
        shortlist = self.inputs.shortlist
        layout = _STRETCH.tile.layout
        numbers = _STRETCH.numbers() + step * _STRETCH.size
        if shortlist is None:
            keys = numbers + self.keys.first
            return _Piece(keys, indexed.gather(self.inputs.scores, (self.place, keys), layout), keys < self.keys.end)
        keys = indexed.gather(shortlist, (self.place, numbers), layout)
        scores = jnp.where(keys == NO_RESULT, jnp.nan, indexed.gather(self.inputs.scores, (self.place, keys), layout))
        return _Piece(keys, scores, (keys >= 0) & (numbers < shortlist.shape[1]))

    def _threshold(self) -> _Threshold:
        counts = self.shared.counts

        def refine(byte: Array, known: _Threshold) -> _Threshold:
            """Taken apart from the threshold by xor, the scores that agree with it so far leave a single byte."""
            shift = 32 - _BITS * (byte + 1)
            intrinsics.join_warps()  # all have read the counts before
            intrinsics.store_runs(counts, plgpu.layout_cast(jnp.zeros(_BINS, jnp.int32), _BIN_LAYOUT), _BIN_LAYOUT)
            intrinsics.join_warps()  # no zero comes after a count

            @pl.loop(0, self._steps)
            def _(step: Array) -> None:
                piece = self._piece(step)
                bins = lax.shift_right_logical(as_ordered_integers(piece.scores) ^ known.score, shift)
                _STRETCH.tally(counts, bins & (_BINS - 1), piece.is_candidate & (bins >> _BITS == 0))

            intrinsics.join_warps()  # all counts are in
            in_bin = plgpu.load(counts, layout=_BIN_LAYOUT, optimized=False)
            is_short = warp_sums.running_sums(in_bin, _BIN_LAYOUT, reverse=True) < known.ties
            last_bin = _BINS - 1 - is_short.astype(jnp.int32).sum()
            return _Threshold(known.score ^ (last_bin << shift), known.ties - jnp.where(is_short, in_bin, 0).sum())

        zero = block_index() * 0
        return lax.fori_loop(0, 32 // _BITS, refine, _Threshold(zero + _LEAST, zero + self.wanted))

    def _write(self, indices: Ref, row: Array, threshold: _Threshold) -> Array:
        """Returns 1 in a warp that has met NaN, and else 0."""
        layout = _STRETCH.tile.layout

        def write(step: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            written, ties, has_nan = so_far
            piece = self._piece(step)
            scores = as_ordered_integers(piece.scores)
            is_tie = piece.is_candidate & (scores == threshold.score)
            among_ties = _STRETCH.ranks(is_tie, self.shared.of_warps)
            is_taken = piece.is_candidate & (scores > threshold.score)
            is_taken |= is_tie & (among_ties.before < threshold.ties - ties)
            places = _STRETCH.ranks(is_taken, self.shared.of_warps)
            indexed.scatter(indices, (row, jnp.where(is_taken, written + places.before, -1)), piece.keys, layout)
            is_nan = intrinsics.any_in_warp(piece.is_candidate & (piece.scores != piece.scores), layout)
            return written + places.total, ties + among_ties.total, has_nan | is_nan.astype(jnp.int32)

        zero = row * 0
        return lax.fori_loop(0, self._steps, write, (zero, zero, zero))[2]
