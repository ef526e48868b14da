"""Moves whole states of linear attention, between a pool and its requests or snapshots, or past a scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.recurrence import Recurrence, Sequence

_REQUESTS = Fragment(128, 128)


class Route(NamedTuple):
    """Where one request's state goes."""

    read: Array  # or -1 for zeros
    written: Array  # or -1 to write nothing
    is_spoiled: Array | bool = False  # then NaN is written in its place


@jax.tree_util.register_static
@dataclass(frozen=True)
class Move:
    """`choose` gives a request its route. Both backends use it."""

    choose: Callable[[Array, Sequence], Route]
    slots: int  # that a request may name

    @property
    def shape(self) -> tuple[int]:
        """Lets it stand for the pool in `Recurrence.sequence`."""
        return (self.slots,)


def initial_from_pool(request: Array, sequence: Sequence) -> Route:
    return Route(sequence.source, request)


def final_from_pool(request: Array, sequence: Sequence) -> Route:
    return Route(jnp.where(sequence.length > 0, sequence.slot, -1), request)


def initial_to_pool(request: Array, sequence: Sequence) -> Route:
    return Route(jnp.where(sequence.source >= 0, request, -1), sequence.changed_slot)


def snapshot_to_pool(_: Array, sequence: Sequence) -> Route:
    """A request's span is the steps of its row, and its length those that are accepted."""
    moves = (sequence.length > 0) & (sequence.snapshot >= 0)
    read = sequence.snapshot * sequence.span + sequence.length - 1
    return Route(read, jnp.where(moves | sequence.is_bad, sequence.named_slot, -1), sequence.is_bad)


def past_the_scan(request: Array, sequence: Sequence) -> Route:
    """For the requests without tokens, which a scan skips."""
    return Route(request, jnp.where(sequence.length == 0, request, -1))


def move_states(problem: Recurrence, move: Move, source: Any, destination: Any) -> Any:
    """`destination` is updated in place, or is the type of a new array. Without a `source`, it gets zeros."""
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


def live_lengths(problem: Recurrence, move: Move) -> Array:
    """Each request's tokens, or 0 if its slot makes it padding."""

    def body(problem: Recurrence, lengths: Ref, _scratch: None) -> None:
        request = _REQUESTS.row_numbers() + block_index() * _REQUESTS.rows
        sequence = indexed.with_vector_indexing(problem, _REQUESTS.row_layout).sequence(request, move)
        indexed.scatter(lengths, (request,), sequence.length, _REQUESTS.row_layout)

    result = jax.ShapeDtypeStruct((problem.tokens.count,), jnp.int32)
    return launch("live_lengths", body, _indices(problem), result, blocks=pl.cdiv(result.size, _REQUESTS.rows))


def _indices(problem: Recurrence) -> Recurrence:
    return replace(problem, q=None, k=None, v=None, initial=None)
