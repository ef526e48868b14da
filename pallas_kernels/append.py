"""Writes new keys and values into their pages, in place, and takes their cotangents out again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import indexed
from pallas_kernels.integers import split
from pallas_kernels.keys import PagedKeys
from pallas_kernels.launch import block_index, launch
from pallas_kernels.registers import Fragment
from pallas_kernels.segments import Segments


def append(keys: PagedKeys, k: Array, v: Array, tokens: Segments) -> tuple[Array, Array]:
    """k and v are [rows, heads, dim]. Returns the pages of both."""

    def move(tile: Fragment, new: Any, row: Any, pages: Any, place: Any) -> None:
        values = [indexed.load_rows(source, row, tile) for source in new]
        for destination, value in zip(pages, values, strict=True):
            indexed.store_rows(destination, place, value, tile)

    return _for_new_rows("append", move, keys, tokens, (k, v), None)[0]


def extract(keys: PagedKeys, tokens: Segments) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The transpose of `append`. Returns the pages with zeros for the new tokens, and what those held."""

    def move(tile: Fragment, new: Any, row: Any, pages: Any, place: Any) -> None:
        for source, destination in zip(pages, new, strict=True):
            indexed.store_rows(destination, row, indexed.load_rows(source, place, tile), tile)
            indexed.store_rows(source, place, tile.full(0.0), tile)

    return _for_new_rows("extract", move, keys, tokens, None, row_types(keys, tokens))


def row_types(keys: PagedKeys, tokens: Segments) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((tokens.rows, keys.heads, x.shape[-1]), x.dtype) for x in (keys.k, keys.v))


def _for_new_rows(name: str, move: Callable[..., None], keys: PagedKeys, tokens: Segments, read: Any, made: Any) -> Any:
    tile = Fragment.streaming(max(keys.k.shape[-1], keys.v.shape[-1]), run=8, max_columns=256, rows=16)

    def body(inputs: Any, outputs: Any, _scratch: None) -> None:
        (pages, made), (tables, tokens) = outputs, indexed.with_vector_indexing(inputs[1], tile.row_layout)
        keys = replace(tables, k=pages[0], v=pages[1])
        row, head = split(tile.row_numbers() + block_index() * tile.rows, keys.heads)
        move(tile, inputs[0] or made, (row, head), pages, keys.index(*keys.destination(tokens, row), head))

    inputs = read, (replace(keys, k=None, v=None), tokens)
    return launch(name, body, inputs, ((keys.k, keys.v), made), blocks=pl.cdiv(tokens.rows * keys.heads, tile.rows))
