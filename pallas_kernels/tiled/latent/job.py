"""A task of latent attention before and after its loop over the keys."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE, STRIP_TILE
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows, normalised
from pallas_kernels.device.squares import load_squares, store_square
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Results
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.merge import Part
from pallas_kernels.problems.quantised import Descales
from pallas_kernels.tiled.latent.splitting import Task
from pallas_kernels.tiled.memory.quantised_tiles import TOP, unit_for


def product_type(problem: Attention) -> DTypeLike:
    """Returns the type in which the tensor cores take the queries and the cache."""
    return jnp.float16 if problem.keys.is_quantised else problem.keys.k.dtype


@dataclass(frozen=True, kw_only=True)
class _Rows(QueryRows):
    """The heads of one token after another's, from `first_head` of `first_token` on."""

    heads: int

    def token_and_head(self, row: Array | None = None) -> tuple[Array, Array]:
        token, head = split(self.first_head + (self.numbers() if row is None else row), self.heads)
        return self.first_token + token, head


@dataclass(frozen=True)
class LatentJob:
    problem: Attention
    task: Task
    results: Results
    partials: Part

    def is_bad(self) -> Flag:
        """A NaN in one part reaches the rows in the merge, so each part looks at its own pages alone."""
        problem = self.problem
        task = self.task
        first_key, end_key = task.tiles.key_range()
        end_key = jnp.where(task.is_whole, MAX_ROWS, end_key)  # later rows of the request may see more
        return faults.any_of(
            faults.lacks_pages(problem, task.request, first_key, end_key, IN_WARP),
            faults.has_bad_numbers(problem, task.request, IN_WARP),
            problem.queries.is_bad(task.request.index),
        )

    def queries(
        self, dtype: DTypeLike, columns: Sequence[Int] | None = None
    ) -> tuple[list[Array], Array | None, QueryRows]:
        """Returns the panels of the latent part, the rotary part, and the rows with the factor for their products.

        With `columns`, it takes only the latent panels that start there. A panel past the last column is all zeros.
        fp8 dequantises fastest to float16, so bfloat16 queries are scaled into that one's range.
        """
        problem = self.problem
        index = self._index(self.task.request.start, self.task.request.length)

        def places_in(q: Ref | None) -> list[tuple[Ref, Int]]:
            return [] if q is None else [(q, column) for column in range(0, q.shape[-1], PANEL)]

        latent = places_in(problem.q) if columns is None else [(problem.q, column) for column in columns]
        count = len(latent)
        squares = load_squares(latent + places_in(problem.q_rope), index)
        rotary = squares[count:]
        descale = self._descale(Descales.of_products)
        if problem.q.dtype == jnp.bfloat16 != dtype:
            whole = squares if columns is None else load_squares(places_in(problem.q), index) + rotary
            largest = functools.reduce(jnp.maximum, (jnp.abs(x.astype(F32)).max(axis=1) for x in whole))
            inverse = SQUARE.per_row((1 / (unit := unit_for(largest))).astype(jnp.bfloat16))
            squares = [x * inverse for x in squares]
            descale = descale * unit
        squares = [x if x.dtype == dtype else x.astype(F32).astype(dtype) for x in squares]
        rows = replace(self._rows(), top=TOP if problem.keys.is_quantised else 0)
        if not isinstance(descale, float):
            rows = replace(rows, descale=SQUARE.row_vector(1.0) * descale)
        return squares[:count], jnp.concatenate(squares[count:], axis=1) if rotary else None, rows

    def prefetch_queries(self) -> None:
        """Asks the L2 cache for them. The four threads that share a row take a panel each."""
        token, head = map(STRIP_TILE.per_row, self._index(self.task.request.start, self.task.request.length))
        own_column = STRIP_TILE.column_numbers() * (PANEL // STRIP_TILE.run)
        for q in (self.problem.q, self.problem.q_rope):
            for column in range(0, 0 if q is None else q.shape[-1], 4 * PANEL):
                indexed.prefetch(q, (token, head, own_column + column), STRIP_TILE.layout)

    def output_factor(self, normaliser: Array) -> Array:
        return normaliser * self._descale(Descales.of_output)

    def _descale(self, which: Callable[[Descales, Array, Array], Any]) -> Any:
        descales = indexed.with_vector_indexing(self.problem.descales, ROW_LAYOUT)
        return 1.0 if descales is None else which(descales, self.task.request.index, self._rows().token_and_head()[1])

    def _rows(self) -> _Rows:
        heads = self.problem.heads
        token, head = split(self.task.first_row, heads)
        return _Rows(self.problem.scores, self.task.request, token, head, pl.cdiv(ROWS, heads) + 1, heads=heads)

    def _index(self, first: Array, tokens: Array) -> tuple[Array, Array]:
        """Into an array that has so many of the request's tokens, from that row on."""
        token, head = self._rows().token_and_head()
        return jnp.where(token < tokens, first + token, -1), head

    def write(self, sums: Array | None, factor: Array, first_column: Int, vectors: tuple[Array, ...] = ()) -> None:
        """Stores some columns of the output, and the LSE with its remainder if those are given."""
        # Otherwise the indices of the queries are kept for this, in registers that the loop needs.
        anew = replace(self, task=self.task._replace(first_row=intrinsics.uniform(self.task.first_row)))

        request = self.task.request

        def store(refs: Any, first_row: Array, tokens: Array, epilogue: Any) -> None:
            index = anew._index(first_row, tokens)
            for ref, vector in zip((refs.lse, refs.remainder), vectors, strict=False):
                if ref is not None:
                    indexed.scatter(ref, index, vector, ROW_LAYOUT)
            for column in range(0, 0 if sums is None else sums.shape[1], PANEL):
                assert sums is not None
                out = normalised(sums[:, column : column + PANEL], factor, SQUARE)
                out = out if epilogue is None else epilogue.apply(out, refs.out.dtype, None)
                store_square(refs.out, index, out, first_column + column)

        epilogue = self.problem.epilogue
        is_whole = self.task.is_whole
        if isinstance(is_whole, bool):  # no merge follows, which would write the padding
            store(self.results, request.start, request.span, epilogue)
            return
        pl.when(is_whole)(lambda: store(self.results, request.start, request.length, epilogue))
        pl.when(~is_whole)(lambda: store(self.partials, self.task.partial_row, request.length, None))
