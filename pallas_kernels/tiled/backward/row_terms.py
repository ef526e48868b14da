"""The first kernel of the backward pass. It computes what a pair needs to know about the rest of its query's row.

    delta = sum(out * d_out) - d_lse

A block takes one step's tokens of one head, in tiles of [32, up to 256]. It stores delta beside the LSE, laid out so
that one copy fetches a step's terms.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import OF_TERMS, Backward, Gradients, RowTerms
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import Segments

_ROWS_AT_ONCE = 32


class QuerySums(Protocol):
    """The float32 sums to which all blocks of the fast pass add their shares of q's gradient, in a machine's layout."""

    def clear(self, head: Array, first_row: Array, count: Array, most: int) -> None:
        """Zeroes `count` rows, but no more than `most`."""

    def finish(self, problem: Attention) -> Array:
        """Returns the gradient of q."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TermTable:
    """`RowTerms` as [heads, terms, columns]. Each request has whole tiles of `tokens` columns to itself."""

    values: Ref
    tokens: int = field(metadata={"static": True})

    @property
    def terms(self) -> int:
        return self.values.shape[1]

    def first_column(self, queries: Segments, request: Array) -> Array:
        return TileSchedule(queries, self.tokens).first_task(request) * self.tokens

    def of_rows(self, queries: Segments, rows: QueryRows, tile: Fragment) -> RowTerms:
        """Loads each row's terms, repeated along that row of a tile. Past the request's length they mean nothing."""
        token, head = rows.token_and_head()
        column = self.first_column(queries, rows.request.index) + token
        vectors = (indexed.gather(self.values, (head, i, column), ROW_LAYOUT) for i in range(self.terms))
        return RowTerms(*map(tile.per_row, vectors))


def row_terms(backward: Backward, tokens: int, sums: QuerySums | None) -> tuple[TermTable, QuerySums | None, Gradients]:
    """Returns the terms, zeroed `sums` if given their types, and the rows' shares of `OF_TERMS`."""
    problem = backward.problem
    tile = Fragment.streaming(max(problem.value_dim, 32), rows=_ROWS_AT_ONCE)

    def schedule(queries: Segments) -> TileSchedule:
        return TileSchedule(queries, tokens, problem.heads, problem.heads)

    def body(backward: Backward, outputs: tuple[TermTable, QuerySums | None, Any], _scratch: None) -> None:
        table, sums, gradients = outputs
        queries = backward.problem.queries
        number, head, first_token, exists = schedule(queries).locate(block_index())
        start = queries.start(number)
        span = queries.span(number)
        length = queries.length(number)

        def serve(first_token: Array) -> None:
            token = tile.row_numbers() + first_token
            live, owned = (jnp.where(token < end, start + token, -1) for end in (length, span))
            sources = backward.results.out, backward.d_out
            columns = range(0, problem.value_dim, tile.columns)
            pieces = [[indexed.load_rows(x, (live, head), tile, column) for x in sources] for column in columns]
            vectors = backward.results.lse, backward.results.remainder, backward.d_lse
            lse, remainder, d_lse = jax.tree.map(lambda x: indexed.gather(x, (live, head), tile.row_layout), vectors)
            products = functools.reduce(jnp.add, (out.astype(F32) * d_out.astype(F32) for out, d_out in pieces))
            terms = RowTerms.of(live >= 0, products.sum(axis=1), lse, remainder, d_lse)
            for i, term in enumerate(jax.tree.leaves(terms)):
                column = table.first_column(queries, number) + token
                indexed.scatter(table.values, (head, i, column), term, tile.row_layout)
            for name, ref in gradients.items():
                share = terms.share(name, backward.problem.scores.sinks, head)
                indexed.scatter(ref, (owned, head), share, tile.row_layout)
            if sums is not None:
                sums.clear(head, start + first_token, span - first_token, tile.rows)

        pl.when(exists)(lambda: pl.loop(first_token, first_token + tokens, step=tile.rows)(serve))

    shape = problem.heads, 2 + problem.return_remainder, TileSchedule(problem.queries, tokens).tasks * tokens
    table = TermTable(jax.ShapeDtypeStruct(shape, F32), tokens)
    outputs = table, sums, backward.gradient_types(OF_TERMS)
    return launch("row_terms", body, backward, outputs, blocks=schedule(problem.queries).tasks)
