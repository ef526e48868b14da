"""Finds the depths of a tree's nodes: depth[i] = sum(mask[i, :]) - 1.

A block holds one request's whole mask, as a tile of [nodes, 128].
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.trees import MAX_NODES, Tree


def with_depths(tree: Tree, tokens: Segments) -> Tree:
    tile = Fragment.streaming(MAX_NODES, run=4, max_columns=MAX_NODES, rows=tree.size)

    def body(inputs: tuple[Tree, Segments], depths: Ref, _scratch: None) -> None:
        tree, tokens = inputs
        request = block_index()
        node = tile.row_numbers()
        other = jnp.where(tile.column_numbers() < tree.nodes(tokens.length(request)), tile.column_numbers(), -1)
        seen = tree.allows(request, tile.per_row(node), other, lambda ref, i: indexed.gather_tile(ref, i, tile))
        indexed.scatter(depths, (request, node), choose(seen, 1, 0).sum(axis=1) - 1, tile.row_layout)

    result = jax.ShapeDtypeStruct(tree.mask.shape[:2], jnp.int32)
    return replace(tree, depths=launch("tree_depths", body, (tree, tokens), result, blocks=tokens.count))
