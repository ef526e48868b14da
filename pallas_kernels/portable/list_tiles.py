"""Lists the tiles that masks leave to visit, in two launches that take a few microseconds.

`tile_extremes` reduces the masks' operands. A block holds some tiles' entries of each, one tile to a row:

    least [tiles], greatest [tiles] = min and max of operand [tiles, queries or keys], over the other side too

In `list_tiles` a block makes one list. Its lanes classify 32 tiles at a time, and a vote gives each entry its place.
The lists are those of FlexAttention (Dong et al., 2024), but no pair is looked at to make them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, divide_up, split, unravel
from pallas_kernels.core.sizes import most, varies
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.strips import spread_over
from pallas_kernels.problems import tile_kinds
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.intervals import Bounds
from pallas_kernels.problems.pair_functions import Operand
from pallas_kernels.problems.patches import BLOCK, Patch, Side
from pallas_kernels.problems.tile_kinds import Extremes, TileShape
from pallas_kernels.problems.tile_lists import Doubts, Entry, Listing, TileLists

_LANES = Fragment.streaming(LANES, run=1)
_WIDEST_LOAD = 16  # bytes
_LOADS_AT_ONCE = 4


def list_tiles(problem: Attention, shape: TileShape, *, by_key: bool = False) -> TileLists | None:
    """Returns None if the call is to have no lists."""
    listing = Listing.choose(problem, shape, by_key=by_key)
    if listing is None:
        return None
    type_ = listing.type(problem)

    def body(inputs: tuple[Attention, Extremes], lists: Ref, _scratch: None) -> None:
        problem, extremes = inputs
        head, number = split(block_index(), type_.shape[1])
        work = listing.schedule(problem).locate(number)
        request = problem.request(work.request)
        first, end = _range_of_tiles(listing, request, work.first_token)
        tiles = jnp.where(work.exists & (first < end), end - first, 0)
        lane = _LANES.column_vector_numbers()

        def add_chunk(chunk: Array, total: Array) -> Array:
            member, earlier = split(lane + chunk * LANES, lane * 0 + tiles)
            tile = end - 1 - earlier
            own_head = head * listing.members + member
            kind = _classify(problem, extremes, listing, request, own_head, work.first_token, tile)
            doubts = Doubts(~kind.low, _is_on_edge(listing, request, work.first_token, tile))
            entry = Entry(tile * listing.members + member, doubts)
            is_listed = kind.high & (member < listing.members)
            before, count = intrinsics.count_in_warp(is_listed, _LANES.column_layout)
            place = choose(is_listed, 1 + total + before, -1)
            indexed.scatter(lists, (head, number, place), entry.pack(), _LANES.column_layout)
            return total + count

        total = lax.fori_loop(0, divide_up(tiles * listing.members, LANES), add_chunk, number * 0)
        stand_in = Entry(lane * 0, Doubts(lane >= 0, lane >= 0))
        place = choose(lane > choose(total == 0, 1, 0), -1, lane)
        indexed.scatter(lists, (head, number, place), choose(lane == 0, total, stand_in.pack()), _LANES.column_layout)

    inputs = problem, _extremes(problem, shape)
    return TileLists(launch("list_tiles", body, inputs, type_, blocks=math.prod(type_.shape[:2])), listing)


def _range_of_tiles(listing: Listing, request: Request, first_token: Array) -> tuple[Array, Array]:
    """Returns the tiles that lengths, causality and the window leave to a list."""
    end_token = first_token + listing.tokens
    if listing.by_key:
        first, end = request.seeing_tokens(first_token, end_token)
        size = listing.shape.queries
    else:
        first = request.first_key(first_token)
        end = jnp.where(first_token < request.length, request.end_key(jnp.minimum(end_token, request.length) - 1), 0)
        size = listing.shape.keys
    return divide(first, size), divide_up(end, size)


def _is_on_edge(listing: Listing, request: Request, first: Array, tile: Array) -> Array:
    queries, keys = listing.shape
    if listing.by_key:
        return request.cuts_tokens(first + tile * 0, listing.tokens, tile * queries, (tile + 1) * queries)
    return request.cuts_keys(first, listing.tokens, tile * keys, (tile + 1) * keys)


def _classify(
    problem: Attention, extremes: Extremes, listing: Listing, request: Request, head: Array, first: Array, tile: Array
) -> Bounds:
    """Returns whether each lane's tile is full for all owners that share the list, and whether any may see it."""
    shape = listing.shape

    def take(ref: Ref, index: tuple[Int, ...]) -> Array:
        return indexed.gather(ref, list(map(_spread, index)), _LANES.column_layout)

    def of_owner(sharer: Int) -> Bounds:
        query = tile * shape.queries if listing.by_key else first + sharer * shape.queries
        key = first + sharer * shape.keys if listing.by_key else tile * shape.keys
        queries = Side(query, request.source, divide(query, BLOCK))
        keys = Side(key, request.key_row, divide(key, BLOCK))
        corners = Patch(request.index, head, queries, keys, take, _spread)
        return tile_kinds.classify(problem.visibility.masks, extremes, shape, corners)

    def count(sharer: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        kind = of_owner(sharer)
        return counts[0] + choose(kind.low, 0, 1), counts[1] + choose(kind.high, 1, 0)

    if listing.sharers == 1:
        return of_owner(0)
    not_full, seen = lax.fori_loop(0, listing.sharers, count, (tile * 0, tile * 0))
    return Bounds(not_full == 0, seen > 0)


def _spread(value: Any) -> Array:
    return value if jnp.ndim(value) else spread_over((LANES,), _LANES.column_layout, value)


def _extremes(problem: Attention, shape: TileShape) -> Extremes:
    operands = [mask.operands for mask in problem.visibility.masks]
    types = [[shape.extremes_type(operand) for operand in own] for own in operands]
    reduced = [x for own in operands for x in own if shape.extremes_type(x) is not None]
    if not reduced:
        return types

    def body(operands: list[Operand], results: list[Ref], _scratch: None) -> None:
        for operand, result in zip(operands, results, strict=True):
            reduction = _Reduction(operand, shape)
            pl.when(block_index() < reduction.blocks)(lambda: reduction.run(result))  # noqa: B023

    results, tree = jax.tree.flatten(types)
    blocks = most(*(_Reduction(operand, shape).blocks for operand in reduced))
    return jax.tree.unflatten(tree, launch("tile_extremes", body, reduced, results, blocks=blocks))


class _Reduction:
    """The *inner* axis lies along the threads. An array of pairs also has an *outer* one, which they loop over."""

    def __init__(self, operand: Operand, shape: TileShape) -> None:
        assert operand.axes is not None
        self.values = operand.values
        self.spans = [shape.along(axis) if axis in operand.sizes else 1 for axis in operand.axes]
        *self.outer, self.inner = (i for i, span in enumerate(self.spans) if span > 1)
        span = self.spans[self.inner]
        size = self.values.shape[self.inner]
        widest = _WIDEST_LOAD // self.values.dtype.itemsize
        aligned = (1 if size % widest else widest) if varies(size) else math.gcd(size, widest)
        run = max(aligned, span // LANES)
        self.tile = Fragment.streaming(span, run=run, max_columns=span)
        self.runs = self.inner == len(self.spans) - 1 and aligned % self.tile.run == 0
        self.grid = [pl.cdiv(size, span) for size, span in zip(self.values.shape, self.spans, strict=True)]
        self.grid[self.inner] = pl.cdiv(self.grid[self.inner], self.tile.rows)
        self.blocks = math.prod(self.grid)

    def run(self, result: Ref) -> None:
        tile = self.tile
        place = unravel(block_index(), tuple(self.grid))
        place[self.inner] = place[self.inner] * tile.rows + tile.row_numbers()
        size = self.values.shape[self.inner]
        column = tile.per_row(place[self.inner]) * tile.columns + tile.column_numbers()
        # Past the end, the last entries repeat.
        column = jnp.minimum(column, size - tile.run + (column & (tile.run - 1)) if self.runs else size - 1)

        def load(step: Int) -> Bounds:
            index = list(place)
            index[self.inner] = column
            for axis in self.outer:
                index[axis] = jnp.minimum(place[axis] * self.spans[axis] + step, self.values.shape[axis] - 1)
            return tile_kinds.as_bounds(indexed.gather_tile(self.values, index, tile, runs=self.runs), result.dtype)

        def absorb(round_: Array, known: Bounds) -> Bounds:
            for new in [load(round_ * _LOADS_AT_ONCE + i) for i in range(_LOADS_AT_ONCE)]:
                known = Bounds(jnp.minimum(known.low, new.low), jnp.maximum(known.high, new.high))
            return known

        bounds = load(0)
        for axis in self.outer:
            bounds = lax.fori_loop(0, pl.cdiv(self.spans[axis], _LOADS_AT_ONCE), absorb, bounds)
        for end, extreme in enumerate((bounds.low.min(axis=1), bounds.high.max(axis=1))):
            indexed.scatter(result, (end, *place), extreme, tile.row_layout)
