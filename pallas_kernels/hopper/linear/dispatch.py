"""Chooses and runs the kernels for one call of linear attention."""

from typing import Any

from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.hopper.linear.scan import linear_scan
from pallas_kernels.hopper.linear.tree import linear_tree
from pallas_kernels.hopper.memory.alignment import aligned_recurrence
from pallas_kernels.portable.linear_drafts import STEPS, walk_chains
from pallas_kernels.portable.linear_step import linear_step
from pallas_kernels.portable.states import move_states
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.states import Move, past_the_scan
from pallas_kernels.problems.trees import Tree


def linear(target: Target, problem: Recurrence, pool: Array | None) -> tuple[Array, Array]:
    """Lengths are data, so a batch that may be mixed gets both kernels, and each skips the other's requests."""
    states = problem.final_type() if pool is None else pool
    padded = aligned_recurrence(problem)
    tokens = padded.tokens
    out: Any = padded.out_type()
    if tokens.is_packed or tokens.longest > 1:
        out, states = linear_scan(target, padded, (out, states), shortest=2)
    if tokens.is_packed or tokens.lengths is not None or tokens.longest == 1:
        out, states = linear_step(padded, (out, states))
    return out[..., : problem.v.shape[-1]], states


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    padded = aligned_recurrence(problem)
    if tree is not None:
        out = linear_tree(padded, tree)
    elif snapshots is not None or padded.tokens.longest <= STEPS:
        out, snapshots = walk_chains(padded, (padded.out_type(), snapshots))
    else:
        of_long_chains = linear_scan(target, padded, (padded.out_type(), None), shortest=STEPS + 1)
        out, _ = walk_chains(padded, of_long_chains, longest=STEPS)
    return out[..., : problem.v.shape[-1]], snapshots


def scan(target: Target, problem: Recurrence) -> tuple[Array, Array | None]:
    """Runs a recurrence of the backward pass, which has no pool."""
    padded = aligned_recurrence(problem)
    tokens = padded.tokens
    out, final = linear_scan(target, padded, (padded.out_type(), problem.final_type()), shortest=1)
    if final is not None and (tokens.is_packed or tokens.lengths is not None):
        final = move_states(target, padded, Move(past_the_scan, tokens.count), padded.initial, final)
    return out[..., : problem.v.shape[-1]], final
