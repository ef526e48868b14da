"""Ends a kernel that splits keys, by joining the parts of each request that has several.

    lse = log(sum over parts of exp(part's lse))
    out = sum over parts of exp(part's lse - lse) * part's out

A *piece* is a tile of [some heads, up to 256 columns] of one token, of which several parts are loaded at once. The
kernel also writes the rows of padding, which have no part.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, split, unravel
from pallas_kernels.core.sizes import are_same, bounds, least
from pallas_kernels.core.types import Int
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable import merge
from pallas_kernels.portable.split_keys import SplitResults
from pallas_kernels.portable.split_plan import SplitPlan
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.segments import Segments


class _Tokens(NamedTuple):
    """The tokens of one request that a block merges."""

    request: Array
    first: Array
    end: Array
    is_bad: Flag


class ShortRequests(NamedTuple):
    """Takes the requests of up to `tokens` queries, and leaves the rows of the others to another kernel."""

    tokens: int

    def places(self, queries: Segments) -> int:
        return queries.count * self._turns(queries)

    def at(self, queries: Segments, place: Array) -> _Tokens:
        request, turn = split(place, self._turns(queries))
        first = turn * self._share(queries)
        end = jnp.where(queries.length(request) <= self.tokens, jnp.minimum(queries.span(request), self.tokens), 0)
        return _Tokens(request, first, jnp.minimum(end, first + self._share(queries)), queries.is_bad(request))

    def _share(self, queries: Segments) -> int:
        """The tokens of a block. Most packed decodes have one."""
        return 8 if queries.is_packed else 2

    def _turns(self, queries: Segments) -> int:
        return pl.cdiv(self.tokens, self._share(queries))


class AllRows:
    """Takes every row, one to a block."""

    def places(self, queries: Segments) -> int:
        return queries.rows

    def at(self, queries: Segments, row: Array) -> _Tokens:
        request = queries.owner(row)
        token = row - queries.start(request)
        return _Tokens(request, token, token + 1, queries.is_bad(queries.holder(row)))


class MergeTiling(NamedTuple):
    tile: Fragment
    expected: int  # parts of a request
    batches: tuple[int, ...]  # of parts that are loaded together. The first that holds those decides the rounding
    most_sharers: int | None = None  # blocks that share a token's pieces. By default each piece has its own
    expects_pairs: bool = False  # a batch that is not full repeats loads, which costs most with two parts


def merge_splits(problem: Attention, made: SplitResults, rows: ShortRequests | AllRows, tiling: MergeTiling) -> Results:
    tile = tiling.tile
    pieces = pl.cdiv(problem.heads, tile.rows), pl.cdiv(problem.value_dim, tile.columns)
    per_token = math.prod(pieces)
    sharers = per_token if tiling.most_sharers is None else least(per_token, tiling.most_sharers)

    def body(inputs: tuple[merge.Part, SplitPlan, Segments, Any], results: Results, _scratch: None) -> None:
        partials, plan, queries, epilogue = inputs
        place, sharer = split(block_index(), sharers)
        request, first, end, is_bad = rows.at(queries, place)
        start = queries.start(request)
        length = queries.length(request)
        first_row = plan.first_row(request)
        all_parts = divide(plan.rows[request] - first_row, jnp.maximum(length, 1))

        def join(token: Array, parts: Array, piece: Array) -> None:
            head_tile, strip = unravel(piece, pieces)
            head = tile.row_numbers() + head_tile * tile.rows
            column = strip * tile.columns

            def load(part: Int) -> merge.Part:
                return merge.load_part(tile, partials, (first_row + part * length + token, head), column)

            def in_batches(batches: tuple[int, ...] = tiling.batches) -> merge.Merged:
                smallest = functools.partial(merge.merge_many, tile, parts, load, batches[0])
                fewest, most = bounds(tiling.expected)
                if len(batches) == 1 or most <= batches[0]:
                    return smallest()
                larger = functools.partial(in_batches, batches[1:])
                is_more = jnp.asarray(tiling.expected) > batches[0]
                return larger() if fewest > batches[0] else lax.cond(is_more, larger, smallest)

            if tiling.expects_pairs:
                merged = lax.cond(parts == 2, lambda: merge.merge_many(tile, 2, load), in_batches)
            else:
                merged = in_batches()
            finished = merged.spoiled(is_bad).finish(tile.per_row)
            merge.Outlet(results, epilogue).store(tile, (start + token, head), column, finished)

        @pl.loop(first, end)
        def _(token: Array) -> None:
            is_live = (token >= 0) & (token < length)
            parts = choose(~is_live, 0, all_parts)
            is_written = is_live & (parts == 0)  # by the request's only part
            if are_same(sharers, per_token):
                pl.when(~is_written)(lambda: join(token, parts, sharer))
            else:
                pl.loop(sharer, choose(is_written, 0, per_token), step=sharers)(lambda i: join(token, parts, i))

    inputs = made.partials, made.plan, problem.queries, problem.epilogue
    return launch("merge_splits", body, inputs, made.results, blocks=rows.places(problem.queries) * sharers)
