"""Converts rows to or from fp8, and finds the descales that fit them.

    convert:      result = x * descale, or saturate(x / descale)
    fit_descales: descale[request, head] = max(abs(x)) / 448

`convert` takes tiles of 64 rows, each one head of one token. `fit_descales` walks one head in tiles of 32 tokens.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.conversion import Conversion, descale_for
from pallas_kernels.problems.segments import Segments


def convert(_target: Target, conversion: Conversion) -> Array:
    rows, heads, dim = conversion.x.shape
    tile = Fragment.streaming(dim, rows=64)

    def body(conversion: Conversion, result: Ref, _scratch: None) -> None:
        index = split(tile.row_numbers() + block_index() * tile.rows, heads)
        factor = tile.per_row(indexed.with_vector_indexing(conversion, tile.row_layout).factor(*index))
        for column in range(0, dim, tile.columns):
            values = conversion.apply(indexed.load_rows(conversion.x, index, tile, column), factor)
            indexed.store_rows(result, index, values, tile, column)

    return launch("convert", body, conversion, conversion.result_type(), blocks=pl.cdiv(rows * heads, tile.rows))


def fit_descales(_target: Target, x: Array, tokens: Segments) -> Array:
    """Returns [requests, heads], each from one block."""
    _, heads, dim = x.shape
    tile = Fragment.streaming(dim, rows=32)

    def body(inputs: tuple[Ref, Segments], result: Ref, _scratch: None) -> None:
        x, tokens = inputs
        request, head = split(block_index(), heads)
        start = tokens.start(request)
        length = tokens.length(request)

        def take_in(step: Array, largest: Array) -> Array:
            token = tile.row_numbers() + step * tile.rows
            for column in range(0, dim, tile.columns):
                values = indexed.load_rows(x, (jnp.where(token < length, start + token, -1), head), tile, column)
                largest = jnp.maximum(largest, jnp.abs(values.astype(F32)))
            return largest

        largest = lax.fori_loop(0, divide_up(length, tile.rows), take_in, tile.full(0.0)).max(axis=1).max()
        only_first = jnp.where(tile.row_numbers() == 0, tile.row_numbers() + head, -1)
        indexed.scatter(result, (request, only_first), descale_for(tile.row_vector(largest)), tile.row_layout)

    result = jax.ShapeDtypeStruct((tokens.count, heads), F32)
    return launch("fit_descales", body, (x, tokens), result, blocks=tokens.count * heads)
