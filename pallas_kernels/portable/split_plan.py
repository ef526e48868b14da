"""Numbers the parts of all requests, on the device, since their lengths are data.

A small batch is planned by every block of the kernel that needs it, which takes less time than a launch. A larger one
gets a kernel for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide_up, search
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention, Request

MIN_TILES = 4
"""The least share of a part, so that starting it and merging it stay a small part of its cost."""

_MOST_PER_LANE = 8


class Plan(NamedTuple):
    """Two running sums over the requests, each of which includes the request's own."""

    parts: Ref
    rows: Ref  # of partial results, one for each query and part. A request that is not cut has none

    def first_part(self, request: Int) -> Array:
        return _before(self.parts, request)

    def first_row(self, request: Int) -> Array:
        return _before(self.rows, request)

    def owner(self, part: Array, requests: int) -> Array:
        return search(self.first_part, requests, part)


def _before(sums: Ref, request: Int) -> Array:
    return choose(request <= 0, 0, sums[jnp.maximum(request - 1, 0)])


@dataclass(frozen=True)
class Requests:
    """All of a call's requests, in chunks. Every warp holds a whole chunk, so warps exchange nothing."""

    problem: Attention

    @property
    def lanes(self) -> Fragment:
        run = min(_MOST_PER_LANE, pl.next_power_of_2(pl.cdiv(self.problem.queries.count, LANES)))
        return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run)

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.problem.queries.count, self.lanes.columns)

    def chunk(self, index: Int) -> tuple[Array, Request]:
        """With their numbers. Those past the last request have no queries."""
        numbers = self.lanes.column_vector_numbers() + index * self.lanes.columns
        return numbers, indexed.with_vector_indexing(self.problem, self.lanes.column_layout).request(numbers)

    def sums(self, amounts: Callable[[Request], list[Array]]) -> list[Array]:
        def add(index: Array, totals: list[Array]) -> list[Array]:
            return [total + x for total, x in zip(totals, amounts(self.chunk(index)[1]), strict=True)]

        totals = amounts(self.chunk(0)[1])
        return [x.sum() for x in (totals if self.chunks == 1 else lax.fori_loop(1, self.chunks, add, totals))]


def each_task(tasks: Int, blocks: int, most: int, serve: Callable[[Array, Int], Array]) -> None:
    """Runs this block's share of the tasks. `serve` takes a task and the rings' next step, and returns that step."""
    first = block_index()
    if blocks == most:
        pl.when(first < tasks)(lambda: (serve(first, 0), None)[1])
    else:
        turns = divide_up(jnp.maximum(tasks - first, 0), blocks)
        lax.fori_loop(0, turns, lambda turn, step: serve(first + turn * blocks, step), first * 0)


type Amounts = Callable[[Request], tuple[Array, Array]]
"""The parts and the rows of each request in a chunk."""


@dataclass(frozen=True)
class Planner:
    """`rule` looks at all requests, and says how to cut each."""

    rule: Callable[[Requests], Amounts]
    inline: bool

    def before(self, problem: Attention) -> tuple[Plan | None, Plan | None, Any]:
        """Returns what the kernel that uses the plan needs for it: an input, an output and scratch."""
        sums = jax.ShapeDtypeStruct((problem.queries.count,), jnp.int32)
        if self.inline:
            return None, Plan(sums, sums), plgpu.SMEM((2, Requests(problem).lanes.columns), jnp.int32)
        plan = launch("plan", self._write, problem, Plan(sums, sums), blocks=1, manual_barriers=True)
        return plan, None, None

    def within(self, problem: Attention, given: Plan | None, result: Any, scratch: Any) -> Plan:
        """Takes those three in that kernel. If it makes the plan, its first block leaves it in the output."""
        if given is not None:
            return given
        requests = Requests(problem)
        plan = Plan(scratch.at[0], scratch.at[1])
        numbers, chunk = requests.chunk(0)
        layout = requests.lanes.column_layout
        for own, shared, amounts in zip(plan, result, self.rule(requests)(chunk), strict=True):
            sums = intrinsics.running_sums(amounts, layout)
            intrinsics.store_runs(own, sums, layout)
            indexed.scatter(shared, (choose(block_index() > 0, -1, numbers),), sums, layout)
        intrinsics.join_warps()  # one warp has stored them for all
        return plan

    def _write(self, problem: Attention, plan: Plan, _scratch: None) -> None:
        requests = Requests(problem)
        amounts = self.rule(requests)
        layout = requests.lanes.column_layout

        def write(index: Array, earlier: list[Array]) -> list[Array]:
            numbers, chunk = requests.chunk(index)
            totals = []
            for ref, own, start in zip(plan, amounts(chunk), earlier, strict=True):
                indexed.scatter(ref, (numbers,), start + intrinsics.running_sums(own, layout), layout)
                totals.append(start + own.sum())
            return totals

        lax.fori_loop(0, requests.chunks, write, [block_index() * 0] * 2)
