"""Joins partial attention results by their LSEs: the user's parts, and those of a split decode."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import indexed
from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import divide_up, split
from pallas_kernels.launch import block_index, launch
from pallas_kernels.plan import Plan
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.score import finite, reciprocal
from pallas_kernels.segments import Segments

_BATCH = 8  # parts whose loads are in flight together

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
    """Arrays [parts, rows, dim] and [parts, rows], or two tuples of arrays without the first axis."""

    outs: Any
    lses: Any
    out_dtype: DTypeLike = field(metadata={"static": True})

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.outs, tuple)

    def result_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        rows, dim = (self.outs if self.is_stacked else self.outs[0]).shape[-2:]
        return jax.ShapeDtypeStruct((rows, dim), self.out_dtype), jax.ShapeDtypeStruct((rows,), F32)


def merge(parts: Parts) -> Part:
    rows, dim = parts.result_types()[0].shape
    tile = row_tile(dim)
    strips = pl.cdiv(dim, tile.columns)

    def body(parts: Parts, results: tuple[Ref, Ref], _scratch: None) -> None:
        outs, lses, (block, strip) = parts.outs, parts.lses, split(block_index(), strips)
        row, column = tile.row_numbers() + block * tile.rows, strip * tile.columns
        if parts.is_stacked:
            merged = _merge_many(tile, outs.shape[0], lambda i: _load(tile, outs, lses, (i, row), column))
        else:
            loaded = [_load(tile, out, lse, (row,), column) for out, lse in zip(outs, lses, strict=True)]
            merged = _nothing(tile).absorb(loaded, tile.per_row)
        _store(tile, results, (row,), column, merged)

    return launch("merge", body, parts, parts.result_types(), blocks=pl.cdiv(rows, tile.rows) * strips)


def merge_splits(partials: Part, plan: Plan, queries: Segments, tokens: int, results: Any) -> Any:
    """Writes the first `tokens` rows of each request that has no more live ones than that."""
    _, heads, dim = partials[0].shape
    tile = row_tile(dim)
    head_tiles, strips = pl.cdiv(heads, tile.rows), pl.cdiv(dim, tile.columns)

    def body(inputs: tuple[Any, Plan, Segments], results: tuple[Ref, Ref | None], _scratch: None) -> None:
        (outs, lses), plan, queries = inputs
        block, strip = split(block_index(), strips)
        request, head_tile = split(block, head_tiles)
        head, column = tile.row_numbers() + head_tile * tile.rows, strip * tile.columns
        start, length = queries.start(request), queries.length(request)
        first_row, parts = plan.first_row[request], plan.first_part[request + 1] - plan.first_part[request]

        @pl.loop(0, jnp.where(length <= tokens, jnp.minimum(queries.span(request), tokens), 0))
        def _(token: Array) -> None:
            def load(part: Int) -> Part:
                return _load(tile, outs, lses, (first_row + part * length + token, head), column)

            merged = _merge_many(tile, jnp.where(token < length, parts, 0), load)
            _store(tile, results, (start + token, head), column, merged)

    return launch("merge_splits", body, (partials, plan, queries), results, blocks=queries.count * head_tiles * strips)


def row_tile(dim: int) -> Fragment:
    return Fragment.streaming(dim, run=8, max_columns=256)


def _nothing(tile: Fragment) -> Merged:
    return Merged(tile.full(0.0), tile.row_vector(-jnp.inf), tile.row_vector(0.0))


def _load(tile: Fragment, outs: Ref, lses: Ref, index: tuple[Any, ...], column: Array) -> Part:
    return indexed.load_rows(outs, index, tile, column), indexed.gather(lses, index, tile.row_layout)


def _store(tile: Fragment, results: Any, index: tuple[Any, ...], column: Array, merged: Merged) -> None:
    (out_ref, lse_ref), (out, lse) = results[:2], merged.finish(tile.per_row)
    indexed.store_rows(out_ref, index, out, tile, column)
    if lse_ref is not None:
        pl.when(column == 0)(lambda: indexed.scatter(lse_ref, index, lse, tile.row_layout))


def _merge_many(tile: Fragment, count: Int, load: Callable[[Int], Part]) -> Merged:
    size = min(count, _BATCH) if isinstance(count, int) else _BATCH

    def absorb(batch: Array, merged: Merged) -> Merged:
        parts = []
        for i in range(size):
            out, lse = load(jnp.minimum(batch * size + i, count - 1))
            parts.append((out, jnp.where(tile.row_vector(batch * size + i) < count, lse, -jnp.inf)))
        return merged.absorb(parts, tile.per_row)

    return lax.fori_loop(0, divide_up(count, size), absorb, _nothing(tile))
