"""Rotary position embedding (RoPE; Su et al., 2021). Each pair of channels (a, b) turns by its position's angle:

    a, b = a * cos - b * sin, b * cos + a * sin

A block takes a tile of 16 or more rows, each one head of one token, in strips of up to 256 columns.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide, split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable.trees import with_depths
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments


def prepared(rotation: Rotation, tokens: Segments) -> Rotation:
    return rotation if rotation.tree is None else replace(rotation, tree=with_depths(rotation.tree, tokens))


def row_tile(dim: int) -> Fragment:
    return Fragment.streaming(dim, rows=16)


def rotate(_target: Target, rotation: Rotation, x: Array, tokens: Segments) -> Array:
    """x is [rows, heads, dim]."""

    def body(inputs: tuple[Rotation, Ref, Segments], result: Ref, _scratch: None) -> None:
        rotate_block(*inputs, result, block_index())

    return launch("rotate", body, (prepared(rotation, tokens), x, tokens), like(x), blocks=blocks_for(x))


def blocks_for(x: Any) -> int:
    return pl.cdiv(x.shape[0] * x.shape[1], row_tile(x.shape[2]).rows)


def rotate_block(rotation: Rotation, x: Ref, tokens: Segments, result: Ref, block: Array) -> None:
    tile = row_tile(x.shape[2])
    index = split(tile.row_numbers() + block * tile.rows, x.shape[1])
    for column in range(0, x.shape[2], tile.columns):
        indexed.store_rows(result, index, load_rotated(rotation, x, tokens, index, tile, column), tile, column)


def load_rotated(
    rotation: Rotation, source: Ref, tokens: Segments, index: tuple[Array, Array], tile: Fragment, first_column: int = 0
) -> Array:
    """`indexed.load_rows`, turned in float32."""

    def gather(ref: Ref, index: tuple[Int, ...], column: Array, runs: bool) -> Array:
        return indexed.gather(ref, (*map(tile.per_row, index), column), tile.layout, runs=runs).astype(F32)

    by_row, tokens = indexed.with_vector_indexing((rotation, tokens), tile.row_layout)
    position = by_row.position(tokens.token(index[0]), index[0], lambda ref, i: ref[i])
    pairs = rotation.pairs
    x = indexed.load_rows(source, index, tile, first_column).astype(F32)
    column = tile.column_numbers() + first_column
    if rotation.interleaved and 2 * pairs % tile.run == 0 and tile.run > 1:
        even, odd = intrinsics.deinterleave(x, tile)
        half = tile.halved()
        cos, sin = (
            indexed.load_rows(t, (position,), half, first_column // 2).astype(F32) for t in (rotation.cos, rotation.sin)
        )
        turned = intrinsics.interleave(rotation.turn(even, -odd, cos, sin), rotation.turn(odd, even, cos, sin), tile)
    else:
        step, runs = (1, False) if rotation.interleaved else (pairs, pairs % tile.run == 0)
        is_first = (column & 1) == 0 if rotation.interleaved else column < pairs
        other = jnp.where(is_first, column + step, column - step)
        pair = divide(column, 2) if rotation.interleaved else jnp.minimum(column, other)
        partner = gather(source, index, other, runs)
        cos, sin = (gather(table, (position,), pair, runs) for table in (rotation.cos, rotation.sin))
        turned = rotation.turn(x, jnp.where(is_first, -partner, partner), cos, sin)
    return rotation.settle(jnp.where(column < 2 * pairs, turned, x), tile.per_row(position))
