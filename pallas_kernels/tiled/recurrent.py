"""Chooses and runs the kernels for one call of linear attention."""

from typing import Any

from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32
from pallas_kernels.portable.linear_step import linear_step
from pallas_kernels.portable.linear_walks import walk_chains, walk_requests, walk_trees
from pallas_kernels.portable.walk import STEPS
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Delta, HeadDecay
from pallas_kernels.problems.trees import Tree
from pallas_kernels.tiled.delta.correction import DeltaCorrection
from pallas_kernels.tiled.gated.kernel import gated_scan
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.scan import linear_scan
from pallas_kernels.tiled.linear.tree import linear_tree
from pallas_kernels.tiled.memory.alignment import aligned_recurrence, cut_to


def linear(target: Target, problem: Recurrence, pool: Array | None) -> tuple[Array, Array]:
    """Lengths are data, so a batch that may be mixed gets both kernels, and each skips the other's requests."""
    states = problem.final_type() if pool is None else pool
    padded = aligned_recurrence(problem)
    tokens = padded.tokens
    out: Any = padded.out_type()
    has_prompts = tokens.is_packed or tokens.longest > 1
    if has_prompts and problem.k.dtype == F32:
        out, states = walk_requests(padded, (out, states))
        return cut_to(problem.v.shape[-1], out), states
    if has_prompts:
        out, states = _chunked_scan(target, padded, (out, states), shortest=2)
    if tokens.is_packed or tokens.lengths is not None or tokens.longest == 1:
        out, states = linear_step(padded, (out, states))
    return cut_to(problem.v.shape[-1], out), states


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    padded = aligned_recurrence(problem)
    is_wide = problem.k.dtype == F32
    if tree is not None and isinstance(problem.rule, HeadDecay) and not is_wide:
        out = linear_tree(LinearScan.of(padded), tree)
    elif tree is not None:
        out = walk_trees(padded, tree)
    elif snapshots is not None or padded.tokens.longest <= STEPS or is_wide:
        out, snapshots = walk_chains(padded, (padded.out_type(), snapshots))
    else:
        of_long_chains = _chunked_scan(target, padded, (padded.out_type(), None), shortest=STEPS + 1)
        out, _ = walk_chains(padded, of_long_chains, longest=STEPS)
    return cut_to(problem.v.shape[-1], out), snapshots


def _chunked_scan(target: Target, problem: Recurrence, results: Any, *, shortest: int) -> tuple[Array, Any]:
    """Serves requests of `shortest` tokens or more, and fills the output rows that no token owns."""
    if isinstance(problem.rule, HeadDecay):
        return linear_scan(target, LinearScan.of(problem), results, shortest=shortest)
    correction = DeltaCorrection() if isinstance(problem.rule, Delta) else None
    return gated_scan(target, problem, correction, results, shortest=shortest)
