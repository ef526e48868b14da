"""Finds the best scores of each row by a `radix_select`, and lists their indices in ascending order.

A block takes one row. A few long rows would leave most of the chip idle, so those are cut into parts with a block
each. Each pass is then a launch, which starts by adding up the counts that all parts of its row left in the last.
"""

import functools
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
from pallas_kernels.device import indexed
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.radix_select import BINS, BYTES, STRETCH, Run, Shared, Threshold, fill_rest
from pallas_kernels.problems.selection import KeyRange, Selection

_FEWEST_PARTS = 4  # that make up for four more launches
_MOST_PARTS = 32
_AT_ONCE = 16  # parts whose counts are loaded together
_BLOCKS_PER_MULTIPROCESSOR = 4


class _Findings(NamedTuple):
    """What each block of one pass leaves for the next, by row and part."""

    counts: Ref  # for each bin
    score: Ref  # these two are the `Threshold` under which it has counted
    ties: Ref
    above: Ref  # keys of earlier parts that are known to be above that
    has_nan: Ref


class _Inputs(NamedTuple):
    problem: Selection
    scores: Ref
    first_row: Ref | None
    found: _Findings | None = None

    def row_of(self, place: Array) -> Array:
        """Turns a row of the scores into one of the call."""
        return place + (0 if self.first_row is None else self.first_row[0])


class _Progress(NamedTuple):
    threshold: Threshold
    above: Array  # keys of earlier parts that are above it
    tied: Array  # and those that agree with it


def top_k(target: Target, problem: Selection, scores: Array, first_row: Array | None, indices: Any) -> Array:
    """`scores` are those of the rows from first_row[0] on. Only these rows of `indices` are written."""
    rows, capacity = scores.shape
    parts = least(capacity // STRETCH.size, _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // rows, _MOST_PARTS)
    options: dict[str, Any] = {"scratch": Shared.allocate(), "manual_barriers": True}
    inputs = _Inputs(replace(problem, q=None, weights=None), scores, first_row)
    if parts < _FEWEST_PARTS:
        return launch("top_k", _select_in_row, inputs, indices, blocks=rows, **options)

    number = jax.ShapeDtypeStruct((rows, parts), jnp.int32)
    types = _Findings(jax.ShapeDtypeStruct((rows, parts, BINS.columns), jnp.int32), number, number, number, number)
    for byte in range(BYTES):
        body = functools.partial(_count_in_part, byte)
        inputs = inputs._replace(found=launch("count_scores", body, inputs, types, blocks=rows * parts, **options))
    return launch("top_k", _write_part, inputs, indices, blocks=rows * parts, **options)


def _select_in_row(inputs: _Inputs, indices: Ref, shared: Shared) -> None:
    row = inputs.row_of(block_index())
    wanted = inputs.problem.count

    @pl.when(row < inputs.problem.queries.rows)
    def _() -> None:
        first, end, is_bad = inputs.problem.key_range(row)
        run = Run(inputs.scores, block_index(), first, end, shared)

        def refine(byte: Array, known: Threshold) -> Threshold:
            return known.refined(byte, run.counts(byte, known))[0]

        candidates = end - first
        unknown = Threshold.unknown(jnp.minimum(candidates, wanted))
        threshold = lax.cond(candidates > wanted, lambda: lax.fori_loop(0, BYTES, refine, unknown), lambda: unknown)
        has_nan = run.write(indices, row, threshold, first_place=row * 0)
        fill_rest(indices, row, candidates, is_bad | has_nan)


def _count_in_part(byte: int, inputs: _Inputs, findings: _Findings, shared: Shared) -> None:
    own = split(block_index(), findings.score.shape[1])
    keys, run = _part_of_row(inputs, findings.score.shape[1], shared)
    if inputs.found is None:
        threshold = Threshold.unknown(jnp.minimum(keys.end - keys.first, inputs.problem.count))
        above = block_index() * 0
        findings.has_nan[own] = run.has_nan().astype(jnp.int32)
    else:
        threshold, above, _ = _progress(byte - 1, inputs.found, *own)
        findings.has_nan[own] = inputs.found.has_nan[own]
    bins = BINS.column_vector_numbers()
    indexed.scatter(findings.counts, (*own, bins), run.counts(byte, threshold), BINS.column_layout, runs=True)
    findings.score[own] = threshold.score
    findings.ties[own] = threshold.ties
    findings.above[own] = above


def _write_part(inputs: _Inputs, indices: Ref, shared: Shared) -> None:
    found = inputs.found
    assert found is not None
    parts = found.score.shape[1]
    place, part = split(block_index(), parts)
    row = inputs.row_of(place)

    @pl.when(row < inputs.problem.queries.rows)
    def _() -> None:
        keys, run = _part_of_row(inputs, parts, shared)
        threshold, above, tied = _progress(BYTES - 1, found, place, part)
        has_nan = IN_WARP.anywhere(lambda flags, i: flags[place, i] != 0, found.has_nan, 0, parts, _MOST_PARTS)
        is_bad = keys.is_bad | has_nan

        @pl.when(~is_bad)
        def _() -> None:
            earlier_ties = jnp.minimum(tied, threshold.ties)
            run.write(indices, row, threshold._replace(ties=threshold.ties - earlier_ties), above + earlier_ties)

        pl.when(part == 0)(lambda: fill_rest(indices, row, keys.end - keys.first, is_bad))


def _part_of_row(inputs: _Inputs, parts: int, shared: Shared) -> tuple[KeyRange, Run]:
    """Returns the keys of this block's whole row, and its own share of them."""
    place, part = split(block_index(), parts)
    keys = inputs.problem.key_range(inputs.row_of(place))
    share = divide_up(keys.end - keys.first, parts)
    first, end = (jnp.minimum(keys.first + number * share, keys.end) for number in (part, part + 1))
    return keys, Run(inputs.scores, place, first, end, shared)


def _progress(byte: int, found: _Findings, place: Array, part: Array) -> _Progress:
    """Settles the byte by which all parts have counted."""
    bins = BINS.column_vector_numbers()

    def add(turn: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """A part past the last is loaded as zeros."""
        of_all, of_earlier = sums
        for other in (turn * _AT_ONCE + i for i in range(_AT_ONCE)):
            counts = indexed.gather(found.counts, (place, other, bins), BINS.column_layout, runs=True)
            of_all += counts
            of_earlier += counts * choose(other < part, 1, 0)
        return of_all, of_earlier

    zeros = plgpu.layout_cast(jnp.zeros(BINS.columns, jnp.int32), BINS.column_layout)
    of_all, of_earlier = lax.fori_loop(0, pl.cdiv(found.counts.shape[1], _AT_ONCE), add, (zeros, zeros))
    threshold, last_bin = Threshold(found.score[place, part], found.ties[place, part]).refined(byte, of_all)
    above = found.above[place, part] + jnp.where(bins > last_bin, of_earlier, 0).sum()
    return _Progress(threshold, above, jnp.where(bins == last_bin, of_earlier, 0).sum())
