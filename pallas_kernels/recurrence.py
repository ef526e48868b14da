"""One call of linear attention as a value. Both backends use it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.aliases import Ref
from pallas_kernels.score import Scalar
from pallas_kernels.segments import Segments

_FORGETS_ALL = 1e4  # exp(-decay) is 0 long before this, and an infinite decay times a distance of 0 is NaN


class Sequence(NamedTuple):
    """One request's numbers, made safe."""

    start: Array
    span: Array
    length: Array  # 0 for padding
    slot: Array  # -1 for padding
    source: Array  # the slot to start from, or -1 to start from zero


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recurrence:
    """With `slots`, states live in a pool that is updated in place. Without, request b has state b."""

    q: Ref  # [rows, query heads, key dim]
    k: Ref
    v: Ref
    decay: Ref  # [heads], or [1] for all
    scale: Scalar
    tokens: Segments
    initial: Ref | None = None
    slots: Ref | None = None
    has_state: Ref | None = None

    @property
    def heads(self) -> int:
        return self.k.shape[-2]

    @property
    def group(self) -> int:
        return self.q.shape[-2] // self.heads

    def out_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.q.shape[:2], self.v.shape[-1]), self.q.dtype)

    def final_type(self) -> jax.ShapeDtypeStruct:
        """Of the states that a call without a pool returns."""
        return jax.ShapeDtypeStruct((self.tokens.count, self.heads, self.k.shape[-1], self.v.shape[-1]), jnp.float32)

    def decay_of(self, head: Array) -> Array:
        return jnp.minimum(self.decay[head if self.decay.shape[0] > 1 else head * 0], _FORGETS_ALL)

    def earlier_states(self, states: Ref) -> Ref | None:
        """What `Sequence.source` indexes, given the states that the call returns."""
        return self.initial if self.slots is None else states

    def sequence(self, number: Array, slot_count: int) -> Sequence:
        """`number` may be that of a gap, which is padding."""
        tokens, index = self.tokens, self.tokens.nearest(number)
        slot = index if self.slots is None else self.slots[index]
        slot = jnp.where((slot >= 0) & (slot < slot_count) & ~tokens.is_gap(number), slot, -1)
        source = slot if self.has_state is None else jnp.where(self.has_state[index] != 0, slot, -1)
        length = jnp.where(slot >= 0, tokens.length(number), 0)
        return Sequence(tokens.start(number), tokens.span(number), length, slot, source)
