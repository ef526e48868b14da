"""Chooses and runs the kernels for one call of linear attention."""

from typing import Any

from jax import Array

from pallas_kernels.core.primitive import Target
from pallas_kernels.hopper.linear.scan import linear_scan
from pallas_kernels.hopper.linear.tree import linear_tree
from pallas_kernels.portable.linear_drafts import STEPS, walk_chains
from pallas_kernels.portable.linear_step import linear_step
from pallas_kernels.portable.states import move_states
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.states import Move, past_the_scan
from pallas_kernels.problems.trees import Tree


def linear(target: Target, problem: Recurrence, states: Any) -> tuple[Array, Array]:
    """`states` is the pool, or the type of the final states. Each kernel skips the other's requests."""
    tokens = problem.tokens
    results: Any = problem.out_type(), states
    if tokens.is_packed or tokens.longest > 1:
        results = linear_scan(target, problem, results, shortest=2)
    if tokens.is_packed or tokens.lengths is not None or tokens.longest == 1:
        results = linear_step(problem, results)
    return results


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    if tree is not None:
        return linear_tree(problem, tree), None
    if snapshots is not None or problem.tokens.longest <= STEPS:
        return walk_chains(problem, (problem.out_type(), snapshots))
    return walk_chains(
        problem, linear_scan(target, problem, (problem.out_type(), None), shortest=STEPS + 1), longest=STEPS
    )


def scan(target: Target, problem: Recurrence, final_type: Any) -> tuple[Array, Array | None]:
    """Runs a recurrence of the backward pass, which has no pool."""
    out, final = linear_scan(target, problem, (problem.out_type(), final_type), shortest=1)
    if final is not None and (problem.tokens.is_packed or problem.tokens.lengths is not None):
        final = move_states(problem, Move(past_the_scan, problem.tokens.count), problem.initial, final)
    return out, final
