"""Where FlashInfer's requests lie: their first rows, and their places in its LSE."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jattn._inputs import arguments
from jattn._inputs.requests import RowOffsets
from pallas_kernels.core.integers import choose, clamp, search
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.segments import Segments, row_at
from pallas_kernels.problems.table import Table


class Starts(NamedTuple):
    """[requests + 1] offsets, which count in `stride` to a row."""

    offsets: Any
    stride: int = 1


def starts(name: str, offsets: Array, stride: int, count: int, rows: int) -> Starts:
    """The last offset may be missing."""
    offsets = arguments.integers(name, offsets, (count + 1,), (count,))
    if offsets.shape[0] > count:
        return Starts(offsets, stride)
    return Starts(Table((count + 1,), lambda given, i: choose(i == count, rows, row_at(given[i], stride)), (offsets,)))


def spans(own: Starts, lengths: Any, sources: Starts | None) -> Any:
    if sources is None:
        return RowOffsets(own.offsets, lengths, None, (own.stride, 1))
    return RowOffsets(own.offsets, lengths, sources.offsets, (own.stride, sources.stride))


def lengths_between(starts: Starts) -> Table:
    def entry(offsets: Any, i: Array) -> Array:
        return row_at(offsets[i + 1], starts.stride) - row_at(offsets[i], starts.stride)

    return Table((starts.offsets.shape[0] - 1,), entry, (starts.offsets,))


def without_gaps(lengths: Array) -> Starts:
    def entry(given: Any, i: Array) -> Array:
        def add(j: Array, total: Array) -> Array:
            return jnp.minimum(total + choose(i <= j, 0, clamp(given[j], 0, MAX_ROWS)), MAX_ROWS + 1)

        return lax.fori_loop(0, lengths.shape[0], add, i * 0)

    return Starts(Table((lengths.shape[0] + 1,), entry, (lengths,)))


def factor(natural: bool) -> float:
    return 1.0 if natural else math.log2(math.e)


def padded_lse(lse: Array, queries: Segments, rows: int, natural: bool) -> Table:
    def entry(lse: Any, queries: Segments, request: Array, token: Array, head: Array) -> Array:
        return _read(lse, queries, request, token, head) * factor(natural)

    return Table((queries.count, rows, lse.shape[1]), entry, (lse, queries), jnp.float32)


def lse_at(starts: Starts, lse: Array, queries: Segments, rows: int, natural: bool) -> Table:
    def entry(offsets: Any, lse: Any, queries: Segments, row: Array, head: Array) -> Array:
        def start(request: Array) -> Array:
            return choose((first := row_at(offsets[request], starts.stride)) < 0, MAX_ROWS, first)

        if not queries.count:
            return jnp.float32(-jnp.inf)
        token = row - start(request := search(start, queries.count, row))
        return _read(lse, queries, request, choose(token < 0, MAX_ROWS, token), head) * factor(natural)

    return Table((rows, lse.shape[1]), entry, (starts.offsets, lse, queries), jnp.float32)


def _read(lse: Any, queries: Segments, request: Array, token: Array, head: Array) -> Array:
    live = token < queries.length(request)
    return jnp.where(live, lse[jnp.where(live, queries.start(request) + token, -1), head], -jnp.inf)
