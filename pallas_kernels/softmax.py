"""The online softmax of one warpgroup's 64 query rows."""

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import indexed
from pallas_kernels.aliases import Int
from pallas_kernels.integers import split
from pallas_kernels.intrinsics import any_in_warp
from pallas_kernels.problem import Request
from pallas_kernels.registers import LOG2E, STRIP, Fragment, strips_of
from pallas_kernels.score import Scores, finite, join, reciprocal
from pallas_kernels.tiles import ROWS

_STRIP = Fragment(ROWS, STRIP)  # sums stay this wide, so threads exchange them only once
ROW_LAYOUT = _STRIP.row_layout


class Running(NamedTuple):
    peak: Array
    totals: Array

    @classmethod
    def empty(cls) -> "Running":
        return cls(_STRIP.row_vector(-jnp.inf), _STRIP.full(0.0))


@dataclass(frozen=True)
class QueryRows:
    """Row r is token `first_token + r % tokens` of head `first_head + r // tokens`. All heads share one KV head."""

    scores: Scores
    request: Request
    first_token: Int
    first_head: Int
    tokens: int

    def token_and_head(self) -> tuple[Array, Array]:
        member, token = split(_STRIP.row_numbers(), self.tokens)
        return self.first_token + token, self.first_head + member

    def slopes(self) -> Array | None:
        return self._by_row().slope(self.request.index, self.token_and_head()[1])

    def absorb(
        self, running: Running, products: Array, first_key: Array, slopes: Array | None
    ) -> tuple[Running, Array, Array]:
        """Takes in one tile of keys. Returns the new state, the tile's weights and the factor for earlier output."""
        tile, request = Fragment(*products.shape), self.request
        logits = products
        if self.scores.plain_factor is None:
            distance = tile.minus_columns(request.position + self.token_and_head()[0] - first_key)
            logits = self.scores.logits(products, None if slopes is None else tile.per_row(slopes), distance)

        masked = first_key + tile.columns > request.end_key(self.first_token)
        if request.hides_early_keys:
            masked |= first_key < request.first_key(self.first_token + self.tokens - 1)
        logits = lax.cond(masked, lambda: self._hide(logits, first_key), lambda: logits)

        peak = jnp.maximum(running.peak, functools.reduce(jnp.maximum, strips_of(logits)).max(axis=1))
        shift, factor = finite(peak), self._factor * LOG2E
        # logit * factor - shift * factor is one instruction, but leaves the rounding error of the second product in
        # the exponent. In the rare rows where that would show in 16 bits, subtract first.
        large = jnp.abs(shift) > 2**10 / factor
        early = jnp.where(large, shift, 0.0)
        logits = lax.cond(any_in_warp(large, ROW_LAYOUT), lambda: logits - tile.per_row(early), lambda: logits)
        weights = jnp.exp2(logits * factor - tile.per_row((shift - early) * factor))
        rescale = jnp.exp2((running.peak - shift) * factor)
        totals = functools.reduce(operator.add, strips_of(weights), running.totals * _STRIP.per_row(rescale))
        return Running(peak, totals), weights, rescale

    def finish(self, running: Running, out: Array, *, takes_sinks: Array | bool = True) -> tuple[Array, Array]:
        """Returns the normalised output and the LSE. Rows past the request's length get 0 and -inf."""
        tile, (token, head) = Fragment(*out.shape), self.token_and_head()
        total = running.totals.sum(axis=1)
        lse, factor = finite(running.peak) * self._factor + jnp.log(total), reciprocal(total)
        if (sinks := self._by_row().sinks) is not None:
            lse, share = join(lse, sinks[head] + jnp.where(takes_sinks, 0.0, -jnp.inf))
            factor *= share
        live = token < self.request.length
        factor = tile.per_row(jnp.where(live, factor, 0.0))
        return jnp.where(factor == 0, 0.0, out * factor), jnp.where(live, lse, -jnp.inf)

    @property
    def _factor(self) -> float:
        return self.scores.plain_factor or 1.0

    def _by_row(self) -> Scores:
        return indexed.with_vector_indexing(self.scores, ROW_LAYOUT)

    def _hide(self, logits: Array, first_key: Array) -> Array:
        # Bounds are taken relative to a thread's own columns, so each strip compares them with a constant.
        token, key = self.token_and_head()[0], _STRIP.column_numbers() + first_key
        first, end = (_STRIP.per_row(bound(token)) - key for bound in (self.request.first_key, self.request.end_key))
        strips = []
        for i, strip in enumerate(strips_of(logits)):
            visible = (end > STRIP * i) & (first <= STRIP * i) if self.request.hides_early_keys else end > STRIP * i
            strips.append(jnp.where(visible, strip, -jnp.inf))
        return jnp.concatenate(strips, axis=1)
