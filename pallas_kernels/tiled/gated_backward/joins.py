"""Takes the sums over all key columns, where each task of `chunk_gradients` has had only a part of those.

    d_gate [rows, heads] = sum of the parts' shares
    d_q [rows, heads, dim] = total - q * sum(q * total) / sum(q * q), if q is normalised, and likewise d_k

A block takes 32 rows of one head of a vector's gradient, or 256 or more entries of a gate's.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Ref, like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.rules import NORM_EPSILON


def sum_gate_shares(shares: Array, heads: int, dtype: jnp.dtype) -> Array:
    """`shares` is [rows, heads * parts]."""
    rows, columns = shares.shape
    parts = columns // heads
    tile = Fragment.streaming(32, run=1, rows=8)
    strips = pl.cdiv(heads, tile.columns)

    def body(shares: Ref, gradient: Ref, _scratch: None) -> None:
        block, strip = split(block_index(), strips)
        row = tile.per_row(tile.row_numbers() + block * tile.rows)
        head = tile.column_numbers() + strip * tile.columns
        first, *others = (indexed.gather(shares, (row, head * parts + part), tile.layout) for part in range(parts))
        indexed.scatter(gradient, (row, head), sum(others, first), tile.layout)

    result = jax.ShapeDtypeStruct((rows, heads), dtype)
    return launch("sum_gate_shares", body, shares, result, blocks=pl.cdiv(rows, tile.rows) * strips)


def through_norm(vectors: Ref, totals: Array) -> Array:
    """A normalised vector does not change along itself, so its gradient loses that part."""
    rows, heads, dim = vectors.shape
    tile = Fragment.streaming(dim, rows=32)

    def body(inputs: tuple[Ref, Ref], gradient: Ref, _scratch: None) -> None:
        block, head = split(block_index(), heads)
        index = tile.row_numbers() + block * tile.rows, head
        vector, total = (indexed.load_rows(ref, index, tile).astype(F32) for ref in inputs)
        vector = jnp.where(tile.per_row(jnp.abs(total).sum(axis=1)) == 0, 0.0, vector)  # padding may hold NaN
        along = (vector * total).sum(axis=1) / ((vector * vector).sum(axis=1) + NORM_EPSILON)
        indexed.store_rows(gradient, index, total - vector * tile.per_row(along), tile)

    return launch("through_norm", body, (vectors, totals), like(vectors), blocks=pl.cdiv(rows, tile.rows) * heads)
