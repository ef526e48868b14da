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

from pallas_kernels.core import views
from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.types import Int, Ref, shaped_like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import F32, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.quantised import Epilogue
from pallas_kernels.problems.scores import finite, reciprocal

_BATCH = 8  # parts whose loads are in flight together


class Part(NamedTuple):
    """Partial results, as values or as the arrays that hold them.

    The `remainder` is what rounding took from the LSE. Near -1e9 that is all of log(keys), and without it parts of any
    size would weigh the same.
    """

    out: Any
    lse: Any
    remainder: Any = None

    @classmethod
    def types(cls, rows: int, heads: int, dim: int) -> "Part":
        by_row = jax.ShapeDtypeStruct((rows, heads), F32)
        return cls(jax.ShapeDtypeStruct((rows, heads, dim), F32), by_row, by_row)


class Merged(NamedTuple):
    """A running merge. Both backends run this code, each with its own way to repeat a vector along rows."""

    out: Array
    peak: Array
    total: Array

    def absorb(self, parts: Sequence[Part], per_row: Callable[[Array], Array]) -> "Merged":
        peak = functools.reduce(jnp.maximum, (part.lse for part in parts), self.peak)
        rescale = jnp.exp(self.peak - finite(peak))
        out = self.out * per_row(rescale)
        total = self.total * rescale
        for part in parts:
            exponent = part.lse - finite(peak)
            weight = jnp.exp(exponent if part.remainder is None else exponent + part.remainder)
            out += jnp.where(per_row(part.lse) == -jnp.inf, 0.0, part.out.astype(F32)) * per_row(weight)
            total += weight
        return Merged(out, peak, total)

    def spoiled(self, is_bad: Array | bool) -> "Merged":
        """Makes the results NaN if the flag is set."""
        return self if is_bad is False else self._replace(total=self.total + jnp.where(is_bad, jnp.nan, 0.0))

    def finish(self, per_row: Callable[[Array], Array]) -> Part:
        lse = finite(self.peak) + jnp.log(self.total)
        remainder = finite(jnp.log(self.total) - (finite(lse) - finite(self.peak)))
        return Part(self.out * per_row(reciprocal(self.total)), lse, remainder)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts:
    """Arrays [parts, ..., dim] and [parts, ...], or two tuples of arrays without the first axis."""

    outs: Any
    lses: Any
    out_dtype: DTypeLike = field(metadata={"static": True})
    epilogue: Epilogue | None = None  # its heads repeat along the rows
    remainders: Ref | None = None  # of stacked LSEs

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.outs, tuple)

    def result_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        shape = self.outs.shape[1:] if self.is_stacked else self.outs[0].shape
        return jax.ShapeDtypeStruct(shape, self.out_dtype), jax.ShapeDtypeStruct(shape[:-1], F32)

    def flattened(self) -> "Parts":
        """With one axis of rows. Only a backend may take this step, since it could not follow every sharding."""
        out, lse = self.result_types()
        leading = self.outs.shape[:1] if self.is_stacked else ()
        outs = jax.tree.map(lambda x: views.reshape(x, (*leading, lse.size, out.shape[-1])), self.outs)
        lses, remainders = jax.tree.map(lambda x: views.reshape(x, (*leading, lse.size)), (self.lses, self.remainders))
        return replace(self, outs=outs, lses=lses, remainders=remainders)


def merge(parts: Parts) -> tuple[Array, Array]:
    types = parts.result_types()
    parts = parts.flattened()
    rows, dim = parts.result_types()[0].shape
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
            merged = merge_many(tile, outs.shape[0], lambda i: load_part(tile, stacked, (i, row), column))
        else:
            loaded = [load_part(tile, Part(out, lse), (row,), column) for out, lse in zip(outs, lses, strict=True)]
            merged = nothing(tile).absorb(loaded, tile.per_row)
        Outlet(results, parts.epilogue).store(tile, (row,), column, merged.finish(tile.per_row))

    made = launch("merge", body, parts, parts.result_types(), blocks=pl.cdiv(rows, tile.rows) * strips)
    return shaped_like(made, types)


def nothing(tile: Fragment) -> Merged:
    return Merged(tile.full(0.0), tile.row_vector(-jnp.inf), tile.row_vector(0.0))


def load_part(tile: Fragment, refs: Part, index: tuple[Any, ...], column: Array) -> Part:
    out = indexed.load_rows(refs.out, index, tile, column)
    return Part(out, *(None if ref is None else indexed.gather(ref, index, tile.row_layout) for ref in refs[1:]))


class Outlet(NamedTuple):
    """Where finished rows go: to an output and perhaps an LSE, or if `is_partial` to `partials`, unquantised."""

    results: Any
    epilogue: Epilogue | None = None
    is_partial: Array | bool = False
    partials: Any = None

    def store(self, tile: Fragment, index: tuple[Any, ...], column: Int, part: Part) -> None:
        def read(ref: Ref) -> Array:
            return indexed.load_rows(ref, (split(index[-1], ref.shape[0])[1],), tile, column)

        def store(refs: Any, epilogue: Epilogue | None) -> None:
            values = part.out if epilogue is None else epilogue.apply(part.out, refs[0].dtype, read)
            indexed.store_rows(refs[0], index, values, tile, column)
            for ref, vector in zip(refs[1:], part[1:], strict=False):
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
