"""How a token changes the state of linear attention, which is [key dim, value dim]. Both backends use the rules here.

HeadDecay     state = exp(-decay[head]) * state + outer(k, v)
TokenGates    state = exp(-decay) * state + outer(k, weight * v)
Delta         state = exp(-decay) * state, and then state += outer(k, beta * (v - k @ state))
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import Along
from pallas_kernels.core.types import F32, Int, Ref

FORGETS_ALL = 1e4  # exp(-decay) is 0 long before this, and an infinite decay times a distance of 0 is NaN
_SLOW = 2.0**-4  # below this decay, the first term that the series leaves out is under 1e-8
NORM_EPSILON = 1e-6
"""`normalize` multiplies q and k by rsqrt(sum(x ** 2) + this)."""

type DecayForm = Literal["head", "token", "channel"]
"""A decay is [heads] or [1], [rows, heads], or [rows, heads, key dim]."""

type Read = Callable[[Ref, tuple[Int, ...]], Array]
"""Indexes an array, with zeros for indices out of range."""

_ALONG_DECAY = {"head": Along("h"), "token": Along("t...h", "decay"), "channel": Along("t...h-", "decay")}


class StateAxes(Protocol):
    """Relates vectors to a state, however that is held. A scalar broadcasts along either axis."""

    def along_keys(self, vector: Array) -> Array: ...

    def along_values(self, vector: Array) -> Array: ...

    def sum_over_keys(self, state: Array) -> Array: ...


class Token(NamedTuple):
    """What one token brings to one head, in float32."""

    key: Array
    value: Array
    fade: Array  # exp(-decay): a scalar, or a vector like the key
    strength: Array | None  # beta or the weight: a scalar, or a vector like the value


@dataclass(frozen=True)
class Rule:
    """`strength` is [rows, heads]. The heads here are those of v and of the states."""

    decay: Annotated[Ref, lambda rule, _: _ALONG_DECAY[rule.form]]
    strength: Annotated[Ref | None, lambda rule, _: Along("t...h", rule.strength_name)] = None
    form: DecayForm = field(default="head", metadata={"static": True})

    strength_name: ClassVar[str] = "weight"

    def step(self, state: Array, token: Token, axes: StateAxes) -> Array:
        faded = state * axes.along_keys(token.fade)
        written = self.written(faded, token, axes)
        if token.strength is not None:
            written *= token.strength
        return faded + axes.along_keys(token.key) * axes.along_values(written)

    def written(self, faded: Array, token: Token, axes: StateAxes) -> Array:
        """Returns what a token of strength 1 stores under its key."""
        return token.value

    def read_decay(self, read: Read, row: Any, head: Int, channel: Any = None) -> Array:
        """Returns decays as they are stored. `safe_decay` makes them usable."""
        if self.form == "head":
            return read(self.decay, (head if self.decay.shape[0] > 1 else head * 0,))
        return read(self.decay, (row, head) if self.form == "token" else (row, head, channel))

    def safe_strength(self, strength: Array) -> Array:
        return strength.astype(F32)


def safe_decay(decay: Array, most: float = FORGETS_ALL) -> Array:
    """A negative decay becomes NaN, and so do the head's results from there on."""
    decay = decay.astype(F32)
    return jnp.where(decay >= 0, jnp.minimum(decay, most), jnp.nan)


def fade_of(decay: Array) -> Array:
    """Returns exp(-decay) for a safe decay.

    A slow one is applied thousands of times, and so is the error of a GPU's exponential. Its series rounds correctly.
    """
    series = 1 - decay * (1 - decay * (1 / 2 - decay * (1 / 6 - decay * (1 / 24))))
    return jnp.where(decay < _SLOW, series, jnp.exp(-decay))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadDecay(Rule):
    """Lightning attention: one decay for all tokens of a head, no strength, and q and k as they are given."""

    def of_head(self, head: Array) -> Array:
        return safe_decay(self.read_decay(lambda decay, index: decay[index], None, head))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenGates(Rule):
    """Mamba-2 with a decay for each token, and GLA with one for each channel."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Delta(Rule):
    """Gated DeltaNet with a decay for each token, and KDA with one for each channel."""

    strength_name: ClassVar[str] = "beta"

    def written(self, faded: Array, token: Token, axes: StateAxes) -> Array:
        return token.value - axes.sum_over_keys(faded * axes.along_keys(token.key))

    def safe_strength(self, strength: Array) -> Array:
        """A negative beta becomes NaN."""
        beta = strength.astype(F32)
        return jnp.where(beta >= 0, beta, jnp.nan)
