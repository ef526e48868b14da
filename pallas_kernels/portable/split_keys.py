"""Launches a kernel whose tasks each take one part of a request's keys (split-KV), and holds their partial results.

The kernel brings its rule for cutting, as a `Planner`. `merge_splits` then joins the parts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.sizes import are_same, least, most
from pallas_kernels.core.types import Int
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable.split_plan import Planner, PlanRefs, SplitPlan
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.merge import Part


class Cuts(NamedTuple):
    """What a rule for cutting comes to, for any lengths that fit the call's shapes."""

    planner: Planner | None  # without one, each request is one part
    most_tasks: int
    most_rows: int  # of partial results
    most_blocks: int  # a wide page table allows far more fixed parts than there are, so blocks take several in turn
    tasks_per_part: int = 1

    @property
    def blocks(self) -> int:
        return least(self.most_tasks, self.most_blocks)


class SplitResults(NamedTuple):
    """A request in one part gets final results, and any other partial ones."""

    results: Any
    partials: Any
    plan: SplitPlan | None


class SplitBlock(NamedTuple):
    """One block's refs."""

    problem: Attention
    plan: SplitPlan | None
    results: Any
    partials: Any
    shared: Any
    cuts: Cuts

    @property
    def takes_turns(self) -> bool:
        return not are_same(self.cuts.blocks, self.cuts.most_tasks)

    def each_task(self, serve: Callable[[Array, Int], Array]) -> None:
        """Runs the block's tasks. `serve` takes a task's number and the pipelines' next step, and advances that."""
        count = self.problem.queries.count
        tasks = (count if self.plan is None else self.plan.parts[count - 1]) * self.cuts.tasks_per_part
        blocks = self.cuts.blocks
        first = block_index()
        if self.takes_turns:
            turns = divide_up(jnp.maximum(tasks - first, 0), blocks)
            lax.fori_loop(0, turns, lambda turn, step: serve(first + turn * blocks, step), first * 0)
            return

        @pl.when(first < tasks)
        def _() -> None:
            serve(first, 0)


def launch_split(
    name: str,
    body: Callable[[SplitBlock], None],
    problem: Attention,
    cuts: Cuts,
    results: Any,
    *,
    scratch: Any,
    warpgroups: int = 1,
) -> SplitResults:
    """`results` is None if every request has several parts."""
    if most(cuts.most_tasks, cuts.most_rows) >= 2**31:
        raise ValueError(f"split_size={problem.split_size} makes 2**31 parts or more of this page_table: raise it")
    planner = cuts.planner

    def run(inputs: tuple[Attention, SplitPlan | None], outputs: SplitResults, scratch: tuple[Any, Any]) -> None:
        problem, given = inputs
        shared, of_plan = scratch
        plan = None if planner is None else planner.within(problem, PlanRefs(given, outputs.plan, of_plan))
        body(SplitBlock(problem, plan, outputs.results, outputs.partials, shared, cuts))

    refs = PlanRefs() if planner is None else planner.before(problem)
    partials = None if planner is None else Part.types(cuts.most_rows, problem.heads, problem.value_dim)
    made = launch(
        name,
        run,
        (problem, refs.given),
        SplitResults(results, partials, refs.made),
        blocks=cuts.blocks,
        scratch=(scratch, refs.scratch),
        warpgroups=warpgroups,
        manual_barriers=True,
    )
    return made._replace(plan=refs.given or made.plan)
