"""One call of linear attention as a value. Both backends use it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import PER_REQUEST, WHOLE, Along
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.scores import Scalar
from pallas_kernels.problems.segments import Segments

FORGETS_ALL = 1e4  # exp(-decay) is 0 long before this, and an infinite decay times a distance of 0 is NaN
ALONG_STATES = Along("bk--", "initial_state")
ALONG_POOL = Along("...k--", "pool", held=True)


class LinearRequest(NamedTuple):
    """One request's numbers, made safe."""

    start: Array
    span: Array
    length: Array  # 0 for padding, and for a bad request
    slot: Array  # -1 for those, if states are in a pool
    source: Array  # the slot to start from, or -1 to start from zero
    snapshot: Array  # its row among the snapshots, or -1
    is_bad: Array  # whether its offsets, its length, its slot or its row of snapshots is out of range
    named_slot: Array  # as the caller gave it. A commit has no output, so it fills that of a bad request with NaN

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
class Recurrence:
    """With `slots`, states live in a pool that is updated in place. Without, request b has state b.
    A call with `slots` that returns no states only reads its pool, which is then `initial`.

    The gradients of q, k and v are recurrences too, on other operands. One that runs in `reverse` is the exact
    transpose of a forward one: a token joins the state before that fades, `scale` is on what joins, and it is k and v
    that may have more heads. `transposed` states are [value dim, key dim].
    """

    q: Annotated[Ref, Along("t...k-", "q")]  # [rows, query heads, key dim]
    k: Annotated[Ref, Along("t...k-", "k")]
    v: Annotated[Ref, Along("t...k-", "v")]
    decay: Annotated[Ref, Along("k")]  # [heads], or [1] for all
    scale: Annotated[Scalar, WHOLE]
    tokens: Segments
    initial: Annotated[Ref | None, lambda problem, _: ALONG_STATES if problem.slots is None else ALONG_POOL] = None
    slots: Annotated[Ref | None, PER_REQUEST] = None
    has_state: Annotated[Ref | None, PER_REQUEST] = None
    reverse: bool = field(default=False, metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    returns_states: bool = field(default=True, metadata={"static": True})
    snapshot_rows: Annotated[Ref | None, PER_REQUEST] = None
    snapshot_count: int = field(default=0, metadata={"static": True})
    most_tokens: int | None = field(default=None, metadata={"static": True})  # that a tree or the snapshots hold

    @property
    def heads(self) -> int:
        return (self.q if self.reverse else self.k).shape[-2]

    @property
    def group(self) -> int:
        return (self.k if self.reverse else self.q).shape[-2] // self.heads

    def out_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.q.shape[:-1], self.v.shape[-1]), self.q.dtype)

    def final_type(self) -> Any:
        """Returns the type of the states that a call without a pool returns."""
        shape = self.tokens.count, self.heads, *self.oriented(self.k.shape[-1], self.v.shape[-1])
        return jax.ShapeDtypeStruct(shape, jnp.float32) if self.returns_states else None

    def oriented[T](self, key: T, value: T) -> tuple[T, T]:
        """Returns the two in the order of a stored state's axes."""
        return (value, key) if self.transposed else (key, value)

    def decay_of(self, head: Array) -> Array:
        """Returns a head's decay. A negative one becomes NaN, and so do the head's results."""
        decay = self.decay[head if self.decay.shape[0] > 1 else head * 0]
        return jnp.where(decay >= 0, jnp.minimum(decay, FORGETS_ALL), jnp.nan)

    def earlier_states(self, states: Ref) -> Ref | None:
        """Returns the states that `LinearRequest.source` indexes, given those that the call returns."""
        return self.initial if self.slots is None or states is None else states

    def sequence(self, number: Array, states: Ref | None) -> LinearRequest:
        """`number` may be that of a gap, which is padding. `states` are those that the call returns."""
        pool = self.earlier_states(states)
        slot_count = self.tokens.count if pool is None else pool.shape[0]
        tokens = self.tokens
        index = self.tokens.nearest(number)
        named_slot = index if self.slots is None else self.slots[index]
        row = index if self.snapshot_rows is None else self.snapshot_rows[index]
        length = tokens.length(number)
        is_gap = tokens.is_gap(number)
        is_bad = ((named_slot >= slot_count) & ~is_gap) | tokens.is_bad(number)
        if self.most_tokens is not None:
            is_bad |= length > self.most_tokens
        if self.snapshot_rows is not None:
            is_bad |= (row >= self.snapshot_count) & (length > 0)
        is_bad &= (named_slot >= 0) | is_gap  # padding may have any length
        is_idle = (named_slot < 0) | is_gap
        if self.slots is not None:
            is_idle |= is_bad if tokens.trusted is None else is_bad | (number >= tokens.trusted)
        slot = jnp.where(~is_idle, named_slot, -1)
        source = slot if self.has_state is None else jnp.where(self.has_state[index] != 0, slot, -1)
        length = jnp.where(~is_idle & ~is_bad, length, 0)
        row = jnp.where((row >= 0) & (row < self.snapshot_count), row, -1)
        return LinearRequest(tokens.start(number), tokens.span(number), length, slot, source, row, is_bad, named_slot)
