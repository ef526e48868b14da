"""Joins partial attention results by their log-sum-exps (LSEs).

    lse = log(sum over parts of exp(part's lse))
    out = sum over parts of exp(part's lse - lse) * part's out

A block holds a tile of [4 or more rows, up to 256 columns], and takes in up to 8 parts at once by the online softmax
of Milakov and Gimelshein (2018).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref, shaped_like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.merge import Merged, Part, Parts
from pallas_kernels.problems.quantised import Epilogue

_BATCH = 8  # parts whose loads are in flight together


def merge(_target: Target, parts: Parts) -> tuple[Array, Array]:
    types = parts.result_types()
    parts = parts.flattened()
    rows, dim = parts.flat_result_types()[0].shape
    tile = Fragment.streaming(dim)
    strips = pl.cdiv(dim, tile.columns)

    def body(parts: Parts, results: tuple[Ref, Ref], _scratch: None) -> None:
        outs = parts.outs
        lses = parts.lses
        block, strip = split(block_index(), strips)
        row = tile.row_numbers() + block * tile.rows
        column = strip * tile.columns
        if parts.is_stacked:
            stacked = Part(outs, lses, parts.remainders)
            merged = merge_many(tile, parts.count, lambda i: load_part(tile, stacked, parts.index(i, row), column))
        else:
            loaded = [load_part(tile, Part(out, lse), (row,), column) for out, lse in zip(outs, lses, strict=True)]
            merged = nothing(tile).absorb(loaded, tile.per_row)
        Outlet(results, parts.epilogue).store(tile, (row,), column, merged.finish(tile.per_row))

    made = launch("merge", body, parts, parts.flat_result_types(), blocks=pl.cdiv(rows, tile.rows) * strips)
    return shaped_like(made, types)


def nothing(tile: Fragment) -> Merged:
    return Merged(tile.full(0.0), tile.row_vector(-jnp.inf), tile.row_vector(0.0))


def load_part(tile: Fragment, refs: Part, index: tuple[Any, ...], column: Array) -> Part:
    out = indexed.load_rows(refs.out, index, tile, column)
    return Part(
        out,
        *(None if ref is None else indexed.gather(ref, index, tile.row_layout) for ref in (refs.lse, refs.remainder)),
    )


class Outlet(NamedTuple):
    """Takes finished rows to an output and perhaps an LSE, or if `is_partial` to `partials`, unquantised."""

    results: Any
    epilogue: Epilogue | None = None
    is_partial: Array | bool = False
    partials: Any = None

    def store(self, tile: Fragment, index: tuple[Any, ...], column: Int, part: Part) -> None:
        def read(ref: Ref) -> Array:
            return indexed.load_rows(ref, (split(index[-1], ref.shape[0])[1],), tile, column)

        def store(refs: Any, epilogue: Epilogue | None) -> None:
            out, *vectors = refs
            values = part.out if epilogue is None else epilogue.apply(part.out, out.dtype, read)
            indexed.store_rows(out, index, values, tile, column)
            for ref, vector in zip(vectors, (part.lse, part.remainder), strict=False):
                if ref is not None:
                    pl.when(column == 0)(functools.partial(indexed.scatter, ref, index, vector, tile.row_layout))

        partial = functools.partial(store, self.partials, None)
        final = functools.partial(store, self.results, self.epilogue)
        if isinstance(self.is_partial, bool):
            return partial() if self.is_partial else final()
        lax.cond(self.is_partial, partial, final)


def merge_many(tile: Fragment, count: Int, load: Callable[[Int], Part], at_once: int = _BATCH) -> Merged:
    size = min(count, at_once) if isinstance(count, int) else at_once

    def absorb(batch: Array, merged: Merged) -> Merged:
        parts = []
        for i in range(size):
            part = load(jnp.minimum(batch * size + i, count - 1))
            parts.append(part._replace(lse=jnp.where(tile.row_vector(batch * size + i) < count, part.lse, -jnp.inf)))
        return merged.absorb(parts, tile.per_row)

    return lax.fori_loop(0, divide_up(count, size), absorb, nothing(tile))
