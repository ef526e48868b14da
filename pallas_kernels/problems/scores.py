"""What happens to a product q.k before the softmax, and to its weight after. Both backends and passes run this code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.core.axes import ONE_OR_PER_REQUEST, WHOLE, Along
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.pair_functions import PairFunction
from pallas_kernels.problems.patches import ByPatch


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """A number known at trace time. It reads like the one-element array that stands here when it is traced."""

    value: float

    def __getitem__(self, _: int) -> float:
        return self.value


type Scalar = Constant | Ref

_NO_CAP = 2.0**64  # a logit over this is so small that tanh returns it unchanged


class Pairs(NamedTuple):
    """A block of (query, key) pairs. Every array broadcasts against the block's products."""

    request: Array
    head: Array
    token: Array
    key: Array
    distance: Array  # between the query's position and the key's, in float32 and with either sign
    slope: Array | None
    take: Callable[[Ref, tuple[Int, ...]], Array]
    by_patch: ByPatch

    def place(self, shape: tuple[int, ...]) -> tuple[Int, ...]:
        """Returns the pairs' index into an array that broadcasts to [requests, heads, tokens, keys]."""
        return tuple(i if size > 1 else 0 for i, size in zip(self[:4], shape, strict=True))

    def read(self, ref: Ref) -> Array:
        return self.take(ref, self.place(ref.shape))


class Origin(NamedTuple):
    """The indices at which a call starts within a larger one. Each is None for 0, or has one entry, or one each."""

    request: Annotated[Ref, ONE_OR_PER_REQUEST] = None
    head: Annotated[Ref, ONE_OR_PER_REQUEST] = None
    token: Annotated[Ref, ONE_OR_PER_REQUEST] = None
    key: Annotated[Ref, ONE_OR_PER_REQUEST] = None

    def moved(self, **steps: Array) -> "Origin":
        known = self._asdict()
        return self._replace(**{name: x if known[name] is None else known[name] + x for name, x in steps.items()})

    def indices(self, pairs: Pairs) -> list[Array]:
        return [
            index if start is None else index + start[pairs.request if start.shape[0] > 1 else 0]
            for index, start in zip(pairs[:4], self, strict=True)
        ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """The pattern is a hash of the key and a pair's four indices, so it does not depend on how pairs are tiled."""

    rate: Annotated[Scalar, WHOLE]
    key: Annotated[Ref, WHOLE]  # uint32 words
    origin: Origin = field(default_factory=Origin)
    broadcast: bool = field(default=False, metadata={"static": True})  # one pattern for all requests and heads

    @property
    def factor(self) -> Array:
        return reciprocal(jnp.asarray(1 - self.rate[0], jnp.float32))

    def keeps(self, pairs: Pairs) -> Array:
        """Multiplies an odd hash of the query by one of the key, so that a pair costs one product and a comparison."""
        seed = functools.reduce(_absorb, (self.key[i] for i in range(self.key.shape[0])), jnp.uint32(0))
        *matrix, token, key = self.origin.indices(pairs)
        query_seed, key_seed = (functools.reduce(_absorb, () if self.broadcast else matrix, x) for x in (seed, ~seed))
        product = (_absorb(query_seed, token) | 1) * (_absorb(key_seed, key) | 1)
        steps = jnp.clip(jnp.asarray(self.rate[0] * 2**24, jnp.float32), 0, 2**24 - 1).astype(jnp.int32)
        return product.astype(jnp.int32) >= (steps - 2**23) * 2**8


def _absorb(state: Array, word: Array) -> Array:
    """A bijection of uint32 in each argument, with the constants of Chris Wellons's lowbias32."""
    x = state + (word.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores:
    """`bias` is [requests, heads, tokens, keys], where any axis may have size 1. `function` comes after all others."""

    scale: Annotated[Scalar, WHOLE]
    softcap: Annotated[Scalar | None, WHOLE] = None
    slopes: Annotated[Ref | None, lambda _, slopes: Along("h" if len(slopes.shape) == 1 else "bh")] = None
    sinks: Annotated[Ref | None, Along("h")] = None
    bias: Annotated[Ref | None, Along("bh--", "bias", repeats=True)] = None
    function: PairFunction | None = None
    dropout: Dropout | None = None

    @property
    def plain_factor(self) -> float | None:
        """The scale, if the logits are just a positive multiple of the products. A softmax can apply that for free."""
        plain = self.softcap is None and self.slopes is None and self.bias is None and self.function is None
        return self.scale.value if plain and isinstance(self.scale, Constant) and self.scale.value > 0 else None

    @property
    def cap(self) -> Any:
        """The softcap, where one of 0 on the device stands for none."""
        assert self.softcap is not None
        if isinstance(self.softcap, Constant):
            return self.softcap.value
        return jnp.where(self.softcap[0] == 0, _NO_CAP, self.softcap[0])

    def slope(self, request: Any, head: Any) -> Array | None:
        if self.slopes is None:
            return None
        return self.slopes[head] if len(self.slopes.shape) == 1 else self.slopes[request, head]

    def saturation(self, products: Array) -> Array:
        """The capped logit over the cap."""
        return jnp.tanh(products * (self.scale[0] / self.cap))

    def logits(self, products: Array, pairs: Pairs) -> Array:
        logits = self.before_function(products, pairs)
        return logits if self.function is None else pairs.by_patch(self.function.score, logits)[0]

    def before_function(self, products: Array, pairs: Pairs) -> Array:
        logits = products * self.scale[0] if self.softcap is None else self.saturation(products) * self.cap
        if self.bias is not None:
            logits += pairs.read(self.bias).astype(jnp.float32)
        if pairs.slope is not None:
            logits -= pairs.slope * jnp.abs(pairs.distance)
        return logits

    def drop(self, weights: Array, pairs: Pairs) -> Array:
        return weights if self.dropout is None else jnp.where(self.dropout.keeps(pairs), weights, 0.0)

    def restore(self, x: Array) -> Array:
        """Makes up for what `drop` took, in anything that is linear in the weights."""
        return x if self.dropout is None else x * self.dropout.factor


def normalise(row_max: Array, total: Array, sink: Array | None) -> tuple[Array, Array, Array]:
    """Ends a softmax whose weights, exp(logit - row_max), sum to `total`.

    Returns the weights' factor, the LSE, and the remainder that rounding took from the LSE.
    """
    lse = finite(row_max) + jnp.log(total)
    factor = reciprocal(total)
    if sink is not None:
        lse, share = join(lse, sink)
        factor *= share
    mass = total * jnp.exp(row_max - finite(lse)) + (0.0 if sink is None else jnp.exp(sink - finite(lse)))
    return factor, lse, finite(jnp.log(mass))


def join(lse: Array, other: Array) -> tuple[Array, Array]:
    """Returns the LSE of two parts together, and the first one's share. Either may be empty."""
    top = finite(jnp.maximum(lse, other))
    weight = jnp.exp(lse - top)
    total = weight + jnp.exp(other - top)
    return top + jnp.log(total), weight * reciprocal(total)


def finite(row_max: Array) -> Array:
    """A row maximum that is safe to subtract: -inf minus -inf would be NaN."""
    return jnp.where(row_max == -jnp.inf, 0.0, row_max)


def reciprocal(total: Array) -> Array:
    """1 / total, and 0 for an empty row."""
    return jnp.where(total == 0, 0.0, 1 / total)
