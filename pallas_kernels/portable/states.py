"""Moves whole states of linear attention, between a pool and its requests or snapshots, or past a scan.

    destination[written, head] = source[read, head], where a `Move` gives each request its `read` and `written`

A block copies one head's state, in tiles of [16 or more rows, up to 128 columns].
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.states import (
    Move,
)

_REQUESTS = Fragment(128, 128)


def move_states(_target: Target, problem: Recurrence, move: Move, source: Any, pool: Any) -> Any:
    """Writes to the pool in place or, without one, returns a state for each request. No `source` stands for zeros."""
    destination = problem.final_type() if pool is None else pool
    _, heads, rows, columns = destination.shape
    tile = Fragment.streaming(columns, run=4, rows=16)

    def body(inputs: tuple[Recurrence, Ref | None], destination: Ref, _scratch: None) -> None:
        problem, source = inputs
        request, head = split(block_index(), heads)
        read, written, is_spoiled = move.choose(request, problem.sequence(request, move))

        @pl.loop(0, jnp.where(written >= 0, rows, 0), step=tile.rows)
        def _(first_row: Array) -> None:
            row = tile.row_numbers() + first_row
            for column in range(0, columns, tile.columns):
                state = tile.full(0.0) if source is None else indexed.load_rows(source, (read, head, row), tile, column)
                if is_spoiled is not False:
                    state *= jnp.where(is_spoiled, jnp.nan, 1.0)
                indexed.store_rows(destination, (written, head, row), state, tile, column)

    return launch("move_states", body, (_indices(problem), source), destination, blocks=problem.tokens.count * heads)


def live_lengths(_target: Target, problem: Recurrence, move: Move) -> Array:
    """Returns each request's tokens, or 0 if its slot makes it padding."""

    def body(problem: Recurrence, lengths: Ref, _scratch: None) -> None:
        request = _REQUESTS.row_numbers() + block_index() * _REQUESTS.rows
        sequence = indexed.with_vector_indexing(problem, _REQUESTS.row_layout).sequence(request, move)
        indexed.scatter(lengths, (request,), sequence.length, _REQUESTS.row_layout)

    result = jax.ShapeDtypeStruct((problem.tokens.count,), jnp.int32)
    return launch("live_lengths", body, _indices(problem), result, blocks=pl.cdiv(result.size, _REQUESTS.rows))


def _indices(problem: Recurrence) -> Recurrence:
    return replace(problem, q=None, k=None, v=None, initial=None)
