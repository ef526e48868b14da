"""Rotary position embedding (RoPE) as a value: where each token stands, and how a pair of channels turns."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import ONE_OR_PER_REQUEST, PER_REQUEST, WHOLE, Along
from pallas_kernels.core.integers import choose, split
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.segments import Token
from pallas_kernels.problems.trees import Take, Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """A request's tokens stand at `positions`, or else from its entry of `starts` on, or up to its entry of `ends`."""

    cos: Annotated[Ref, WHOLE]  # [positions, pairs]
    sin: Annotated[Ref, WHOLE]
    interleaved: bool = field(metadata={"static": True})
    positions: Annotated[Ref | None, Along("t", repeats=True)] = None  # one for each row, or for each row of a request
    starts: Annotated[Ref | None, ONE_OR_PER_REQUEST] = None
    ends: Annotated[Ref | None, PER_REQUEST] = None
    tree: Tree | None = None
    inverse: bool = field(default=False, metadata={"static": True})

    @property
    def pairs(self) -> int:
        return self.cos.shape[1]

    def position(self, token: Token, row: Array, take: Take) -> Array:
        """It is negative for padding, and past the tables for the tokens of a bad request."""
        request = token.request
        position = token.number
        if self.positions is not None:
            position = self.positions[split(row, self.positions.shape[0])[1]]
        elif self.starts is not None:
            start = self.starts[request if self.starts.shape[0] > 1 else request * 0]
            position += choose(start < 0, MAX_ROWS, jnp.minimum(start, MAX_ROWS))
        elif self.ends is not None:
            end = self.ends[request]  # 0 for an idle request
            position += choose((end != 0) & (end < token.length), MAX_ROWS, jnp.minimum(end, MAX_ROWS) - token.length)
        if self.tree is not None:
            position += self.tree.lift(request, token.number - token.length + self.tree.nodes(token.length), take)
        position = jnp.where(token.is_live, position, -1)
        return position if token.is_bad is False else choose(token.is_bad, MAX_ROWS, position)

    def turn(self, x: Array, partner: Array, cos: Array, sin: Array) -> Array:
        """`partner` is the other channel of each pair, negated for the first."""
        return x * cos - partner * sin if self.inverse else x * cos + partner * sin

    def settle(self, turned: Array, position: Any) -> Array:
        """Padding is zero. A position past the tables has no right value, and must not look like one."""
        return jnp.where(position < 0, 0.0, jnp.where(position < self.cos.shape[0], turned, jnp.nan))
