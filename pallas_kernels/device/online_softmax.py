"""The online softmax of one warpgroup's 64 query rows."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.integers import divide, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, strips
from pallas_kernels.device.fragments import (
    LOG2E,
    ROWS,
    STRIP_TILE,
    Fragment,
    add_strips,
    keep_columns,
    strips_of,
)
from pallas_kernels.device.intrinsics import any_in_warp
from pallas_kernels.device.strips import Strips
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.merge import Part
from pallas_kernels.problems.scores import Pairs, Scores, finite, normalise
from pallas_kernels.problems.tile_lists import Doubts

ROW_LAYOUT = STRIP_TILE.row_layout
_DEEPEST = 24.0  # a tile's maximum counts as at most 2 ** 24 times less weight than the row's, so no sum overflows


class Running(NamedTuple):
    """Each row's largest logit so far, and its sum of weights as one strip, which threads add up only at the end."""

    row_max: Array
    totals: Array
    highest: Array | None = None  # if given, this is the largest logit, and `row_max` is that of the last tile

    @classmethod
    def empty(cls, is_bad: Flag) -> "Running":
        """A bad request starts with totals of NaN, which reach its output and LSE at no cost to the loop."""
        total = 0.0 if is_bad is False else jnp.where(is_bad, jnp.nan, 0.0)
        return cls(STRIP_TILE.row_vector(-jnp.inf), STRIP_TILE.full(total))

    def following_tiles(self) -> "Running":
        """Returns a state under which each tile's weights are relative to its own largest, and not to the row's."""
        return self._replace(highest=self.row_max)

    def plus(self, by_row: Array) -> "Running":
        return self._replace(totals=self.totals + STRIP_TILE.per_row(by_row))


