"""Questions about a whole array of indices, such as where the first bad offset is.

Inside a kernel each warp answers them for itself, so no other kernel has to run first and warps exchange nothing.
Outside one they are plain reductions. The code that asks is the same for both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.types import Int
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, Fragment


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


@dataclass(frozen=True)
class WarpScan:
    """A `lean` one takes fewer registers and more steps, and keeps its addresses from being hoisted out of a loop."""

    lean: bool = False

    def least[Arrays](self, function: Callable[[Arrays, Array], Array], arrays: Arrays, count: int) -> Array:
        lanes = _lanes(4)
        arrays = indexed.with_vector_indexing(arrays, lanes.column_layout)
        numbers = lanes.column_vector_numbers()

        def advance(chunk: Array, least: Array) -> Array:
            return jnp.minimum(least, function(arrays, numbers + chunk * lanes.columns))

        least = lax.fori_loop(1, pl.cdiv(count, lanes.columns), advance, function(arrays, numbers))
        return intrinsics.uniform(least.min())

    def anywhere[Arrays](
        self, function: Callable[[Arrays, Array], Array], arrays: Arrays, first: Int, end: Int, most: int
    ) -> Array:
        lanes = _lanes(min(4 if self.lean else 8, pl.next_power_of_2(pl.cdiv(most, LANES))))
        arrays = indexed.with_vector_indexing(arrays, lanes.column_layout)

        def in_chunk(chunk: Int) -> Array:
            start = first + chunk * lanes.columns
            numbers = lanes.column_vector_numbers() + (intrinsics.uniform(jnp.int32(start)) if self.lean else start)
            return intrinsics.any_in_warp(function(arrays, numbers) & (numbers < end), lanes.column_layout)

        if most <= lanes.columns:
            return in_chunk(0)
        chunks = divide_up(jnp.maximum(end - first, 0), lanes.columns)
        return lax.fori_loop(0, chunks, lambda chunk, found: found | in_chunk(chunk), chunks < 0)


PLAIN = PlainScan()
IN_WARP = WarpScan()


class Surveyable:
    """A value that has to look over its index arrays before it can answer for a single request."""

    def surveyed(self, scan: Scan) -> Self:
        raise NotImplementedError


def surveyed[Tree](tree: Tree, scan: Scan = PLAIN) -> Tree:
    """Returns a pytree in which every `Surveyable` has done so."""

    def survey(node: Any) -> Any:
        return node.surveyed(scan) if isinstance(node, Surveyable) else node

    return jax.tree.map(survey, tree, is_leaf=lambda node: isinstance(node, Surveyable))


def _lanes(run: int) -> Fragment:
    """Returns a tile whose columns one warp holds, `run` to a thread."""
    return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run)
