"""Shares out attention over a latent cache among tasks, on the device.

A task is 64 rows of one request, where a row is a token's head, on one part of its keys. It has a multiprocessor to
itself, so one task more than there are of those would double the time.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, divide_up, split
from pallas_kernels.core.sizes import if_less, least, most
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.portable.merge_splits import AllRows, MergeTiling, merge_splits
from pallas_kernels.portable.split_keys import Cuts, SplitResults
from pallas_kernels.portable.split_plan import Amounts, Planner, Requests, SplitPlan, Workload
from pallas_kernels.problems.attention import Attention, Request, Results
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import ChosenKeys

_STRETCHES = 1.001, 1.12, 1.3  # of an even share. The first with which all tasks run at once is taken
_WAVES = 2  # otherwise, with the second stretch
_MOST_CUT_TOKENS = 8  # with a `split_size`
_MOST_INLINE = 128  # requests whose plan fits in shared memory beside the tiles
_MOST_UNCUT_KEYS = 1024
_MOST_BLOCKS = 2**11
_MERGE_BLOCKS = 8  # for each multiprocessor. With few tokens, several blocks share each one


class Task(NamedTuple):
    request: Request
    first_row: Array  # among the request's
    tiles: KeyTiles
    is_whole: Array | bool  # whether it has all the keys, and so writes final results
    partial_row: Array  # of token 0, if not
    is_first: Array | bool  # among the parts


@dataclass(frozen=True)
class LatentSplitting:
    """In its `SplitPlan`, a part is a task."""

    multiprocessors: int
    every: int | None  # tiles between cuts, if those are fixed
    has_plan: bool = True  # without one, each request is a single token whose keys are not cut

    @classmethod
    def choose(cls, problem: Attention, multiprocessors: int) -> "LatentSplitting":
        """Tokens choose about equally many keys, so enough of them fill the chip as they are."""
        if isinstance(problem.keys, ChosenKeys):
            tasks = problem.queries.count * pl.cdiv(problem.heads, ROWS)
            is_cut = problem.split_size is None and 4 * tasks < 3 * multiprocessors
            return cls(multiprocessors, None, has_plan=is_cut)
        if problem.split_size is None and _are_many_and_short(problem, multiprocessors):
            return cls(multiprocessors, None, has_plan=False)
        return cls(multiprocessors, problem.split_size and pl.cdiv(problem.split_size, ROWS))

    def cuts(self, problem: Attention) -> Cuts:
        if not self.has_plan:
            row_tiles = pl.cdiv(problem.heads, ROWS)
            tasks = problem.queries.count * row_tiles
            are_even = isinstance(problem.keys, ChosenKeys)  # then blocks can take them in a fixed order
            return Cuts(None, tasks, 0, self.multiprocessors if are_even else tasks, row_tiles)
        tasks = self._most_tasks(problem)
        planner = Planner(self._rule, inline=problem.queries.count <= _MOST_INLINE)
        return Cuts(planner, tasks, self._most_rows(problem), _MOST_BLOCKS if self.every else tasks)

    def merge(self, problem: Attention, made: SplitResults) -> Results:
        """How many parts are loaded together decides the rounding, so a `split_size` fixes it."""
        if not self.has_plan:
            return made.results
        tasks = problem.queries.count * pl.cdiv(problem.heads, ROWS)
        parts = 8 if self.every else self.multiprocessors // tasks
        sharers = most(1, _MERGE_BLOCKS * self.multiprocessors // problem.queries.rows)
        tiling = MergeTiling(
            Fragment.streaming(problem.value_dim, run=4), parts, (4, 8, 16), sharers, expects_pairs=True
        )
        return merge_splits(problem, made, AllRows(), tiling)

    def _most_tasks(self, problem: Attention) -> int:
        queries = problem.queries
        heads = problem.heads
        whole = queries.count * pl.cdiv(queries.longest * heads, ROWS)
        whole = least(whole, queries.rows * heads // ROWS + queries.count)
        if self.every:
            cut = least(whole, queries.count * pl.cdiv(_MOST_CUT_TOKENS * heads, ROWS))
            return whole + cut * (self._most_cuts(problem) - 1)
        return whole + _WAVES * self.multiprocessors

    def _most_rows(self, problem: Attention) -> int:
        """Without fixed cuts, a request has its share of the added tasks, and if it is cut, at most as many again."""
        queries = problem.queries
        tasks = _WAVES * self.multiprocessors
        if self.every:
            return least(queries.rows, queries.count * _MOST_CUT_TOKENS) * self._most_cuts(problem)
        added = least(tasks * queries.longest, pl.cdiv(tasks * ROWS, problem.heads))
        return added + least(added, queries.rows)

    def task(self, problem: Attention, plan: SplitPlan | None, number: Array) -> Task:
        """Neighbours read the same keys, and the last rows of a prompt, which see the most, come first."""
        if plan is None:
            back, row_tile = split(number, pl.cdiv(problem.heads, ROWS))
            request = problem.request(problem.queries.count - 1 - back)
            return Task(request, row_tile * ROWS, _key_tiles(request), True, request.start, True)
        request = problem.request(plan.owner(number, problem.queries.count))
        row_tiles = _row_tiles(problem, request)
        first = plan.first_part(request.index)
        part, back = split(number - first, row_tiles)
        parts = divide(plan.parts[request.index] - first, row_tiles)
        first_row = (row_tiles - 1 - back) * ROWS
        is_whole = parts == 1
        tokens = jnp.where(is_whole, divide_up(first_row + ROWS, problem.heads), request.length)
        tiles = KeyTiles.visible(request, 0, tokens, ROWS)
        own = tiles.cut(part, self.every) if self.every else tiles.part(part, parts)
        tiles = KeyTiles(jnp.where(is_whole, tiles.last, own.last), jnp.where(is_whole, tiles.total, own.total), ROWS)
        partial_row = plan.first_row(request.index) + part * request.length
        return Task(request, first_row, tiles, is_whole, partial_row, part == 0)

    def _rule(self, requests: Requests) -> Amounts:
        def amounts(request: Request) -> tuple[Array, Array]:
            if self.every:
                parts = choose(request.length > _MOST_CUT_TOKENS, 1, _key_tiles(request).cuts(self.every))
            else:
                parts = divide_up(_key_tiles(request).total, share)
            return parts * _row_tiles(requests.problem, request), choose(parts == 1, 0, parts * request.length)

        if not self.every:
            work = Workload(
                requests, lambda request: _key_tiles(request).total, functools.partial(_row_tiles, requests.problem)
            )
            share = work.share(self.multiprocessors, _STRETCHES, _WAVES * self.multiprocessors / _STRETCHES[1])
        return amounts

    def _most_cuts(self, problem: Attention) -> int:
        assert self.every
        return pl.cdiv(problem.keys.capacity, self.every * ROWS)


def _are_many_and_short(problem: Attention, multiprocessors: int) -> bool:
    """Returns whether these are decodes that fill the chip, and would gain less from cuts than planning them costs."""
    queries = problem.queries
    tasks = if_less(_MOST_UNCUT_KEYS, problem.keys.capacity, 0, queries.count * pl.cdiv(problem.heads, ROWS))
    return queries.is_regular and if_less(1, queries.longest, 0, tasks) >= _WAVES * multiprocessors


def _row_tiles(problem: Attention, request: Request) -> Array:
    return divide_up(request.length * problem.heads, ROWS)


def _key_tiles(request: Request) -> KeyTiles:
    return KeyTiles.visible(request, 0, request.length, ROWS)