@dataclass(frozen=True)
class QueryRows:
    """Row r is token `first_token + r % tokens` of head `first_head + r // tokens`. All heads share one KV head.

    With a `height` below 64 the rows repeat, and each repeat takes the next keys of a wider tile.
    """

    scores: Scores
    request: Request
    first_token: Int
    first_head: Int
    tokens: int
    height: int = ROWS
    descale: Array | None = None  # of each row's products
    # A row maximum stays until a weight would pass 2 ** slack. That spares rescaling, but rounds the largest weight.
    slack: float = 0.0
    top: int = 0  # the weight of a row maximum is 2 ** top, to use the range of a narrow type

    def token_and_head(self, row: Array | None = None) -> tuple[Array, Array]:
        member, token = split(self.numbers() if row is None else row, self.tokens)
        return self.first_token + token, self.first_head + member

    def numbers(self) -> Array:
        return STRIP_TILE.row_numbers() if self.height == ROWS else split(STRIP_TILE.row_numbers(), self.height)[1]

    def slopes(self) -> Array | None:
        return self._by_row().slope(self.request.index, self.token_and_head()[1])

    def pairs(self, tile: Fragment, first_key: Array, slopes: Array | None) -> Pairs:
        def take(ref: Ref, index: tuple[Int, ...]) -> Array:
            return indexed.gather_tile(ref, index, tile, runs=ref.shape[-1] % 2 == 0)

        token, head = self.token_and_head()
        by_patch = self._strips(first_key, tile.columns).map
        first_key = self._own_first_key(first_key, tile.columns)
        indices = self.request.index, tile.per_row(head), tile.per_row(token), tile.plus_columns(first_key)
        distance = tile.minus_columns(self.request.position + token - first_key)
        if slopes is None:
            return Pairs(*indices, distance, None, take, by_patch)
        return Pairs(*indices, self.request.distances(by_patch, distance), tile.per_row(slopes), take, by_patch)

    def hide(self, values: Array, first_key: Array, fill: float, doubts: Doubts | None = None) -> Array:
        """Fills the pairs that are not visible. Only a tile on a range's edge, or one that a mask touches, pays.

        A list of tiles gives this one's `doubts`.
        """
        request = self.request
        tile = Fragment(*values.shape)
        end_key = first_key + tile.columns * (ROWS // self.height)
        on_edge = doubts.is_on_edge if doubts else request.cuts_keys(self.first_token, self.tokens, first_key, end_key)

        def in_ranges() -> Array:
            token = self.token_and_head()[0]
            origin = self._own_first_key(first_key, tile.columns)
            first = request.first_key(token) if request.hides_early_keys else None
            return keep_columns(values, origin, first, request.end_key(token), fill)

        kept = lax.cond(on_edge, in_ranges, lambda: values)
        touches = [doubts.is_partial] if doubts else [mask.touches(first_key, end_key) for mask in request.masks]
        return strips.masked(lambda: self._strips(first_key, tile.columns), kept, fill, touches)

    def absorb(
        self, running: Running, products: Array, first_key: Array, slopes: Array | None, doubts: Doubts | None = None
    ) -> tuple[Running, Array, Array]:
        """Takes in one tile of keys. Returns the new state, the tile's weights and the factor for earlier output."""
        tile = Fragment(*products.shape)
        pairs = self.pairs(tile, first_key, slopes)
        logits = products
        if not self.scores.plain_factor:
            logits = self.scores.logits(logits if self.descale is None else logits * tile.per_row(self.descale), pairs)
        logits = self.hide(logits, first_key, -jnp.inf, doubts)

        factor = self._factor * LOG2E
        row_max, highest = self._maxima(running, functools.reduce(jnp.maximum, strips_of(logits)).max(axis=1), factor)
        shift = finite(row_max)
        # logit * factor - shift * factor is one instruction, but leaves the rounding error of the second product in
        # the exponent. In the rare rows where that would show in 16 bits, subtract first.
        large = jnp.abs(shift) > 2**10 / factor if self.descale is None else jnp.abs(shift) * factor > 2**10
        early = jnp.where(large, shift, 0.0)
        logits = lax.cond(any_in_warp(large, ROW_LAYOUT), lambda: logits - tile.per_row(early), lambda: logits)
        late = (shift - early) * factor
        weights = jnp.exp2(logits * tile.per_row(factor) - tile.per_row(late - self.top if self.top else late))
        rescale = jnp.exp2((running.row_max - shift) * factor)
        totals = add_strips(running.totals * STRIP_TILE.per_row(rescale), weights)
        return Running(row_max, totals, highest), self.scores.drop(weights, pairs), rescale

    def finish(
        self, running: Running, out: Array, *, takes_sinks: Array | bool = True, tile: Fragment | None = None
    ) -> Part:
        """Normalises the output, whose layout is that of `tile`. Rows past the request's length get 0 and -inf."""
        factor, lse, remainder = self.normaliser(running, takes_sinks)
        return Part(normalised(out, factor, tile or Fragment(*out.shape)), lse, remainder)

    def normaliser(self, running: Running, takes_sinks: Array | bool = True) -> tuple[Array, Array, Array]:
        """Returns each row's factor for `normalised`, its LSE, and that one's remainder."""
        token, head = self.token_and_head()
        sinks = self._by_row().sinks
        sink = None if sinks is None else sinks[head] + jnp.where(takes_sinks, 0.0, -jnp.inf)
        unit = 2.0**-self.top
        factor, lse, remainder = normalise(running.row_max * self._factor, running.totals.sum(axis=1) * unit, sink)
        live = token < self.request.length
        factor = jnp.where(live, self.scores.restore(factor * unit), 0.0)
        return factor, jnp.where(live, lse, -jnp.inf), jnp.where(live, remainder, 0.0)

    def max_logit(self, running: Running) -> Array:
        """Returns each row's largest visible logit, which needs a `slack` of 0. It is NaN wherever the LSE is."""
        is_live = self.token_and_head()[0] < self.request.length
        return jnp.where(is_live, running.row_max * self._factor + running.totals.sum(axis=1) * 0, -jnp.inf)

    @property
    def _factor(self) -> Any:
        """It must be positive: the row maximum is found before it is applied, and 0 times -inf is NaN."""
        if self.descale is None or not self.scores.plain_factor:
            return self.scores.plain_factor or 1.0
        return jnp.where(self.descale >= 0, jnp.maximum(self.descale * self.scores.plain_factor, 2.0**-100), jnp.nan)

    def _maxima(self, running: Running, of_tile: Array, factor: Any) -> tuple[Array, Array | None]:
        """Returns the next `row_max` and `highest`. The factor turns logits into powers of two."""
        if running.highest is not None:
            highest = jnp.maximum(running.highest, of_tile)
            return jnp.maximum(of_tile, highest - _DEEPEST / factor), highest
        row_max = jnp.maximum(running.row_max, of_tile)
        if self.slack:
            row_max = jnp.where((row_max - running.row_max) * factor > self.slack, row_max, running.row_max)
        return row_max, None

    def _own_first_key(self, first_key: Array, columns: int) -> Array:
        return first_key if self.height == ROWS else first_key + divide(STRIP_TILE.row_numbers(), self.height) * columns

    def _strips(self, first_key: Array, columns: int) -> Strips:
        token, head = self.token_and_head()
        return Strips(self.request, head, token, self._own_first_key(first_key, columns), (self.first_token, first_key))

    def _by_row(self) -> Scores:
        return indexed.with_vector_indexing(self.scores, ROW_LAYOUT)


def normalised(out: Array, factor: Array, tile: Fragment) -> Array:
    factor = tile.per_row(factor)
    return jnp.where(factor == 0, 0.0, out * factor)
