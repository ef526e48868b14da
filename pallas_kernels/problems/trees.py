"""Trees of draft tokens, and the paths that are accepted from them. Both backends use the values here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import Along
from pallas_kernels.core.integers import choose, split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.problems.survey import Scan

MAX_NODES = 128

type Take = Callable[[Ref, tuple[Int, ...]], Array]
"""Indexes an array, with zeros for indices out of range."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    """mask[b, i, j] says that node j is i or an ancestor of i. A request with fewer nodes uses the first ones."""

    mask: Annotated[Ref, Along("b--")]
    earlier: int = field(default=0, metadata={"static": True})  # nodes before the call's own tokens
    depths: Annotated[Ref | None, Along("b-")] = None  # [requests, nodes], where positions matter

    @property
    def size(self) -> int:
        return self.mask.shape[1]

    def nodes(self, tokens: Array) -> Array:
        return jnp.minimum(tokens + self.earlier, self.size)

    def allows(self, request: Int, node: Array, other: Array, take: Take) -> Array:
        return take(self.mask, (request, node, other)).astype(F32) != 0

    def lift(self, request: Int, node: Array, take: Take) -> Array:
        """Returns a node's position less its index. That is 0 before the tree."""
        return jnp.where(node >= 0, take(self.depths, (request, node)) - node, 0)


class Path(NamedTuple):
    """The nodes that one request has accepted."""

    length: Array  # 0 for a bad path
    is_bad: Array


def follow(accepted: Ref, request: Array, nodes: Array, scan: Scan) -> Path:
    """`accepted` has a count for each chain, or a row of nodes that ends at its first negative entry.

    A request with no nodes is idle, whatever it has accepted.
    """
    if len(accepted.shape) == 1:
        length = accepted[request]
        is_bad = (length < 0) | (length > nodes)
    else:
        length = _entries_before_padding(accepted, request, scan)
        is_bad = _has_stray_entry(accepted, request, length, nodes, scan)
    return Path(jnp.where(is_bad, 0, length), is_bad & (nodes > 0))


def _entries_before_padding(accepted: Ref, request: Array, scan: Scan) -> Array:
    steps = accepted.shape[1]

    def end_at(accepted: Ref, step: Array) -> Array:
        node = accepted[request, jnp.minimum(step, steps - 1)]
        return choose(node >= 0, steps, jnp.minimum(step, steps))

    return scan.least(end_at, accepted, steps)


def _has_stray_entry(accepted: Ref, request: Array, length: Array, nodes: Array, scan: Scan) -> Array:
    """Whether the path has an entry that is no node, or has one twice, as a path that is padded with zeros does."""
    steps = accepted.shape[1]

    def is_stray(accepted: Ref, pair: Array) -> Array:
        step, other = split(pair, steps)
        node = accepted[request, jnp.minimum(step, steps - 1)]
        return (node >= nodes) | ((other < step) & (accepted[request, other] == node))

    return scan.anywhere(is_stray, accepted, 0, length * steps, steps * steps)
