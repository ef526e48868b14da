"""Numbers the parts into which requests' keys are split (split-KV), on the device, since their lengths are data.

    parts[b] = sum of the parts of requests 0 to b, and likewise `rows` for their partial results

Each warp holds a chunk of up to 256 requests. A small batch is planned by every block of the kernel that needs it,
which takes less time than a launch. A larger one gets a kernel for it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide_up, search
from pallas_kernels.core.sizes import capped, varies
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_sums
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Request

MIN_TILES = 4
"""The least share of a part, so that starting it and merging it stay a small part of its cost."""

_MOST_PER_LANE = 8


class SplitPlan(NamedTuple):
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
    most_per_lane: int = _MOST_PER_LANE

    @property
    def lanes(self) -> Fragment:
        run = pl.next_power_of_2(capped(pl.cdiv(self.problem.queries.count, LANES), self.most_per_lane))
        return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run)

    @property
    def chunks(self) -> int:
        """One with fewer to a lane than the most is for a batch that it holds at once."""
        return pl.cdiv(self.problem.queries.count, self.lanes.columns) if self.most_per_lane == _MOST_PER_LANE else 1

    def chunk(self, index: Int) -> tuple[Array, Request]:
        """Returns a chunk's numbers and its requests. Those past the last request have no queries."""
        numbers = self.lanes.column_vector_numbers() + index * self.lanes.columns
        return numbers, indexed.with_vector_indexing(self.problem, self.lanes.column_layout).request(numbers)

    def sums(self, amounts: Callable[[Request], list[Array]]) -> list[Array]:
        def add(index: Array, totals: list[Array]) -> list[Array]:
            return [total + x for total, x in zip(totals, amounts(self.chunk(index)[1]), strict=True)]

        totals = amounts(self.chunk(0)[1])
        return [x.sum() for x in (totals if self.chunks == 1 else lax.fori_loop(1, self.chunks, add, totals))]


class Workload(NamedTuple):
    """All requests' tiles of keys. Each part of a request is some `tasks`, which read the same tiles."""

    requests: Requests
    tiles: Callable[[Request], Array]
    tasks: Callable[[Request], Int]

    def share(self, slots: Int, stretches: Sequence[float], otherwise: Any) -> Array:
        """Returns the most tiles that a part may have.

        It is an even share, times the first of the `stretches` with which all tasks fit in so many slots at once. If
        none does, it is the share of one among `otherwise` tasks.
        """

        def sums(amounts: Callable[[Array], list[Array]]) -> list[Array]:
            def weighted(request: Request) -> list[Array]:
                tasks = jnp.asarray(self.tasks(request)).astype(F32)
                return [x.astype(F32) * tasks for x in amounts(self.tiles(request))]

            return self.requests.sums(weighted)

        def share_of(tasks: Any) -> Array:
            share = jnp.minimum(total / tasks, MAX_ROWS).astype(jnp.int32) + 1
            return intrinsics.uniform(jnp.maximum(share, MIN_TILES))

        (total,) = sums(lambda tiles: [tiles])
        room = jnp.asarray(slots).astype(F32)
        shares = [share_of(room / stretch) for stretch in stretches]
        chosen = share_of(jnp.asarray(otherwise).astype(F32))
        counts = sums(lambda tiles: [divide_up(tiles, share) for share in shares])
        for share, count in zip(reversed(shares), reversed(counts), strict=True):
            chosen = jnp.where(count <= room, share, chosen)
        return chosen


type Amounts = Callable[[Request], tuple[Array, Array]]
"""The parts and the rows of each request in a chunk."""


class PlanRefs(NamedTuple):
    """The memory for a kernel's plan: either the first field, or else the other two."""

    given: SplitPlan | None = None  # an input, which a kernel of its own has written
    made: SplitPlan | None = None  # an output, for the merge that follows
    scratch: Any = None


@dataclass(frozen=True)
class Planner:
    """`rule` looks at all requests, and says how to cut each."""

    rule: Callable[[Requests], Amounts]
    inline: bool

    def before(self, problem: Attention) -> PlanRefs:
        """Returns the memory that a kernel needs for its plan, and for a large batch launches the planning."""
        sums = jax.ShapeDtypeStruct((problem.queries.count,), jnp.int32)
        if self.inline:
            scratch = plgpu.SMEM((2, Requests(problem).lanes.columns), jnp.int32)
            return PlanRefs(made=SplitPlan(sums, sums), scratch=scratch)
        plan = launch("plan", self._write, problem, SplitPlan(sums, sums), blocks=1, manual_barriers=True)
        return PlanRefs(given=plan)

    def within(self, problem: Attention, refs: PlanRefs) -> SplitPlan:
        """Returns the plan inside that kernel. If it is made there, the first block leaves it in the output."""
        if refs.given is not None:
            return refs.given
        assert refs.made is not None
        plan = SplitPlan(refs.scratch.at[0], refs.scratch.at[1])
        in_general = functools.partial(self._share, Requests(problem), plan, refs.made)
        if varies(problem.queries.count):  # then a small batch need not pay for the largest
            if_small = functools.partial(self._share, Requests(problem, most_per_lane=1), plan, refs.made)
            lax.cond(jnp.asarray(problem.queries.count) > LANES, in_general, if_small)
        else:
            in_general()
        intrinsics.join_warps()  # one warp has stored them for all
        return plan

    def _share(self, requests: Requests, plan: SplitPlan, made: SplitPlan) -> None:
        numbers, chunk = requests.chunk(0)
        layout = requests.lanes.column_layout
        for own, shared, amounts in zip(plan, made, self.rule(requests)(chunk), strict=True):
            sums = warp_sums.running_sums(amounts, layout)
            intrinsics.store_runs(own.at[: len(sums)], sums, layout)
            indexed.scatter(shared, (choose(block_index() > 0, -1, numbers),), sums, layout)

    def _write(self, problem: Attention, plan: SplitPlan, _scratch: None) -> None:
        requests = Requests(problem)
        amounts = self.rule(requests)
        layout = requests.lanes.column_layout

        def write(index: Array, earlier: list[Array]) -> list[Array]:
            numbers, chunk = requests.chunk(index)
            totals = []
            for ref, own, start in zip(plan, amounts(chunk), earlier, strict=True):
                indexed.scatter(ref, (numbers,), start + warp_sums.running_sums(own, layout), layout)
                totals.append(start + own.sum())
            return totals

        lax.fori_loop(0, requests.chunks, write, [block_index() * 0] * 2)
