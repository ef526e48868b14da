"""The online softmax of one warpgroup's 64 query rows."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import indexed
from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import split
from pallas_kernels.intrinsics import any_in_warp
from pallas_kernels.problem import Request, Results
from pallas_kernels.registers import LOG2E, STRIP, Fragment, add_strips, keep_columns, strips_of
from pallas_kernels.score import Pairs, Scores, finite, normalise
from pallas_kernels.tiles import ROWS

_STRIP = Fragment(ROWS, STRIP)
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

    def pairs(self, tile: Fragment, first_key: Array, slopes: Array | None) -> Pairs:
        def take(ref: Ref, index: tuple[Int, ...]) -> Array:
            return indexed.gather_tile(ref, index, tile, runs=ref.shape[-1] % 2 == 0)

        token, head = self.token_and_head()
        distance = tile.minus_columns(self.request.position + token - first_key)
        indices = self.request.index, tile.per_row(head), tile.per_row(token), tile.plus_columns(first_key)
        return Pairs(*indices, distance, None if slopes is None else tile.per_row(slopes), take)

    def hide(self, values: Array, first_key: Array, fill: float) -> Array:
        """Fills the pairs outside each row's range of keys. Only a tile on the range's edge pays for that."""
        request = self.request
        on_edge = first_key + values.shape[1] > request.end_key(self.first_token)
        if request.hides_early_keys:
            on_edge |= first_key < request.first_key(self.first_token + self.tokens - 1)

        def hidden() -> Array:
            token = self.token_and_head()[0]
            first = request.first_key(token) if request.hides_early_keys else None
            return keep_columns(values, first_key, first, request.end_key(token), fill)

        return lax.cond(on_edge, hidden, lambda: values)

    def absorb(
        self, running: Running, products: Array, first_key: Array, slopes: Array | None
    ) -> tuple[Running, Array, Array]:
        """Takes in one tile of keys. Returns the new state, the tile's weights and the factor for earlier output."""
        tile = Fragment(*products.shape)
        pairs = self.pairs(tile, first_key, slopes)
        logits = products if self.scores.plain_factor else self.scores.logits(products, pairs)
        logits = self.hide(logits, first_key, -jnp.inf)

        peak = jnp.maximum(running.peak, functools.reduce(jnp.maximum, strips_of(logits)).max(axis=1))
        shift, factor = finite(peak), self._factor * LOG2E
        # logit * factor - shift * factor is one instruction, but leaves the rounding error of the second product in
        # the exponent. In the rare rows where that would show in 16 bits, subtract first.
        large = jnp.abs(shift) > 2**10 / factor
        early = jnp.where(large, shift, 0.0)
        logits = lax.cond(any_in_warp(large, ROW_LAYOUT), lambda: logits - tile.per_row(early), lambda: logits)
        weights = jnp.exp2(logits * factor - tile.per_row((shift - early) * factor))
        rescale = jnp.exp2((running.peak - shift) * factor)
        totals = add_strips(running.totals * _STRIP.per_row(rescale), weights)
        return Running(peak, totals), self.scores.drop(weights, pairs), rescale

    def finish(self, running: Running, out: Array, *, takes_sinks: Array | bool = True) -> Results:
        """Normalises the output. Rows past the request's length get 0 and an LSE of -inf."""
        tile, (token, head), sinks = Fragment(*out.shape), self.token_and_head(), self._by_row().sinks
        sink = None if sinks is None else sinks[head] + jnp.where(takes_sinks, 0.0, -jnp.inf)
        factor, lse, remainder = normalise(running.peak * self._factor, running.totals.sum(axis=1), sink)
        live = token < self.request.length
        factor = tile.per_row(jnp.where(live, self.scores.restore(factor), 0.0))
        out = jnp.where(factor == 0, 0.0, out * factor)
        return Results(out, jnp.where(live, lse, -jnp.inf), jnp.where(live, remainder, 0.0))

    @property
    def _factor(self) -> float:
        return self.scores.plain_factor or 1.0

    def _by_row(self) -> Scores:
        return indexed.with_vector_indexing(self.scores, ROW_LAYOUT)
