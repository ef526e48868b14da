"""The backward pass of softmax attention as a value, and its arithmetic. Both backends use it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import Along
from pallas_kernels.core.types import Ref, like
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.scores import Pairs, Scores

type Gradients = dict[str, Array]

PAIR_SUMS = frozenset({"scale", "softcap", "slopes", "row_bias"})
"""Gradients that are sums over all pairs. A `row_bias` is a bias that is the same for all keys."""

OF_TERMS = frozenset({"sinks", "delta"})
"""Those that follow from `RowTerms` alone. "delta" is that term itself."""

ROW_SUMS = PAIR_SUMS | OF_TERMS
"""Backends return these as each row's float32 share, [rows, heads]."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backward:
    """`wanted` names gradients: q, k, v, bias, and the `ROW_SUMS`. If there is a q_rope, it goes with q."""

    problem: Attention
    results: Results
    d_out: Annotated[Ref, Along("t...h-")]  # in the type of q
    d_lse: Annotated[Ref | None, Along("t...h")]
    wanted: frozenset[str] = field(metadata={"static": True})
    deterministic: bool = field(metadata={"static": True})

    def gradient_types(self, names: frozenset[str] | set[str]) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the types of the wanted gradients among `names`, in an order that is the same in every process."""
        problem = self.problem
        arrays = {"q": problem.q, "q_rope": problem.q_rope, "k": problem.keys.k, "v": problem.keys.v}
        arrays |= {"bias": problem.scores.bias} | dict.fromkeys(ROW_SUMS, self.results.lse)
        return {name: like(arrays[name]) for name in sorted(self.wanted & names)}


class RowTerms(NamedTuple):
    """All that a pair needs to know about the rest of its query's row."""

    lse: Array  # +inf in a row that has no gradient, so that its weights are zero
    delta: Array  # the weighted mean of the weights' cotangents, less the LSE's cotangent
    remainder: Array | None = None

    @classmethod
    def of(cls, live: Array, dot: Array, lse: Array, remainder: Array | None, d_lse: Array | None) -> "RowTerms":
        """`dot` is that of the output and its cotangent."""
        live &= lse != -jnp.inf
        return cls(
            jnp.where(live, lse, jnp.inf), jnp.where(live, dot if d_lse is None else dot - d_lse, 0.0), remainder
        )

    def weight(self, logit: Array) -> Array:
        exponent = jnp.minimum(logit - self.lse, 0.0)  # rounding can leave a huge logit far above its LSE
        # A scale and an LSE to base 2 would save a product here, but huge logits would no longer cancel exactly.
        return jnp.exp(exponent if self.remainder is None else exponent - self.remainder)

    def share(self, name: str, sinks: Any, head: Array) -> Array:
        """Returns each row's share of a gradient among `OF_TERMS`."""
        return self.delta if name == "delta" else -self.weight(sinks[head]) * self.delta


def deviations(scores: Scores, pairs: Pairs, d_weights: Array, delta: Array) -> Array:
    """Returns how far each weight's cotangent lies from its row's mean."""
    return scores.restore(scores.drop(d_weights, pairs)) - delta


class Softmax(NamedTuple):
    """A block of weights, recomputed, and the way back through them.

    `d_weights` is the output's cotangent times the values. The gradients of q and k still lack the factor `scale`,
    and that of v the factor of `Scores.restore`.
    """

    scores: Scores
    pairs: Pairs
    products: Array
    weights: Array
    derivative: Array | None = None  # of the score function

    @classmethod
    def recompute(cls, scores: Scores, pairs: Pairs, products: Array, terms: RowTerms) -> "Softmax":
        logits = scores.before_function(products, pairs)
        if scores.function is None:
            return cls(scores, pairs, products, terms.weight(logits))
        logits, derivative = pairs.by_patch(scores.function.score_and_derivative, logits)
        return cls(scores, pairs, products, terms.weight(logits), derivative)

    def dropped(self) -> Array:
        return self.scores.drop(self.weights, self.pairs)

    def d_logits(self, d_weights: Array, delta: Array) -> Array:
        """Returns the gradient of the logits before a score function."""
        return self._through_function(self.weights) * deviations(self.scores, self.pairs, d_weights, delta)

    def d_products(self, d_weights: Array, delta: Array) -> Array:
        return self.gains() * deviations(self.scores, self.pairs, d_weights, delta)

    def gains(self) -> Array:
        """Returns the weights times the derivatives of the cap and of a score function."""
        return self._through_function(self._through_cap(self.weights))

    def share(self, name: str, d_logits: Array) -> Array:
        """Returns each pair's share of one of the `PAIR_SUMS`."""
        scores = self.scores
        if name == "slopes":
            return -d_logits * jnp.abs(self.pairs.distance)
        if name == "row_bias":
            return d_logits
        by_scale = self._through_cap(d_logits) * self.products
        if name == "scale":
            return by_scale
        assert name == "softcap"
        return d_logits * scores.saturation(self.products) - by_scale * (scores.scale[0] / scores.cap)

    def _through_function(self, weights: Array) -> Array:
        """Its derivative may be NaN at a hidden pair."""
        return weights if self.derivative is None else jnp.where(weights == 0, 0.0, weights * self.derivative)

    def _through_cap(self, x: Array) -> Array:
        if self.scores.softcap is None:
            return x
        saturation = self.scores.saturation(self.products)
        return x * (1 - saturation * saturation)
