"""Rotary embedding: where each token stands, which both backends use, and the kernel that turns rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, split
from pallas_kernels.core.types import Int, Ref, like
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import F32, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.segments import Segments, Token
from pallas_kernels.problems.trees import Take, Tree, with_depths


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """A request's tokens stand at `positions`, or else from its entry of `starts` on, or up to its entry of `ends`."""

    cos: Ref  # [positions, pairs]
    sin: Ref
    interleaved: bool = field(metadata={"static": True})
    positions: Ref | None = None  # one for each row, or for each row of a request
    starts: Ref | None = None
    ends: Ref | None = None
    tree: Tree | None = None
    inverse: bool = field(default=False, metadata={"static": True})

    @property
    def pairs(self) -> int:
        return self.cos.shape[1]

    def position(self, token: Token, row: Array, take: Take) -> Array:
        """It is negative for padding, and past the tables for the tokens of a bad request."""
        request = token.request
        position = token.number
        if self.positions is not None:
            position = self.positions[split(row, self.positions.shape[0])[1]]
        elif self.starts is not None:
            start = self.starts[request if self.starts.shape[0] > 1 else request * 0]
            position += choose(start < 0, MAX_ROWS, jnp.minimum(start, MAX_ROWS))
        elif self.ends is not None:
            end = self.ends[request]  # 0 for an idle request
            position += choose((end != 0) & (end < token.length), MAX_ROWS, jnp.minimum(end, MAX_ROWS) - token.length)
        if self.tree is not None:
            position += self.tree.lift(request, token.number - token.length + self.tree.nodes(token.length), take)
        position = jnp.where(token.is_live, position, -1)
        return position if token.is_bad is False else choose(token.is_bad, MAX_ROWS, position)

    def turn(self, x: Array, partner: Array, cos: Array, sin: Array) -> Array:
        """`partner` is the other channel of each pair, negated for the first."""
        return x * cos - partner * sin if self.inverse else x * cos + partner * sin

    def settle(self, turned: Array, position: Any) -> Array:
        """Padding is zero. A position past the tables has no right value, and must not look like one."""
        return jnp.where(position < 0, 0.0, jnp.where(position < self.cos.shape[0], turned, jnp.nan))


def prepared(rotation: Rotation, tokens: Segments) -> Rotation:
    return rotation if rotation.tree is None else replace(rotation, tree=with_depths(rotation.tree, tokens))


def row_tile(dim: int) -> Fragment:
    return Fragment.streaming(dim, rows=16)


def rotate(rotation: Rotation, x: Array, tokens: Segments) -> Array:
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
