"""Sums the float32 parts of a gradient of k or v, where several blocks have shared the queries of one tile of keys.

    gradient [rows, heads, dim] = sum of parts [parts, rows, heads, dim]

A block takes 16 rows of one head.
"""

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch


def parts_type(gradient: jax.ShapeDtypeStruct, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *gradient.shape), F32)


def sum_parts(parts: Array, gradient: jax.ShapeDtypeStruct) -> Array:
    """Adds them in order, so the bits repeat."""
    count, rows, heads, dim = parts.shape
    tile = Fragment.streaming(dim, rows=16)

    def body(parts: Ref, total: Ref, _scratch: None) -> None:
        block, head = split(block_index(), heads)
        index = tile.row_numbers() + block * tile.rows, head

        def add(part: Array, so_far: Array) -> Array:
            return so_far + indexed.load_rows(parts, (part, *index), tile)

        indexed.store_rows(total, index, lax.fori_loop(0, count, add, tile.full(0.0)), tile)

    return launch("sum_key_parts", body, parts, gradient, blocks=pl.cdiv(rows, tile.rows) * heads)
