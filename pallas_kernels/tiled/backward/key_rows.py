"""The backward pass with keys on the rows of a tile, so that weights feed the next product from registers."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.integers import choose, divide_up, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, strips
from pallas_kernels.device.fragments import ROWS, SQUARE, Fragment, keep_columns
from pallas_kernels.device.launch import block_index
from pallas_kernels.device.strips import Strips
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.backward import Backward, RowTerms, Softmax
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.scores import Pairs
from pallas_kernels.problems.tile_lists import Doubts, TileLists
from pallas_kernels.tiled.backward.dkv_order import QueryOrder, locate, query_order
from pallas_kernels.tiled.backward.key_tiling import KeyTiling
from pallas_kernels.tiled.backward.row_terms import TermTable


class KeyInputs(NamedTuple):
    backward: Backward
    table: TermTable
    lists: TileLists | None
    only: Ref | None  # the one request that this launch serves

    def blocks(self, tiling: KeyTiling) -> int:
        problem = self.backward.problem
        return tiling.parts * tiling.schedule(problem).tasks // (1 if self.only is None else problem.queries.count)

    def work(self, tiling: KeyTiling) -> tuple[Work, Array]:
        """Returns this block's keys, and its part."""
        first_block = 0 if self.only is None else self.only[0] * self.blocks(tiling)
        task, part = split(first_block + block_index(), tiling.parts)
        return locate(tiling.schedule(self.backward.problem), self.lists, task), part


class Place(NamedTuple):
    """A step's queries."""

    token: Array  # the first
    head: Array
    doubts: Doubts | None


@dataclass(frozen=True)
class KeyRows:
    """One warpgroup's 64 keys. A step is one tile of one head's queries."""

    problem: Attention
    tiling: KeyTiling
    request: Request
    work: Work
    part: Array
    order: QueryOrder
    steps: Array
    me: Int  # the warpgroup

    @staticmethod
    def of(
        problem: Attention, lists: TileLists | None, tiling: KeyTiling, work: Work, part: Array, me: Int
    ) -> "KeyRows":
        request = problem.request(work.request)
        order = query_order(problem, request, work, tiling.shape, lists)
        return KeyRows(problem, tiling, request, work, part, order, divide_up(order.total - part, tiling.parts), me)

    @property
    def first_key(self) -> Array:
        return self.work.first_token + self.me * ROWS

    def locate(self, step: Int) -> Place:
        tile, member, doubts = self.order.visit(step * self.tiling.parts + self.part)
        return Place(tile * self.tiling.tokens, self.work.head * self.problem.group + member, doubts)

    def live_tokens(self) -> tuple[Array, Array]:
        """Returns the range of the request's tokens that see any key. The others may hold anything."""
        return self.request.seeing_tokens(0, self.request.key_end)

    def recompute(self, place: Place, products: Array, terms: RowTerms) -> Softmax:
        pairs = self.pairs(Fragment(*products.shape), place)
        softmax = Softmax.recompute(self.problem.scores, pairs, products, terms)
        return softmax._replace(weights=self._hide(softmax.weights, place))

    def finished(self, name: str, sums: Array) -> Array:
        """Returns the gradient of k or of v, given its sums over all steps."""
        scores = self.problem.scores
        return sums * scores.scale[0] if name == "k" else scores.restore(sums)

    def store(self, ref: Ref, gradient: Array) -> None:
        """Stores a gradient from registers, or adds it to pages, which requests may share."""
        tile = Fragment(*gradient.shape)
        keys = self.problem.keys
        work = self.work
        key = tile.row_numbers() + self.first_key
        first, end = self.request.live_keys()
        live = jnp.where((key >= first) & (key < end), key, -1)
        if isinstance(keys, PagedKeys):
            place = indexed.with_vector_indexing(keys, tile.row_layout).find(self.request.index, live)
            indexed.store_rows(ref, keys.index(*place, work.head), gradient, tile, add=True)
            return
        row = jnp.where(key < keys.segments.span(work.request), keys.segments.start(work.request) + key, -1)
        index = (row, work.head) if self.tiling.parts == 1 else (self.part, row, work.head)
        kept = jnp.where(tile.per_row(live) >= 0, gradient, 0.0)
        indexed.store_rows(ref, index, kept, tile, apart=len(index) - 2)

    def are_all_live(self) -> Array:
        first, end = self.request.live_keys()
        return (self.first_key >= first) & (self.first_key + ROWS <= end)

    def pairs(self, tile: Fragment, place: Place) -> Pairs:
        request = self.request
        token, head, _ = place
        key = tile.row_numbers() + self.first_key
        indices = request.index, head, tile.plus_columns(token), tile.per_row(key)
        distance = tile.minus_columns(key - request.position - token)
        slope = self.problem.scores.slope(request.index, head)
        return Pairs(
            *indices,
            distance,
            slope,
            lambda ref, index: indexed.gather_tile(ref, index, tile),
            self._strips(token, head).map,
        )

    def _hide(self, weights: Array, place: Place) -> Array:
        request = self.request
        token, head, doubts = place
        end_token = token + self.tiling.tokens
        on_edge = doubts.is_on_edge if doubts else request.cuts_tokens(self.first_key, ROWS, token, end_token)

        def hidden() -> Array:
            first_live, end_live = request.live_keys()
            key = SQUARE.row_numbers() + self.first_key
            end = choose((key >= first_live) & (key < end_live), request.end_token(key), 0)
            return keep_columns(weights, token, None if request.right is None else request.first_token(key), end, 0.0)

        touches = [doubts.is_partial] if doubts else [True for _ in request.masks]
        return strips.masked(
            lambda: self._strips(token, head), lax.cond(on_edge, hidden, lambda: weights), 0.0, touches
        )

    def _strips(self, token: Array, head: Array) -> Strips:
        key = SQUARE.row_numbers() + self.first_key
        return Strips(self.request, head, key, token, (token, self.first_key), has_keys_on_rows=True)
