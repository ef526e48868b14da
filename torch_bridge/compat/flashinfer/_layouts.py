"""Where FlashInfer's requests lie: their first rows, and their places in its LSE."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn import _arguments as arguments
from pallas_kernels.integers import choose, clamp, search, split
from pallas_kernels.problem import MAX_ROWS
from pallas_kernels.segments import Segments
from pallas_kernels.tabulate import Table

_LAST = 2**31 - 1


def first_rows(name: str, offsets: Array, stride: int, count: int, rows: int) -> Array | Table:
    """Returns [count + 1]. An offset that is not the start of a row becomes -1, which is a bad one."""
    offsets = arguments.integers(name, offsets, (count + 1,), (count,))

    def entry(given: Any, i: Array) -> Array:
        row, rest = split(jnp.maximum(given[i], 0), stride)
        row = choose((given[i] < 0) | (rest != 0), -1, row)
        return choose(i == count, rows, row) if len(offsets) == count else row

    return offsets if stride == 1 and len(offsets) > count else Table((count + 1,), entry, (offsets,))


def without_gaps(lengths: Array) -> Table:
    def entry(given: Any, i: Array) -> Array:
        def add(j: Array, total: Array) -> Array:
            return jnp.minimum(total + choose(i <= j, 0, clamp(given[j], 0, MAX_ROWS)), MAX_ROWS + 1)

        return lax.fori_loop(0, len(lengths), add, i * 0)

    return Table((len(lengths) + 1,), entry, (lengths,))


def factor(natural: bool) -> float:
    return 1.0 if natural else math.log2(math.e)


def padded_lse(lse: Array, queries: Segments, rows: int, natural: bool) -> Table:
    def entry(lse: Any, queries: Segments, request: Array, token: Array, head: Array) -> Array:
        return _read(lse, queries, request, token, head) * factor(natural)

    return Table((queries.count, rows, lse.shape[1]), entry, (lse, queries), jnp.float32)


def lse_at(offsets: Array, step: int, lse: Array, queries: Segments, rows: int, natural: bool) -> Table:
    """Request b starts at element `step` * offsets[b] of [rows, heads]."""
    heads = lse.shape[1]

    def entry(offsets: Any, lse: Any, queries: Segments, row: Array, head: Array) -> Array:
        def start(request: Array) -> Array:
            return choose((offsets[request] < 0) | (offsets[request] > _LAST // step), _LAST, offsets[request] * step)

        if not queries.count:
            return jnp.float32(-jnp.inf)
        request = search(start, queries.count, element := row * heads + head)
        token, head = split(jnp.maximum(element - start(request), 0), heads)
        return _read(lse, queries, request, choose(element < start(request), _LAST, token), head) * factor(natural)

    return Table((rows, heads), entry, (offsets, lse, queries), jnp.float32)


def _read(lse: Any, queries: Segments, request: Array, token: Array, head: Array) -> Array:
    live = token < queries.length(request)
    return jnp.where(live, lse[jnp.where(live, queries.start(request) + token, -1), head], -jnp.inf)
