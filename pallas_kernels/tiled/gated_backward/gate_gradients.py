"""Turns the consumers' sums of paths into the gradients of a head's gates, when a token has one decay.

A token's decay is on every path from before it to it or later. The shorter form of that sum, a running sum of
q * d_q - k * d_k, adds and cancels paths that cross no decay at all, and those would drown a steep decay's gradient.

This is a long chain of shuffles, so it is the producer's work. Every warp does the same, on whole vectors.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed, intrinsics, warp_sums
from pallas_kernels.device.fragments import WARPS
from pallas_kernels.tiled.gated.gates import TOKEN_LANES
from pallas_kernels.tiled.gated_backward.layout import Gate, Partial, Shared
from pallas_kernels.tiled.gated_backward.tasks import Gradients, Head
from pallas_kernels.tiled.linear.chunks import CHUNK

_LAYOUT = TOKEN_LANES.column_layout


class Pending(NamedTuple):
    """A head whose tiles have been fetched, and whose gates still lack their gradients."""

    start: Array
    tokens: Array  # 0 if there is no such head
    column: Array
    gate_slot: Array

    @classmethod
    def of(cls, head: Head) -> "Pending":
        return cls(head.task.start, head.task.tokens, head.gate_column, head.gate_slot)

    @classmethod
    def none(cls) -> "Pending":
        return cls(*[jnp.int32(0)] * len(cls._fields))

    def finish(self, shared: Shared, gradients: Gradients) -> None:
        pl.when(self.tokens > 0)(lambda: self._store_gradients(shared, gradients))

    def _store_gradients(self, shared: Shared, gradients: Gradients) -> None:
        def total(which: Partial) -> Array:
            first, *others = (_load(shared.partials.at[i, int(which)]) for i in range(shared.partials.shape[0]))
            return sum(others, first)

        def gate(which: Gate) -> Ref:
            return shared.gates.at[self.gate_slot, int(which)]

        plgpu.barrier_wait(shared.barriers.summed)
        within = sum(_load(shared.columns.at[warp]) for warp in range(WARPS))
        written = total(Partial.WRITTEN)
        strength = _load(shared.partials.at[0, int(Partial.KEY_NORM)])
        d_strength = (within + written + total(Partial.OWN)) * strength
        if gradients.strength is not None:
            strength *= _load(gate(Gate.STRENGTH))
        ending = total(Partial.READ) - within * strength
        crossing = total(Partial.CROSSING)
        plgpu.barrier_arrive(shared.barriers.parted)

        paths = warp_sums.running_sums(ending, _LAYOUT, reverse=True)
        paths += warp_sums.running_sums(written * strength, _LAYOUT, inclusive=False)
        paths += crossing.sum() * jnp.exp2(-gate(Gate.SPENT)[CHUNK - 1])
        token = TOKEN_LANES.column_vector_numbers()
        index = jnp.where(token < self.tokens, token + self.start, -1), self.column
        indexed.scatter(gradients.decay, index, paths * _load(gate(Gate.SLOPE)), _LAYOUT)
        if gradients.strength is not None:
            indexed.scatter(gradients.strength, index, d_strength, _LAYOUT)
        intrinsics.join_warps()  # the gates' slot may now be filled again


def _load(vector: Ref) -> Array:
    return plgpu.load(vector, layout=_LAYOUT, optimized=False)
