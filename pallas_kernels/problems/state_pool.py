"""Which slot of a pool holds each request's state, whatever the state's shape. Both backends use it."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.axes import PER_REQUEST, Along
from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.segments import Segments

CHECKPOINT_STEP = 64
"""The tokens of which a checkpoint's place is a multiple, so that it lies between two chunks of any scan."""


class LinearRequest(NamedTuple):
    """One request's numbers, made safe."""

    start: Array
    span: Array
    length: Array  # 0 for padding, and for a bad request
    slot: Array  # -1 for those, if states are in a pool
    source: Array  # the slot to start from, or -1 to start from zero
    snapshot: Array  # its row among the snapshots, or -1
    is_bad: Array  # whether its offsets, its length, its slot, its row of snapshots or a checkpoint is out of range
    named_slot: Array  # as the caller gave it. A commit has no output, so it fills that of a bad request with NaN
    entry: Array  # its index in the arrays that have an entry for each request

    @property
    def filler(self) -> Array:
        """The value that the output holds in the rows of the span past the length."""
        return jnp.where(self.is_bad, jnp.nan, 0.0)

    @property
    def changed_slot(self) -> Array:
        """The slot, or -1 if it stays as it is. A request that starts from zero changes it even with no token."""
        return jnp.where((self.length > 0) | (self.source < 0), self.slot, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checkpoints:
    """Request b's state after `at[b, j]` of its tokens also goes to `slots[b, j]`, unless that is negative.

    If they are `tracked`, as SGLang's are, any number of tokens will do, and one below 1 stands for no checkpoint.
    """

    at: Annotated[Ref, Along("b...")]
    slots: Annotated[Ref, Along("b...")]
    tracked: bool = field(default=False, metadata={"static": True})

    @property
    def count(self) -> int:
        """The entries of each request. Arrays with a single axis have one."""
        return self.at.shape[1] if len(self.at.shape) > 1 else 1

    def entry(self, request: Int, number: Int) -> tuple[Array, Array]:
        """Returns a checkpoint's tokens and its slot, which is negative if there is none."""
        index = (request, number)[: len(self.at.shape)]
        at = self.at[index]
        slot = self.slots[index]
        return at, choose(at <= 0, -1, slot) if self.tracked else slot

    def has_bad_entry(self, request: Array, length: Array, slot_count: int) -> Array:
        def is_bad(number: Int) -> Array:
            at, slot = self.entry(request, number)
            is_misplaced = (at < 0) | (at > length)
            if not self.tracked:
                is_misplaced |= at & (CHECKPOINT_STEP - 1) != 0
            return (slot >= 0) & (is_misplaced | (slot >= slot_count))

        if self.count == 1:
            return is_bad(0)
        return lax.fori_loop(1, self.count, lambda number, found: found | is_bad(number), is_bad(0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StatePool:
    """Request b keeps its state in slot `slots[b]` of a pool that has `size` slots."""

    slots: Annotated[Ref, PER_REQUEST]
    size: int = field(metadata={"static": True})
    has_state: Annotated[Ref | None, PER_REQUEST] = None
    checkpoints: Checkpoints | None = None
    snapshot_rows: Annotated[Ref | None, PER_REQUEST] = None
    snapshot_count: int = field(default=0, metadata={"static": True})
    most_tokens: int | None = field(default=None, metadata={"static": True})  # that a tree or the snapshots hold

    def request(self, tokens: Segments, number: Array) -> LinearRequest:
        index = tokens.nearest(number)
        named_slot = self.slots[index]
        row = index if self.snapshot_rows is None else self.snapshot_rows[index]
        length = tokens.length(number)
        is_gap = tokens.is_gap(number)
        is_bad = ((named_slot >= self.size) & ~is_gap) | tokens.is_bad(number)
        if self.most_tokens is not None:
            is_bad |= length > self.most_tokens
        if self.snapshot_rows is not None:
            is_bad |= (row >= self.snapshot_count) & (length > 0)
        if self.checkpoints is not None:
            is_bad |= self.checkpoints.has_bad_entry(index, length, self.size) & ~is_gap
        is_bad &= (named_slot >= 0) | is_gap  # padding may have any length
        is_idle = (named_slot < 0) | is_gap | is_bad
        if tokens.trusted is not None:
            is_idle |= number >= tokens.trusted
        slot = jnp.where(~is_idle, named_slot, -1)
        return LinearRequest(
            start=tokens.start(number),
            span=tokens.span(number),
            length=jnp.where(~is_idle, length, 0),
            slot=slot,
            source=slot if self.has_state is None else jnp.where(self.has_state[index] != 0, slot, -1),
            snapshot=jnp.where((row >= 0) & (row < self.snapshot_count), row, -1),
            is_bad=is_bad,
            named_slot=named_slot,
            entry=index,
        )


def request_in(tokens: Segments, pool: StatePool | None, number: Array) -> LinearRequest:
    """Without a pool, request b has state b. `number` may be that of a gap, which is padding."""
    if pool is not None:
        return pool.request(tokens, number)
    index = tokens.nearest(number)
    is_gap = tokens.is_gap(number)
    is_bad = (index < 0) | tokens.is_bad(number)  # the first term makes it an array
    slot = jnp.where(~is_gap, index, -1)
    return LinearRequest(
        start=tokens.start(number),
        span=tokens.span(number),
        length=jnp.where(~is_bad, tokens.length(number), 0),
        slot=slot,
        source=slot,
        snapshot=index * 0 - 1,
        is_bad=is_bad,
        named_slot=index,
        entry=index,
    )
