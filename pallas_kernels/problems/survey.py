"""Questions about a whole array of indices, such as where the first bad offset is.

Inside a kernel each warp answers them for itself, so no other kernel has to run first and warps exchange nothing.
Outside one they are plain reductions. The code that asks is the same for both.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.types import Int


class Scan(Protocol):
    """Applies `function(arrays, numbers)` to vectors of numbers, which may go past the end of the range."""

    def least[Arrays](self, function: Callable[[Arrays, Array], Array], arrays: Arrays, count: int) -> Array:
        """Returns the least int32 result for the numbers from 0 on. Those from `count` on must not lower it."""

    def anywhere[Arrays](
        self, function: Callable[[Arrays, Array], Array], arrays: Arrays, first: Int, end: Int, most: int
    ) -> Array:
        """Returns whether the result is true for a number in [first, end), which lies within [0, most)."""


class PlainScan:
    def least[Arrays](self, function: Callable[[Arrays, Array], Array], arrays: Arrays, count: int) -> Array:
        return function(arrays, jnp.arange(count, dtype=jnp.int32)).min()

    def anywhere[Arrays](
        self, function: Callable[[Arrays, Array], Array], arrays: Arrays, first: Int, end: Int, most: int
    ) -> Array:
        numbers = jnp.arange(most, dtype=jnp.int32)
        return (function(arrays, numbers) & (numbers >= first) & (numbers < end)).any()


PLAIN = PlainScan()


class Surveyable:
    """A value that has to look over its index arrays before it can answer for a single request."""

    def surveyed(self, scan: Scan) -> Self:
        raise NotImplementedError


def surveyed[Tree](tree: Tree, scan: Scan = PLAIN) -> Tree:
    """Returns a pytree in which every `Surveyable` has done so."""

    def survey(node: Any) -> Any:
        return node.surveyed(scan) if isinstance(node, Surveyable) else node

    return jax.tree.map(survey, tree, is_leaf=lambda node: isinstance(node, Surveyable))
