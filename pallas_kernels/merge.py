"""Joins partial attention results by their LSEs: the user's parts, and those of a split decode."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import indexed, strided
from pallas_kernels.aliases import Int, Ref, shaped_like
from pallas_kernels.integers import divide, divide_up, split, unravel
from pallas_kernels.launch import block_index, launch
from pallas_kernels.plan import Plan
from pallas_kernels.problem import Attention
from pallas_kernels.quantised import Epilogue
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.score import finite, reciprocal

_BATCH = 8  # parts whose loads are in flight together
_TOKENS = 8

type Part = tuple[Array, Array]


class Merged(NamedTuple):
    """A running merge. Both backends run this code, each with its own way to repeat a vector along rows."""

    out: Array
    peak: Array
    total: Array

    def absorb(self, parts: Sequence[Part], per_row: Callable[[Array], Array]) -> "Merged":
        peak = functools.reduce(jnp.maximum, (lse for _, lse in parts), self.peak)
        rescale = jnp.exp(self.peak - finite(peak))
        out, total = self.out * per_row(rescale), self.total * rescale
        for part, lse in parts:
            weight = jnp.exp(lse - finite(peak))
            out += jnp.where(per_row(lse) == -jnp.inf, 0.0, part.astype(F32)) * per_row(weight)
            total += weight
        return Merged(out, peak, total)

    def finish(self, per_row: Callable[[Array], Array]) -> Part:
        return self.out * per_row(reciprocal(self.total)), finite(self.peak) + jnp.log(self.total)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts:
    """Arrays [parts, ..., dim] and [parts, ...], or two tuples of arrays without the first axis."""

    outs: Any
    lses: Any
    out_dtype: DTypeLike = field(metadata={"static": True})
    epilogue: Epilogue | None = None  # its heads repeat along the rows

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.outs, tuple)

    def result_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        shape = self.outs.shape[1:] if self.is_stacked else self.outs[0].shape
        return jax.ShapeDtypeStruct(shape, self.out_dtype), jax.ShapeDtypeStruct(shape[:-1], F32)

    def flattened(self) -> "Parts":
        """With one axis of rows. Only a backend may take this step, since it could not follow every sharding."""
        (out, lse), leading = self.result_types(), self.outs.shape[:1] if self.is_stacked else ()
        outs = jax.tree.map(lambda x: strided.reshape(x, (*leading, lse.size, out.shape[-1])), self.outs)
        return replace(
            self, outs=outs, lses=jax.tree.map(lambda x: strided.reshape(x, (*leading, lse.size)), self.lses)
        )


def merge(parts: Parts) -> Part:
    types, parts = parts.result_types(), parts.flattened()
    rows, dim = parts.result_types()[0].shape
    tile = Fragment.streaming(dim)
    strips = pl.cdiv(dim, tile.columns)

    def body(parts: Parts, results: tuple[Ref, Ref], _scratch: None) -> None:
        outs, lses, (block, strip) = parts.outs, parts.lses, split(block_index(), strips)
        row, column = tile.row_numbers() + block * tile.rows, strip * tile.columns
        if parts.is_stacked:
            merged = merge_many(tile, outs.shape[0], lambda i: load_part(tile, outs, lses, (i, row), column))
        else:
            loaded = [load_part(tile, out, lse, (row,), column) for out, lse in zip(outs, lses, strict=True)]
            merged = nothing(tile).absorb(loaded, tile.per_row)
        store_merged(tile, results, (row,), column, merged, parts.epilogue)

    made = launch("merge", body, parts, parts.result_types(), blocks=pl.cdiv(rows, tile.rows) * strips)
    return shaped_like(made, types)


def merge_splits(partials: Part, plan: Plan, problem: Attention, tokens: int, results: Any) -> Any:
    """Writes the first `tokens` rows of each request that has no more live ones than that."""
    _, heads, dim = partials[0].shape
    tile = Fragment.streaming(dim)
    head_tiles, strips = pl.cdiv(heads, tile.rows), pl.cdiv(dim, tile.columns)

    # A few tokens are one block's loop. The nodes of a large tree would make that long.
    grid = problem.queries.count, pl.cdiv(tokens, _TOKENS), head_tiles, strips

    def body(inputs: Any, results: tuple[Ref, Ref | None], _scratch: None) -> None:
        (outs, lses), plan, queries, epilogue = inputs
        request, share, head_tile, strip = unravel(block_index(), grid)
        head, column = tile.row_numbers() + head_tile * tile.rows, strip * tile.columns
        start, length = queries.start(request), queries.length(request)
        first_row = plan.first_row[request]
        parts = divide(plan.first_row[request + 1] - first_row, jnp.maximum(length, 1))
        end = jnp.where(length <= tokens, jnp.minimum(queries.span(request), tokens), 0)

        @pl.loop(share * _TOKENS, jnp.minimum(end, (share + 1) * _TOKENS))
        def _(token: Array) -> None:
            def load(part: Int) -> Part:
                return load_part(tile, outs, lses, (first_row + part * length + token, head), column)

            merged = merge_many(tile, jnp.where(token < length, parts, 0), load)
            store_merged(tile, results, (start + token, head), column, merged, epilogue)

    inputs = partials, plan, problem.queries, problem.epilogue
    return launch("merge_splits", body, inputs, results, blocks=math.prod(grid))


def nothing(tile: Fragment) -> Merged:
    return Merged(tile.full(0.0), tile.row_vector(-jnp.inf), tile.row_vector(0.0))


def load_part(tile: Fragment, outs: Ref, lses: Ref, index: tuple[Any, ...], column: Array) -> Part:
    return indexed.load_rows(outs, index, tile, column), indexed.gather(lses, index, tile.row_layout)


def store_merged(
    tile: Fragment, results: Any, index: tuple[Any, ...], column: Int, merged: Merged, epilogue: Epilogue | None = None
) -> None:
    def read(ref: Ref) -> Array:
        return indexed.load_rows(ref, (split(index[-1], ref.shape[0])[1],), tile, column)

    (out_ref, lse_ref), (out, lse) = results[:2], merged.finish(tile.per_row)
    out = out if epilogue is None else epilogue.apply(out, out_ref.dtype, read)
    indexed.store_rows(out_ref, index, out, tile, column)
    if lse_ref is not None:
        pl.when(column == 0)(lambda: indexed.scatter(lse_ref, index, lse, tile.row_layout))


def merge_many(tile: Fragment, count: Int, load: Callable[[Int], Part], at_once: int = _BATCH) -> Merged:
    size = min(count, at_once) if isinstance(count, int) else at_once

    def absorb(batch: Array, merged: Merged) -> Merged:
        parts = []
        for i in range(size):
            out, lse = load(jnp.minimum(batch * size + i, count - 1))
            parts.append((out, jnp.where(tile.row_vector(batch * size + i) < count, lse, -jnp.inf)))
        return merged.absorb(parts, tile.per_row)

    return lax.fori_loop(0, divide_up(count, size), absorb, nothing(tile))
