"""What happens to a product q.k before the softmax. Both backends run this code."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.aliases import Ref


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """A number known at trace time. It reads like the one-element array that stands here when it is traced."""

    value: float

    def __getitem__(self, _: int) -> float:
        return self.value


type Scalar = Constant | Ref


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores:
    scale: Scalar
    softcap: Scalar | None = None
    slopes: Ref | None = None  # [heads] or [requests, heads]
    sinks: Ref | None = None  # [heads]

    @property
    def plain_factor(self) -> float | None:
        """The scale, if the logits are just a positive multiple of the products. A softmax can apply that for free."""
        plain = self.softcap is None and self.slopes is None and isinstance(self.scale, Constant)
        return self.scale.value if plain and self.scale.value > 0 else None

    def slope(self, request: Any, head: Any) -> Array | None:
        if self.slopes is None:
            return None
        return self.slopes[head] if len(self.slopes.shape) == 1 else self.slopes[request, head]

    def logits(self, products: Array, slope: Array | None, distance: Array) -> Array:
        """`distance` is the query's position minus the key's, in float32."""
        if self.softcap is None:
            logits = products * self.scale[0]
        else:
            logits = jnp.tanh(products * (self.scale[0] / self.softcap[0])) * self.softcap[0]
        return logits if slope is None else logits - slope * jnp.abs(distance)


def join(lse: Array, other: Array) -> tuple[Array, Array]:
    """Returns the LSE of two parts together, and the first one's share. Either may be empty."""
    top = finite(jnp.maximum(lse, other))
    weight = jnp.exp(lse - top)
    total = weight + jnp.exp(other - top)
    return top + jnp.log(total), weight * reciprocal(total)


def finite(peak: Array) -> Array:
    """A peak that is safe to subtract: -inf minus -inf would be NaN."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def reciprocal(total: Array) -> Array:
    """1 / total, and 0 for an empty row."""
    return jnp.where(total == 0, 0.0, 1 / total)
