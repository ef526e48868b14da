"""A call with a `HeadDecay`, as the scan takes it. The gradients of q, k and v are such scans on other operands."""

from dataclasses import dataclass, field, fields

import jax
from jax import Array

from pallas_kernels.core.types import like
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.tiled.memory.alignment import aligned_recurrence


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearScan(Recurrence):
    """One that runs in `reverse` is the exact transpose of a forward one.

    There a token joins the state before that fades, `scale` is on what joins, and k and v may have more heads than q.
    """

    reverse: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, problem: Recurrence, *, reverse: bool = False) -> "LinearScan":
        padded = aligned_recurrence(problem)
        return cls(**{own.name: getattr(padded, own.name) for own in fields(Recurrence)}, reverse=reverse)

    @property
    def heads(self) -> int:
        return (self.q if self.reverse else self.k).shape[-2]

    @property
    def group(self) -> int:
        return (self.k if self.reverse else self.q).shape[-2] // self.heads

    def out_type(self) -> jax.ShapeDtypeStruct:
        return like(self.q).update(shape=(*self.q.shape[:-1], self.v.shape[-1]))

    def decay_of(self, head: Array) -> Array:
        assert isinstance(self.rule, HeadDecay)
        return self.rule.of_head(head)
