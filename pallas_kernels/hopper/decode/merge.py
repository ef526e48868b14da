"""Ends a decode, by joining the parts of each request that was split.

    lse = log(sum over parts of exp(part's lse))
    out = sum over parts of exp(part's lse - lse) * part's out

A block holds a tile of [some heads, up to 256 columns] of one token, and loads several parts at once.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide, unravel
from pallas_kernels.core.types import Int
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.hopper.decode.splitting import Splitting
from pallas_kernels.portable import merge
from pallas_kernels.portable.split_plan import SplitPlan
from pallas_kernels.problems.attention import Attention, Results

_MANY_PARTS = 16


def _tile_for(dim: int, parts: int) -> tuple[Fragment, int]:
    """Returns a tile for about so many parts, and how many to load at once. Small tiles spread a long merge out."""
    if parts < _MANY_PARTS:
        return Fragment.streaming(dim), 4 if parts <= 4 else 8
    return Fragment.streaming(dim, run=1), min(4 * _MANY_PARTS, parts)


def merge_splits(
    partials: merge.Part, plan: SplitPlan, problem: Attention, splitting: Splitting, results: Any
) -> Results:
    """Writes the first `splitting.tokens` rows of each request that is no longer, unless `decode` has."""
    _, heads, dim = partials.out.shape
    count = problem.queries.count
    tokens = splitting.tokens
    tile, at_once = _tile_for(dim, 8 if splitting.every else pl.cdiv(splitting.extra, count) + splitting.shared)
    share = 8 if problem.queries.is_packed else 2  # tokens of a block. Most packed decodes have one
    grid = count, pl.cdiv(tokens, share), pl.cdiv(heads, tile.rows), pl.cdiv(dim, tile.columns)

    def body(inputs: Any, results: Results, _scratch: None) -> None:
        partials, plan, queries, epilogue = inputs
        request, turn, head_tile, strip = unravel(block_index(), grid)
        head = tile.row_numbers() + head_tile * tile.rows
        column = strip * tile.columns
        start = queries.start(request)
        length = queries.length(request)
        first_row = plan.first_row(request)
        parts = divide(plan.rows[request] - first_row, jnp.maximum(length, 1))
        first = jnp.where(parts == 0, length, 0)
        end = jnp.where(length <= tokens, jnp.minimum(queries.span(request), tokens), 0)

        @pl.loop(jnp.maximum(first, turn * share), jnp.minimum(end, (turn + 1) * share))
        def _(token: Array) -> None:
            def load(part: Int) -> merge.Part:
                return merge.load_part(tile, partials, (first_row + part * length + token, head), column)

            merged = merge.merge_many(tile, jnp.where(token < length, parts, 0), load, at_once)
            merged = merged.spoiled(queries.is_bad(request))
            merge.Outlet(results, epilogue).store(tile, (start + token, head), column, merged.finish(tile.per_row))

    inputs = partials, plan, problem.queries, problem.epilogue
    return launch("merge_splits", body, inputs, results, blocks=math.prod(grid))
