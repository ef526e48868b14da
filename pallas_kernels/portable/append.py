"""Writes new keys and values into their pages, in place, and takes their cotangents out again.

For new token i of request b, whose place among the keys is j = kv_lens[b] - new tokens + i:

    k_pages[table[b, j // page_size], j % page_size] = quantise(rotate(k[i])), and likewise v without the rotation

A block takes a tile of 16 or more rows, each one head of one token. Pages follow PagedAttention (Kwon et al., 2023).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref, like
from pallas_kernels.device import cache_scales, indexed, intrinsics
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable import rotary
from pallas_kernels.problems.appends import NewTokens, row_types
from pallas_kernels.problems.keys import Contents, PagedKeys
from pallas_kernels.problems.quantised import INT4_PAIRS, Coding, pack_int4
from pallas_kernels.problems.segments import Segments


class _Inputs(NamedTuple):
    keys: PagedKeys  # without its contents
    new: NewTokens


class _Outputs(NamedTuple):
    contents: Contents
    q: Ref | None


def append(_target: Target, keys: PagedKeys, new: NewTokens) -> tuple[Contents, Array | None]:
    """Returns the cache's contents and the rotated q, which has blocks of its own."""
    tile, blocks = _tiling(keys, new.tokens)

    def body(inputs: _Inputs, outputs: _Outputs, _scratch: None) -> None:
        keys = inputs.keys.holding(outputs.contents)
        new = inputs.new

        @pl.when(block_index() < blocks)
        def _() -> None:
            index, place, excess = _rows(keys, new.tokens, tile)
            _, head = index
            if new.rotation is None:
                k = indexed.load_rows(new.k, index, tile)
            else:
                k = rotary.load_rotated(new.rotation, new.k, new.tokens, index, tile)
            v = indexed.load_rows(new.v, index, tile)
            k = jnp.where(tile.per_row(excess) > 0, jnp.nan, k)
            for pages, coding, values in ((keys.k, keys.k_coding, k), (keys.v, keys.v_coding, v)):
                if keys.is_quantised:
                    _store_quantised(pages, coding, place, head, values.astype(F32), tile)
                else:
                    indexed.store_rows(pages, place, values, tile)

        if (rotation := new.rotation) is not None:
            own = block_index() - blocks
            pl.when(own >= 0)(lambda: rotary.rotate_block(rotation, new.q, new.tokens, outputs.q, own))

    q_type = None
    q_blocks = 0
    if new.rotation is not None:
        new = replace(new, rotation=rotary.prepared(new.rotation, new.tokens))
        q_type = like(new.q)
        q_blocks = rotary.blocks_for(new.q)
    return launch(
        "append", body, _Inputs(keys.emptied(), new), _Outputs(keys.contents, q_type), blocks=blocks + q_blocks
    )


def extract(_target: Target, keys: PagedKeys, tokens: Segments) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The transpose of a plain `append`. Returns the pages with zeros for the new tokens, and what those held."""
    tile, blocks = _tiling(keys, tokens)

    def body(inputs: tuple[PagedKeys, Segments], outputs: Any, _scratch: None) -> None:
        keys, tokens = inputs
        all_pages, all_rows = outputs
        index, place, _ = _rows(keys.holding(Contents(*all_pages)), tokens, tile)
        for pages, rows in zip(all_pages, all_rows, strict=True):
            indexed.store_rows(rows, index, indexed.load_rows(pages, place, tile), tile)
            indexed.store_rows(pages, place, tile.full(0.0), tile)

    return launch("extract", body, (keys.emptied(), tokens), ((keys.k, keys.v), row_types(keys, tokens)), blocks=blocks)


def _tiling(keys: PagedKeys, tokens: Segments) -> tuple[Fragment, int]:
    tile = rotary.row_tile(max(keys.dims)).covering(max(keys.dims))
    return tile, pl.cdiv(tokens.rows * keys.heads, tile.rows)


def _rows(keys: PagedKeys, tokens: Segments, tile: Fragment) -> tuple[tuple[Array, Array], tuple[Any, ...], Array]:
    """Returns this block's rows, as indices into the new tokens and into the pages, and their `excess`."""
    keys, tokens = indexed.with_vector_indexing((keys, tokens), tile.row_layout)
    row, head = split(tile.row_numbers() + block_index() * tile.rows, keys.heads)
    token = tokens.token(row)
    return (row, head), keys.index(*keys.destination(token), head), keys.excess(token)


def _store_quantised(pages: Ref, coding: Coding, place: Any, head: Array, values: Array, tile: Fragment) -> None:
    if coding.per_token:
        own = Coding.covering(values.min(axis=1), values.max(axis=1), pages.dtype, with_zero=coding.zero is not None)
        jax.tree.map(lambda ref, vector: indexed.scatter(ref, place, vector, tile.row_layout), coding, own)
        stored = own.map(tile.per_row).encode(values, pages.dtype)
    else:
        stored = cache_scales.of_heads(coding, head, tile).encode(values, pages.dtype)
    if pages.dtype == INT4_PAIRS:
        stored = pack_int4(*intrinsics.deinterleave(stored, tile))
        tile = tile.halved()
    indexed.store_rows(pages, place, stored, tile)
