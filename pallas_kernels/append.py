"""Writes new keys and values into their pages, in place."""

from dataclasses import replace
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import indexed
from pallas_kernels.aliases import Ref
from pallas_kernels.integers import split
from pallas_kernels.keys import PagedKeys
from pallas_kernels.launch import block_index, launch
from pallas_kernels.registers import Fragment
from pallas_kernels.segments import Segments


def append(keys: PagedKeys, k: Array, v: Array, tokens: Segments) -> tuple[Array, Array]:
    """k and v are [rows, heads, dim]. Returns the pages of both."""
    tile = Fragment.streaming(max(k.shape[-1], v.shape[-1]), run=8, max_columns=256, rows=16)

    def body(inputs: Any, pages: tuple[Ref, Ref], _scratch: None) -> None:
        new, (tables, tokens) = inputs[0], indexed.with_vector_indexing(inputs[1], tile.row_layout)
        keys = replace(tables, k=pages[0], v=pages[1])
        row, head = split(tile.row_numbers() + block_index() * tile.rows, keys.heads)
        values = [indexed.load_rows(source, (row, head), tile) for source in new]
        index = keys.index(*keys.destination(tokens, row), head)
        for destination, value in zip(pages, values, strict=True):
            indexed.store_rows(destination, index, value, tile)

    inputs = (k, v), (replace(keys, k=None, v=None), tokens)
    return launch("append", body, inputs, (keys.k, keys.v), blocks=pl.cdiv(tokens.rows * keys.heads, tile.rows))
