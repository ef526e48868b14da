"""One call of linear attention as a value, and its backward pass. Both backends use them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import jax
from jax import Array

from pallas_kernels.core.axes import WHOLE, Along
from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.problems.rules import HeadDecay, Rule
from pallas_kernels.problems.scores import Scalar
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import Checkpoints, LinearRequest, StatePool, request_in

ALONG_STATES = Along("bh--", "initial_state")
ALONG_POOL = Along("...h--", "pool", held=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recurrence:
    """With a `pool`, states are updated in place there. Without, request b has state b.

    A call with a `pool` that returns no states only reads them, from `initial`. There is a state for each head of v,
    which is [value dim, key dim] if `transposed`. Either q or v may have several heads to each of k.
    """

    q: Annotated[Ref, Along("t...k-", "q")]  # [rows, query heads, key dim]
    k: Annotated[Ref, Along("t...k-", "k")]
    v: Annotated[Ref, Along("t...h-", "v")]
    rule: Rule
    scale: Annotated[Scalar, WHOLE]
    tokens: Segments
    initial: Annotated[Ref | None, lambda problem, _: ALONG_STATES if problem.pool is None else ALONG_POOL] = None
    pool: StatePool | None = None
    normalize: bool = field(default=False, metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    returns_states: bool = field(default=True, metadata={"static": True})

    @property
    def heads(self) -> int:
        """The heads that have a state."""
        return self.v.shape[-2]

    @property
    def group(self) -> int:
        """The heads of q that read one state."""
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def states_per_key(self) -> int:
        return self.heads // self.k.shape[-2]

    @property
    def checkpoints(self) -> Checkpoints | None:
        return None if self.pool is None else self.pool.checkpoints

    def key_head(self, head: Int) -> Int:
        return head if self.states_per_key == 1 else divide(head, self.states_per_key)

    def query_head(self, head: Int, member: Int) -> Int:
        return self.key_head(head) * self.group + member

    def out_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.q.shape[:-2], self.heads * self.group, self.v.shape[-1]), self.q.dtype)

    def final_type(self) -> Any:
        """Returns the type of the states that a call without a pool returns."""
        shape = self.tokens.count, self.heads, *self.oriented(self.k.shape[-1], self.v.shape[-1])
        return jax.ShapeDtypeStruct(shape, F32) if self.returns_states else None

    def oriented[T](self, key: T, value: T) -> tuple[T, T]:
        """Returns the two in the order of a stored state's axes."""
        return (value, key) if self.transposed else (key, value)

    def earlier_states(self, states: Ref) -> Ref | None:
        """Returns the states that `LinearRequest.source` indexes, given those that the call returns."""
        return self.initial if self.pool is None or states is None else states

    def with_tokens(self, change: Callable[[Array], Array]) -> "Recurrence":
        """Changes each array that has an entry for each token."""
        rule = self.rule
        decay = rule.decay if rule.form == "head" else change(rule.decay)
        q, k, v, strength = jax.tree.map(change, (self.q, self.k, self.v, rule.strength))
        return replace(self, q=q, k=k, v=v, rule=replace(rule, decay=decay, strength=strength))

    def sequence(self, number: Array) -> LinearRequest:
        return request_in(self.tokens, self.pool, number)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearBackward:
    """The backward pass of a call without a pool. `wanted` names some of the gradients in `gradient_types`."""

    problem: Recurrence
    d_out: Annotated[Ref, Along("t...h-")]
    d_final: Annotated[Ref | None, Along("bh--")]
    wanted: frozenset[str] = field(metadata={"static": True})

    def gradient_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """A decay for each head has a share of its gradient from each request, or with gates from each token."""
        problem = self.problem
        rule = problem.rule
        shares = problem.tokens.count if isinstance(rule, HeadDecay) else problem.tokens.rows
        arrays = {
            "q": problem.q,
            "k": problem.k,
            "v": problem.v,
            "decay": jax.ShapeDtypeStruct((shares, problem.heads), F32) if rule.form == "head" else rule.decay,
            "strength": rule.strength,
            "initial": problem.final_type(),
        }
        return {name: like(arrays[name]) for name in sorted(self.wanted)}
