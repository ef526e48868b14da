"""Linear attention for requests of one token or none: each state passes through registers once.

    state [dim, columns] = exp(-decay) * state + outer(k, v)
    out [columns]        = scale * q @ state

A block holds one strip of one head's state: all its rows, and about 8,192 elements.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.recurrence import Recurrence

_STATE_PER_BLOCK = 64 * 128


def state_tile(key_dim: int, value_dim: int) -> Fragment:
    """A block's strip of a state."""
    widest = max(32, _STATE_PER_BLOCK >> (key_dim - 1).bit_length())
    return Fragment.streaming(value_dim, run=4, max_columns=widest, rows=key_dim)


def linear_step(problem: Recurrence, results: Any) -> tuple[Array, Array]:
    """Writes the state and the first output row of each request that has at most one token."""
    _, states = results
    key_dim, value_dim = states.shape[2:]
    tile = state_tile(key_dim, value_dim)
    strips = pl.cdiv(value_dim, tile.columns)

    def body(problem: Recurrence, results: tuple[Ref, Ref], _scratch: None) -> None:
        out_ref, states = results
        block, strip = split(block_index(), strips)
        number, head = split(block, problem.heads)
        sequence = problem.sequence(number, states)
        column = strip * tile.columns
        channel = tile.row_numbers()
        value_channel = tile.column_vector_numbers() + column
        stepping = sequence.length == 1
        row = jnp.where(stepping, sequence.start, -1)

        def key_vector(ref: Ref, head: Array) -> Array:
            return tile.per_row(indexed.gather(ref, (row, head, channel), tile.row_layout).astype(F32))

        @pl.when(sequence.length <= 1)
        def _() -> None:
            # With no token, an initial state is copied, and a pool's slot is left alone unless it starts from zero.
            slot = sequence.slot if problem.slots is None else sequence.changed_slot
            source = jnp.where(slot >= 0, sequence.source, -1)
            state = tile.full(0.0)
            if (earlier := problem.earlier_states(states)) is not None:
                state = indexed.load_rows(earlier, (source, head, channel), tile, column)
            value = indexed.gather(problem.v, (row, head, value_channel), tile.column_layout, runs=True).astype(F32)
            state *= jnp.where(stepping, jnp.exp(-problem.decay_of(head)), 1.0 + sequence.filler)
            state += key_vector(problem.k, head) * tile.per_column(value)
            indexed.store_rows(states, (slot, head, channel), state, tile, column)

            @pl.loop(0, jnp.where(sequence.span > 0, problem.group, 0))
            def _(member: Array) -> None:
                query_head = head * problem.group + member
                out = (state * key_vector(problem.q, query_head)).sum(axis=0) * problem.scale[0]
                index = sequence.start, query_head, value_channel
                out = jnp.where(stepping, out, sequence.filler)
                indexed.scatter(out_ref, index, out, tile.column_layout, runs=True)

    return launch("linear_step", body, problem, results, blocks=problem.tokens.count * problem.heads * strips)
