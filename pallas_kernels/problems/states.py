"""Where the states of linear attention go, between a pool and its requests or snapshots."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import LinearRequest, StatePool, request_in


class StateRoute(NamedTuple):
    """The source and the destination of one request's state."""

    read: Array  # or -1 for zeros
    written: Array  # or -1 to write nothing
    is_spoiled: Array | bool = False  # then NaN is written in its place


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Move:
    """`choose` gives each request its route."""

    tokens: Segments
    pool: StatePool | None
    choose: Callable[[Array, LinearRequest], StateRoute] = field(metadata={"static": True})

    def route(self, request: Array) -> StateRoute:
        return self.choose(request, request_in(self.tokens, self.pool, request))

    def result_type(self, source: Ref) -> jax.ShapeDtypeStruct:
        """Returns the type of a move that has no destination, and gives each request a state."""
        return jax.ShapeDtypeStruct((self.tokens.count, *source.shape[1:]), F32)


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
