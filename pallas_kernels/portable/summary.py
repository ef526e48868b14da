"""Looks over the offsets of a large batch once, so that the blocks of the kernels that follow need not.

    summary[j] = min over offsets i of term j of offset i

A block holds a tile of [8 terms, 128 offsets] of one batch. A second launch joins what the blocks have found.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core import sizes
from pallas_kernels.core.integers import choose, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.summary import MOST_WITHOUT_SUMMARY, Summary

_TERMS = len(Summary._fields)
_TILE = Fragment.streaming(128, run=4, rows=_TERMS)
_MOST_BLOCKS = 512  # of one batch. Beyond that, each takes several tiles


def summarised[Operands](operands: Operands) -> Operands:
    """Returns an op's operands with a summary in each large packed batch, and the leader of a large shared prefix."""
    nodes, tree = jax.tree.flatten(operands, is_leaf=lambda node: isinstance(node, Segments))
    large = {i: node for i, node in enumerate(nodes) if _is_large(node) and node.is_packed and node.calls is None}
    if large:
        for i, summary in zip(large, _summaries(list(large.values())), strict=True):
            nodes[i] = replace(nodes[i], summary=summary)
    operands = jax.tree.unflatten(tree, nodes)
    return jax.tree.map(_with_leader, operands, is_leaf=lambda node: isinstance(node, Attention))


def _is_large(node: Any) -> bool:
    return isinstance(node, Segments) and node.count > MOST_WITHOUT_SUMMARY


def _summaries(batches: list[Segments]) -> list[Array]:
    tiles = pl.cdiv(sizes.most(*(tokens.count for tokens in batches)) + 1, _TILE.columns)
    blocks = sizes.least(tiles, _MOST_BLOCKS)
    steps = pl.cdiv(tiles, blocks)

    def summarise(offsets: list[Ref], shares: list[Ref], _scratch: None) -> None:
        batch, block = split(block_index(), blocks)

        def serve(i: int) -> None:
            tokens = replace(bare[i], offsets=offsets[i])

            def take_in(step: Array, least: Array) -> Array:
                return jnp.minimum(least, _terms(tokens, block * steps + step))

            least = lax.fori_loop(1, steps, take_in, _terms(tokens, block * steps))
            _store(shares[i], block, least)

        for i in range(len(batches)):
            pl.when(batch == i)(functools.partial(serve, i))

    def join(shares: list[Ref], summaries: list[Ref], _scratch: None) -> None:
        term = _TILE.per_row(_TILE.row_numbers())
        firsts = range(0, sizes.capped(blocks, _MOST_BLOCKS), _TILE.columns)
        columns = [jnp.minimum(_TILE.column_numbers() + first, blocks - 1) for first in firsts]
        for own, summary in zip(shares, summaries, strict=True):
            loaded = [indexed.gather(own, (term, column), _TILE.layout) for column in columns]
            _store(summary, 0, functools.reduce(jnp.minimum, loaded))

    def types(blocks: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((_TERMS, blocks), jnp.int32) for _ in batches]

    # The kernel gets plain offsets, since `launch` would have each of its blocks survey a `Segments`.
    bare = [Segments(None, None, tokens.count, tokens.rows, strides=tokens.strides) for tokens in batches]
    offsets = [tokens.offsets for tokens in batches]
    shares = launch("summarise", summarise, offsets, types(blocks), blocks=len(batches) * blocks)
    return launch("join_summaries", join, shares, types(1), blocks=1)


def _terms(tokens: Segments, index: Array) -> Array:
    """Returns the tile with that index, in which each row has one of the terms of its offsets."""
    numbers = _TILE.column_vector_numbers() + index * _TILE.columns
    terms = indexed.with_vector_indexing(tokens, _TILE.column_layout).summary_terms(numbers)
    row = _TILE.per_row(_TILE.row_numbers())
    tile = _TILE.per_column(terms[0])
    for i in range(1, _TERMS):
        tile = jnp.where(row == i, _TILE.per_column(terms[i]), tile)
    return tile


def _store(result: Ref, column: Int, tile: Array) -> None:
    indexed.scatter(result, (_TILE.row_numbers(), column), tile.min(axis=1), _TILE.row_layout)


def _with_leader(node: Any) -> Any:
    """If the first row of the table is idle, finding the leader looks over all rows."""
    if not isinstance(node, Attention) or node.keys.shared is None or not _is_large(node.queries):
        return node

    def body(problem: Attention, leader: Ref, _scratch: None) -> None:
        assert isinstance(problem.keys, PagedKeys) and problem.keys.leader is not None
        only_first = choose(_TILE.row_numbers() > 0, -1, _TILE.row_numbers())
        indexed.scatter(leader, (only_first,), _TILE.row_vector(problem.keys.leader), _TILE.row_layout)

    leader = launch("find_leader", body, node, jax.ShapeDtypeStruct((1,), jnp.int32), blocks=1)
    return replace(node, keys=replace(node.keys, leader=leader))
