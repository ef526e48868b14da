"""One call of the short causal convolution as a value. Both backends use it."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import WHOLE, Along
from pallas_kernels.core.integers import choose, clamp
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import LinearRequest, StatePool, request_in
from pallas_kernels.problems.survey import Scan
from pallas_kernels.problems.trees import Tree, follow

ALONG_WINDOWS = Along("b-k", "initial_state")
ALONG_WINDOW_POOL = Along("--k", "pool", held=True)


def within_reach(window: list[Array], reach: Array | None) -> list[Array]:
    """Keeps the last so many entries of a window, and makes the others zero."""
    if reach is None:
        return window
    return [jnp.where(len(window) - i <= reach, entry, 0.0) for i, entry in enumerate(window)]


class Ending(NamedTuple):
    """What a call leaves of one request."""

    tokens: Array  # after which the state is taken
    slot: Array  # that it goes to, or -1
    is_bad: Array  # then the output and that state are NaN


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Convolution:
    """A state is the last `width - 1` inputs, oldest first. With a `pool`, states are updated in place there.

    With `accepted`, a state takes in only those tokens: so many of each request, or the nodes of a path. If it
    `accepts_alike`, there is one count for all, and 0 leaves the pool as it is.
    """

    x: Annotated[Ref, Along("t...k", "x")]  # [rows, channels]
    kernel: Annotated[Ref, Along("k-")]  # [channels, width]
    bias: Annotated[Ref | None, Along("k")]
    tokens: Segments
    silu: bool = field(metadata={"static": True})
    initial: Annotated[Ref | None, ALONG_WINDOWS] = None
    pool: StatePool | None = None
    tree: Tree | None = None
    accepted: Annotated[Ref | None, lambda problem, _: WHOLE if problem.accepts_alike else Along("b...")] = None
    accepts_alike: bool = field(default=False, metadata={"static": True})
    segment_ids: Annotated[Ref | None, Along("t...")] = None  # [rows]. Where the id changes, the window starts empty

    @property
    def channels(self) -> int:
        return self.kernel.shape[0]

    @property
    def width(self) -> int:
        return self.kernel.shape[1]

    @property
    def counts_accepted(self) -> bool:
        return self.accepted is not None and len(self.accepted.shape) == 1

    def final_type(self) -> jax.ShapeDtypeStruct:
        """Returns the type of the states that a call without a pool returns."""
        dtype = self.x.dtype if self.initial is None else self.initial.dtype
        return jax.ShapeDtypeStruct((self.tokens.count, self.width - 1, self.channels), dtype)

    def sequence(self, number: Array) -> LinearRequest:
        return request_in(self.tokens, self.pool, number)

    def begins_segment(self, sequence: LinearRequest, token: Array) -> Array:
        """Whether a token has another id than the one before. A request's first token continues its state."""
        assert self.segment_ids is not None
        own, before = (self.segment_ids[clamp(sequence.start + i, 0, self.tokens.rows - 1)] for i in (token, token - 1))
        return (token > 0) & (own != before)

    def reach(self, sequence: LinearRequest, tokens: Array) -> Array | None:
        """Returns how many of the last `width - 1` inputs count after so many tokens, or None for all of them."""
        if self.segment_ids is None:
            return None
        reach = tokens * 0 + self.width - 1
        for back in range(self.width - 2, 0, -1):
            reach = choose(self.begins_segment(sequence, tokens - back), back, reach)
        return reach

    def reach_of(self, sequence: LinearRequest, token: Array, reach: Array | None) -> Array | None:
        """Returns how many earlier inputs count for a token, given the `reach` after those before it."""
        return None if reach is None else choose(self.begins_segment(sequence, token), 0, reach)

    def ending(self, sequence: LinearRequest, scan: Scan) -> Ending:
        """A call that commits may have its output ignored, so there a bad request's slot becomes NaN."""
        if self.accepted is None:
            return Ending(
                sequence.length, sequence.slot if self.pool is None else sequence.changed_slot, sequence.is_bad
            )
        path = follow(self.accepted, sequence.entry * (not self.accepts_alike), sequence.length, scan)
        is_bad = sequence.is_bad | path.is_bad
        if self.tree is not None and self.counts_accepted:
            is_bad |= path.length > 0
        slot = jnp.where(is_bad, sequence.named_slot, sequence._replace(length=path.length).changed_slot)
        return Ending(path.length, choose(self.accepted[0] == 0, -1, slot) if self.accepts_alike else slot, is_bad)
