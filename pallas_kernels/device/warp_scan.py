"""Lets each warp look over an array of indices by itself, so that warps exchange nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.sizes import bounds, capped
from pallas_kernels.core.types import Int
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, Fragment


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
        lanes = _lanes(pl.next_power_of_2(capped(pl.cdiv(most, LANES), 4 if self.lean else 8)))
        arrays = indexed.with_vector_indexing(arrays, lanes.column_layout)

        def in_chunk(chunk: Int) -> Array:
            start = first + chunk * lanes.columns
            numbers = lanes.column_vector_numbers() + (intrinsics.uniform(jnp.int32(start)) if self.lean else start)
            return intrinsics.any_in_warp(function(arrays, numbers) & (numbers < end), lanes.column_layout)

        if bounds(most).high <= lanes.columns:
            return in_chunk(0)
        chunks = divide_up(jnp.maximum(end - first, 0), lanes.columns)
        return lax.fori_loop(0, chunks, lambda chunk, found: found | in_chunk(chunk), chunks < 0)


def _lanes(run: int) -> Fragment:
    """Returns a tile whose columns one warp holds, `run` to a thread."""
    return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run)


IN_WARP = WarpScan()
