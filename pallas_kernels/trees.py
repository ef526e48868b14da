"""Trees of draft tokens, and the paths that are accepted from them. Both backends use the values here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import indexed, intrinsics
from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import choose
from pallas_kernels.launch import block_index, launch
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.segments import Segments

MAX_NODES = 128

type Take = Callable[[Ref, tuple[Int, ...]], Array]
"""Indexes an array, with zeros for indices out of range."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    """mask[b, i, j] says that node j is i or an ancestor of i. A request with fewer nodes uses the first ones."""

    mask: Ref
    earlier: int = field(default=0, metadata={"static": True})  # nodes before the call's own tokens
    depths: Ref | None = None  # [requests, nodes], where positions matter

    @property
    def size(self) -> int:
        return self.mask.shape[1]

    def nodes(self, tokens: Array) -> Array:
        return jnp.minimum(tokens + self.earlier, self.size)

    def allows(self, request: Int, node: Array, other: Array, take: Take) -> Array:
        return take(self.mask, (request, node, other)).astype(F32) != 0

    def lift(self, request: Int, node: Array, take: Take) -> Array:
        """What a node's position differs by from its index. It is 0 before the tree."""
        return jnp.where(node >= 0, take(self.depths, (request, node)) - node, 0)


def with_depths(tree: Tree, tokens: Segments) -> Tree:
    """A node's depth is its row's sum, less 1."""
    tile = Fragment.streaming(MAX_NODES, run=4, max_columns=MAX_NODES, rows=tree.size)

    def body(inputs: tuple[Tree, Segments], depths: Ref, _scratch: None) -> None:
        (tree, tokens), request, node = inputs, block_index(), tile.row_numbers()
        other = jnp.where(tile.column_numbers() < tree.nodes(tokens.length(request)), tile.column_numbers(), -1)
        seen = tree.allows(request, tile.per_row(node), other, lambda ref, i: indexed.gather_tile(ref, i, tile))
        indexed.scatter(depths, (request, node), choose(seen, 1, 0).sum(axis=1) - 1, tile.row_layout)

    result = jax.ShapeDtypeStruct(tree.mask.shape[:2], jnp.int32)
    return replace(tree, depths=launch("tree_depths", body, (tree, tokens), result, blocks=tokens.count))


def path_length(accepted: Ref, request: Array, nodes: Array) -> Array:
    """In a kernel. `accepted` has a count for each chain, or a row that ends at its first entry that is no node."""
    if len(accepted.shape) == 1:
        return jnp.minimum(jnp.maximum(accepted[request], 0), nodes)
    lanes = Fragment.streaming(MAX_NODES, run=4, max_columns=MAX_NODES)
    step = lanes.column_vector_numbers()
    node = indexed.gather(accepted, (request, step), lanes.column_layout)
    return intrinsics.uniform(path_ends(node, step, nodes, accepted.shape[1]).min())


def path_ends(node: Array, step: Array, nodes: Any, steps: int) -> Array:
    """The least of these is a path's length."""
    return jnp.minimum(choose((node >= 0) & (node < nodes), steps, step), steps)
