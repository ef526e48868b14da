"""Joins partial attention results by their LSEs."""

import functools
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
from pallas_kernels.integers import divide_up, split
from pallas_kernels.launch import block_index, launch
from pallas_kernels.quantised import Epilogue
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.score import finite, reciprocal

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
        Outlet(results, parts.epilogue).store(tile, (row,), column, *merged.finish(tile.per_row))

    made = launch("merge", body, parts, parts.result_types(), blocks=pl.cdiv(rows, tile.rows) * strips)
    return shaped_like(made, types)


def nothing(tile: Fragment) -> Merged:
    return Merged(tile.full(0.0), tile.row_vector(-jnp.inf), tile.row_vector(0.0))


def load_part(tile: Fragment, outs: Ref, lses: Ref, index: tuple[Any, ...], column: Array) -> Part:
    return indexed.load_rows(outs, index, tile, column), indexed.gather(lses, index, tile.row_layout)


class Outlet(NamedTuple):
    """Where finished rows go: to an output and perhaps an LSE, or if `is_partial` to `partials`, unquantised."""

    results: Any
    epilogue: Epilogue | None = None
    is_partial: Array | bool = False
    partials: Any = None

    def store(self, tile: Fragment, index: tuple[Any, ...], column: Int, out: Array, lse: Array) -> None:
        def read(ref: Ref) -> Array:
            return indexed.load_rows(ref, (split(index[-1], ref.shape[0])[1],), tile, column)

        def store(refs: Any, epilogue: Epilogue | None) -> None:
            values = out if epilogue is None else epilogue.apply(out, refs[0].dtype, read)
            indexed.store_rows(refs[0], index, values, tile, column)
            if refs[1] is not None:
                pl.when(column == 0)(lambda: indexed.scatter(refs[1], index, lse, tile.row_layout))

        partial, final = lambda: store(self.partials, None), lambda: store(self.results, self.epilogue)
        if isinstance(self.is_partial, bool):
            return partial() if self.is_partial else final()
        lax.cond(self.is_partial, partial, final)


def merge_many(tile: Fragment, count: Int, load: Callable[[Int], Part], at_once: int = _BATCH) -> Merged:
    size = min(count, at_once) if isinstance(count, int) else at_once

    def absorb(batch: Array, merged: Merged) -> Merged:
        parts = []
        for i in range(size):
            out, lse = load(jnp.minimum(batch * size + i, count - 1))
            parts.append((out, jnp.where(tile.row_vector(batch * size + i) < count, lse, -jnp.inf)))
        return merged.absorb(parts, tile.per_row)

    return lax.fori_loop(0, divide_up(count, size), absorb, nothing(tile))
