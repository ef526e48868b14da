"""Ends attention over a latent cache, by joining the parts of each request that was split.

    out = sum over parts of exp(part's lse - lse) * part's out, where lse = log(sum of exp(part's lse))

A block takes tiles of [4 heads, 128 columns] of one token.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, split, unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable import merge
from pallas_kernels.portable.split_plan import SplitPlan
from pallas_kernels.problems.attention import Attention, Results

_BLOCKS = 8  # for each multiprocessor. With few tokens, several blocks share each one


def _parts_at_once(target: Target, problem: Attention) -> int:
    """Returns how many parts to load together. That decides the rounding, so a `split_size` fixes it."""
    if problem.split_size is not None:
        return 8
    tasks = problem.queries.count * pl.cdiv(problem.heads, ROWS)
    return min(16, max(4, target.multiprocessors // tasks))


def latent_merge(
    target: Target, problem: Attention, plan: SplitPlan, partials: merge.Part, results: Results
) -> Results:
    """Writes the rows that no task has: those of requests in several parts, and padding."""
    tile = Fragment.streaming(problem.value_dim, run=4)
    at_once = _parts_at_once(target, problem)
    pieces = pl.cdiv(problem.heads, tile.rows), pl.cdiv(problem.value_dim, tile.columns)
    per_token = math.prod(pieces)
    sharers = max(1, min(per_token, _BLOCKS * target.multiprocessors // problem.queries.rows))

    def body(inputs: Any, results: Results, _scratch: None) -> None:
        partials, plan, queries, epilogue = inputs
        row, sharer = split(block_index(), sharers)
        request = queries.owner(row)
        token = row - queries.start(request)
        length = queries.length(request)
        first = plan.first_row(request)
        live = (token >= 0) & (token < length)
        parts = choose(~live, 0, divide(plan.rows[request] - first, jnp.maximum(length, 1)))

        @pl.loop(sharer, choose(live & (parts == 0), 0, per_token), step=sharers)
        def _(piece: Array) -> None:
            head_tile, strip = unravel(piece, pieces)
            head = tile.row_numbers() + head_tile * tile.rows
            column = strip * tile.columns

            def load(part: Int) -> merge.Part:
                return merge.load_part(tile, partials, (first + part * length + token, head), column)

            # A batch that is not full repeats loads, which costs most with the fewest parts.
            merged = lax.cond(
                parts == 2,
                lambda: merge.merge_many(tile, 2, load),
                lambda: merge.merge_many(tile, parts, load, at_once),
            )
            merged = merged.spoiled(queries.is_bad(queries.holder(row)))
            merge.Outlet(results, epilogue).store(tile, (row, head), column, merged.finish(tile.per_row))

    inputs = partials, plan, problem.queries, problem.epilogue
    return launch("latent_merge", body, inputs, results, blocks=problem.queries.rows * sharers)
