"""Moves whole states of linear attention, between a pool and its requests or snapshots, or past a scan.

    destination[written, head] = source[read, head], where a `Move` gives each request its `read` and `written`

A block copies one head's state, in tiles of [16 or more rows, up to 128 columns].
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import StatePool
from pallas_kernels.problems.states import Move

_REQUESTS = Fragment(128, 128)


def move_states(_target: Target, move: Move, source: Any, pool: Any) -> Any:
    """Writes to the pool in place or, without one, returns a state for each request. No `source` stands for zeros."""
    destination = move.result_type(source) if pool is None else pool
    _, heads, rows, columns = destination.shape
    tile = Fragment.streaming(columns, run=4, rows=16)

    def body(inputs: tuple[Move, Ref | None], destination: Ref, _scratch: None) -> None:
        move, source = inputs
        request, head = split(block_index(), heads)
        read, written, is_spoiled = move.route(request)

        @pl.loop(0, jnp.where(written >= 0, rows, 0), step=tile.rows)
        def _(first_row: Array) -> None:
            row = tile.row_numbers() + first_row
            for column in range(0, columns, tile.columns):
                state = tile.full(0.0) if source is None else indexed.load_rows(source, (read, head, row), tile, column)
                if is_spoiled is not False:
                    state = state.astype(F32) * jnp.where(is_spoiled, jnp.nan, 1.0)
                indexed.store_rows(destination, (written, head, row), state, tile, column)

    return launch("move_states", body, (move, source), destination, blocks=move.tokens.count * heads)


def live_lengths(_target: Target, tokens: Segments, pool: StatePool) -> Array:
    """Returns each request's tokens, or 0 if its slot makes it padding."""

    def body(inputs: tuple[Segments, StatePool], lengths: Ref, _scratch: None) -> None:
        tokens, pool = indexed.with_vector_indexing(inputs, _REQUESTS.row_layout)
        request = _REQUESTS.row_numbers() + block_index() * _REQUESTS.rows
        indexed.scatter(lengths, (request,), pool.request(tokens, request).length, _REQUESTS.row_layout)

    result = jax.ShapeDtypeStruct((tokens.count,), jnp.int32)
    return launch("live_lengths", body, (tokens, pool), result, blocks=pl.cdiv(result.size, _REQUESTS.rows))
