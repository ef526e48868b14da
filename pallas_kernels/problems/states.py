"""Where the states of linear attention go, between a pool and its requests or snapshots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.problems.recurrence import LinearRequest


class StateRoute(NamedTuple):
    """The source and the destination of one request's state."""

    read: Array  # or -1 for zeros
    written: Array  # or -1 to write nothing
    is_spoiled: Array | bool = False  # then NaN is written in its place


@jax.tree_util.register_static
@dataclass(frozen=True)
class Move:
    """`choose` gives a request its route."""

    choose: Callable[[Array, LinearRequest], StateRoute]
    slots: int  # that a request may name

    @property
    def shape(self) -> tuple[int]:
        """Lets it stand for the pool in `Recurrence.sequence`."""
        return (self.slots,)


def initial_from_pool(request: Array, sequence: LinearRequest) -> StateRoute:
    return StateRoute(sequence.source, request)


def final_from_pool(request: Array, sequence: LinearRequest) -> StateRoute:
    return StateRoute(jnp.where(sequence.length > 0, sequence.slot, -1), request)


def initial_to_pool(request: Array, sequence: LinearRequest) -> StateRoute:
    return StateRoute(jnp.where(sequence.source >= 0, request, -1), sequence.changed_slot)


def snapshot_to_pool(_: Array, sequence: LinearRequest) -> StateRoute:
    """A request's span is the steps of its row, and its length those that are accepted."""
    moves = (sequence.length > 0) & (sequence.snapshot >= 0)
    read = sequence.snapshot * sequence.span + sequence.length - 1
    return StateRoute(read, jnp.where(moves | sequence.is_bad, sequence.named_slot, -1), sequence.is_bad)


def past_the_scan(request: Array, sequence: LinearRequest) -> StateRoute:
    """Routes the states of the requests without tokens, which a scan skips."""
    return StateRoute(request, jnp.where(sequence.length == 0, request, -1))
