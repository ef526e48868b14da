"""Chooses and runs the kernels for one call of linear attention."""

from typing import Any

from jax import Array

from pallas_kernels.linear_scan import linear_scan
from pallas_kernels.linear_step import linear_step
from pallas_kernels.recurrence import Recurrence


def linear(problem: Recurrence, states: Any) -> tuple[Array, Array]:
    """`states` is the pool, or the type of the final states. Each kernel skips the other's requests."""
    tokens = problem.tokens
    results: Any = problem.out_type(), states
    if tokens.is_packed or tokens.longest > 1:
        results = linear_scan(problem, results)
    if tokens.is_packed or tokens.lengths is not None or tokens.longest == 1:
        results = linear_step(problem, results)
    return results
