"""Stores a request's state at its checkpoints, in whatever order those are listed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Int
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.problems.state_pool import Checkpoints, LinearRequest

type Advance = Callable[[Int, Int, Array], Array]
"""Takes a state through the request's tokens from the first number up to the second."""


class CheckpointWriter(NamedTuple):
    """`store(slot, state)` writes the block's part of a state to the pool."""

    checkpoints: Checkpoints | None
    sequence: LinearRequest
    store: Callable[[Array, Array], None]

    def through(self, first: Int, end: Array, state: Array, advance: Advance) -> Array:
        """Returns `advance(first, end, state)`, having stopped at each checkpoint on the way."""
        if self.checkpoints is None:
            return advance(first, end, state)

        def to_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            done, state = carry
            stop = self._least(lambda at, _: (at > done, at), end)
            state = advance(done, stop, state)
            self.save(stop, state)
            return stop, state

        start = end * 0 + first
        pl.when(start == 0)(lambda: self.save(start, state))
        return lax.while_loop(lambda carry: carry[0] < end, to_next, (start, state))[1]

    def save(self, done: Int, state: Array) -> None:
        """Stores the state at all the checkpoints that come after `done` tokens."""
        checkpoints = self.checkpoints
        if checkpoints is None:
            return
        end = choose(self.sequence.slot < 0, 0, checkpoints.count)

        def entry_from(first: Int) -> Array:
            return self._least(lambda at, number: ((at == done) & (number >= first), number), end)

        def store(number: Array) -> Array:
            self.store(checkpoints.entry(self.sequence.entry, number)[1], state)
            return entry_from(number + 1)

        lax.while_loop(lambda number: number < end, store, entry_from(0))

    def _least(self, candidate: Callable[[Array, Array], tuple[Any, Array]], most: Array) -> Array:
        """`candidate(at, number)` says whether a checkpoint counts, and with what value."""
        assert self.checkpoints is not None
        count = self.checkpoints.count

        def value(checkpoints: Checkpoints, number: Array) -> Array:
            at, slot = checkpoints.entry(self.sequence.entry, number)
            counts, own = candidate(at, number)
            return choose(~(counts & (slot >= 0) & (number < count)), most, own)

        least = value(self.checkpoints, most * 0) if count == 1 else IN_WARP.least(value, self.checkpoints, count)
        return jnp.minimum(least, most)
