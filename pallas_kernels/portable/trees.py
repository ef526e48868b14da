"""Reads a tree's mask: depth[i] = sum(mask[i, :]) - 1, and the ancestor of node i at each depth.

A block holds one request's whole mask, as a tile of [nodes, 128].
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.trees import MAX_NODES, Tree


class Branches(NamedTuple):
    """`nodes[b, i, d]` is node i's ancestor at depth d. Past `depths[b, i]` it holds anything."""

    nodes: Ref
    depths: Ref
    is_leaf: Ref


def with_depths(tree: Tree, tokens: Segments) -> Tree:
    tile = _tile(tree)

    def body(inputs: tuple[Tree, Segments], depths: Ref, _scratch: None) -> None:
        seen = _own_mask(*inputs)
        indexed.scatter(depths, (block_index(), tile.row_numbers()), seen.sum(axis=1) - 1, tile.row_layout)

    result = jax.ShapeDtypeStruct(tree.mask.shape[:2], jnp.int32)
    return replace(tree, depths=launch("tree_depths", body, (tree, tokens), result, blocks=tokens.count))


def branches_of(tree: Tree, tokens: Segments) -> Branches:
    tile = _tile(tree)

    def body(inputs: tuple[Tree, Segments], results: tuple[Ref, Ref], _scratch: None) -> None:
        tree, tokens = inputs
        nodes, is_leaf = results
        request = block_index()
        node = tile.per_row(tile.row_numbers())
        other = tile.column_vector_numbers()
        seen = choose(node >= tokens.length(request), 0, _own_mask(tree, tokens))
        depth = tile.per_column(indexed.gather(tree.depths, (request, other), tile.column_layout))
        indexed.scatter(nodes, (request, node, choose(seen == 0, -1, depth)), tile.per_column(other), tile.layout)
        indexed.scatter(is_leaf, (request, other), choose(seen.sum(axis=0) == 1, 1, 0), tile.column_layout)

    tree = with_depths(tree, tokens)
    types = tuple(jax.ShapeDtypeStruct(tree.mask.shape[:axes], jnp.int32) for axes in (3, 2))
    nodes, is_leaf = launch("tree_branches", body, (tree, tokens), types, blocks=tokens.count)
    return Branches(nodes, tree.depths, is_leaf)


def _tile(tree: Tree) -> Fragment:
    return Fragment.streaming(MAX_NODES, run=4, max_columns=MAX_NODES, rows=tree.size)


def _own_mask(tree: Tree, tokens: Segments) -> Array:
    """Returns the mask of the block's request in zeros and ones, without the columns past its nodes."""
    tile = _tile(tree)
    request = block_index()
    node = tile.per_row(tile.row_numbers())
    other = jnp.where(tile.column_numbers() < tree.nodes(tokens.length(request)), tile.column_numbers(), -1)
    return choose(tree.allows(request, node, other, lambda ref, i: indexed.gather_tile(ref, i, tile)), 1, 0)
