"""Looks over the offsets of a large batch once, so that the blocks of the kernels that follow need not.

    summary[j] = min over offsets i of term j of offset i

A block holds a tile of [8 terms, 256 offsets], and takes about 1,024 offsets. A second launch joins several blocks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.summary import MOST_WITHOUT_SUMMARY, Summary

_TERMS = len(Summary._fields)
_TILE = Fragment.streaming(256, rows=_TERMS)
_STEPS = 4  # of a block, unless there would be more blocks than the second launch takes in one step


def summarised[Operands](operands: Operands) -> Operands:
    """Returns an op's operands with a summary in each large packed batch, and the leader of a large shared prefix."""
    nodes, tree = jax.tree.flatten(operands, is_leaf=lambda node: isinstance(node, Segments))
    large = {i: node for i, node in enumerate(nodes) if _is_large(node) and node.is_packed}
    if large:
        for i, summary in zip(large, _summaries(list(large.values())), strict=True):
            nodes[i] = replace(nodes[i], summary=summary)
    operands = jax.tree.unflatten(tree, nodes)
    return jax.tree.map(_with_leader, operands, is_leaf=lambda node: isinstance(node, Attention))


def _is_large(node: Any) -> bool:
    return isinstance(node, Segments) and node.count > MOST_WITHOUT_SUMMARY


def _summaries(batches: list[Segments]) -> list[Array]:
    chunks = pl.cdiv(max(tokens.count for tokens in batches) + 1, _TILE.columns)
    blocks = min(pl.cdiv(chunks, _STEPS), _TILE.columns)
    steps = pl.cdiv(chunks, blocks)

    def summarise(offsets: list[Ref], results: list[Ref], _scratch: None) -> None:
        for tokens, own, result in zip(bare, offsets, results, strict=True):
            _store_least(result, steps, _terms_of(replace(tokens, offsets=own), steps))

    def join(shares: list[Ref], results: list[Ref], _scratch: None) -> None:
        index = _TILE.per_row(_TILE.row_numbers()), jnp.minimum(_TILE.column_numbers(), blocks - 1)
        for own, result in zip(shares, results, strict=True):
            _store_least(result, 1, lambda _, own=own: indexed.gather(own, index, _TILE.layout))  # type: ignore[misc]

    def types(blocks: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((_TERMS, blocks), jnp.int32) for _ in batches]

    # The kernel gets plain offsets, since `launch` would have each of its blocks survey a `Segments`.
    bare = [Segments(None, None, tokens.count, tokens.rows, strides=tokens.strides) for tokens in batches]
    shares = launch("summarise", summarise, [tokens.offsets for tokens in batches], types(blocks), blocks=blocks)
    return shares if blocks == 1 else launch("join_summaries", join, shares, types(1), blocks=1)


def _terms_of(tokens: Segments, steps: int) -> Callable[[Any], Array]:
    """Returns a function from a step to its tile, in which each row has one of the terms."""
    tokens = indexed.with_vector_indexing(tokens, _TILE.column_layout)
    row = _TILE.per_row(_TILE.row_numbers())

    def tile_at(step: Any) -> Array:
        terms = tokens.summary_terms(_TILE.column_vector_numbers() + (block_index() * steps + step) * _TILE.columns)
        tile = _TILE.per_column(terms[0])
        for i in range(1, _TERMS):
            tile = jnp.where(row == i, _TILE.per_column(terms[i]), tile)
        return tile

    return tile_at


def _store_least(result: Ref, steps: int, tile_at: Callable[[Any], Array]) -> None:
    least = tile_at(0)
    if steps > 1:
        least = lax.fori_loop(1, steps, lambda step, least: jnp.minimum(least, tile_at(step)), least)
    indexed.scatter(result, (_TILE.row_numbers(), block_index()), least.min(axis=1), _TILE.row_layout)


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
