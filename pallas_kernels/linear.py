"""Chooses and runs the kernels for one call of linear attention."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import indexed
from pallas_kernels.aliases import Ref
from pallas_kernels.integers import split
from pallas_kernels.launch import block_index, launch
from pallas_kernels.linear_scan import linear_scan
from pallas_kernels.linear_step import linear_step
from pallas_kernels.primitive import Target
from pallas_kernels.recurrence import Recurrence
from pallas_kernels.registers import Fragment


def linear(target: Target, problem: Recurrence, states: Any) -> tuple[Array, Array]:
    """`states` is the pool, or the type of the final states. Each kernel skips the other's requests."""
    tokens = problem.tokens
    results: Any = problem.out_type(), states
    if tokens.is_packed or tokens.longest > 1:
        results = linear_scan(target, problem, results, shortest=2)
    if tokens.is_packed or tokens.lengths is not None or tokens.longest == 1:
        results = linear_step(problem, results)
    return results


def scan(target: Target, problem: Recurrence, final_type: Any) -> tuple[Array, Array | None]:
    """A recurrence of the backward pass, which has no pool."""
    out, final = linear_scan(target, problem, (problem.out_type(), final_type), shortest=1)
    if final is not None and (problem.tokens.is_packed or problem.tokens.lengths is not None):
        final = _keep_states(problem, final)
    return out, final


def _keep_states(problem: Recurrence, final: Array) -> Array:
    """Gives the requests without tokens, which the scan skips, their initial states."""
    count, heads, rows, columns = final.shape
    tile = Fragment.streaming(columns, run=4, max_columns=256, rows=16)

    def body(problem: Recurrence, final: Ref, _scratch: None) -> None:
        request, head = split(block_index(), heads)

        @pl.loop(0, jnp.where(problem.tokens.length(request) == 0, rows, 0), step=tile.rows)
        def _(first_row: Array) -> None:
            index = request, head, tile.row_numbers() + first_row
            for column in range(0, columns, tile.columns):
                state = tile.full(0.0)
                if problem.initial is not None:
                    state = indexed.load_rows(problem.initial, index, tile, column)
                indexed.store_rows(final, index, state, tile, column)

    return launch("keep_states", body, problem, final, blocks=count * heads)
