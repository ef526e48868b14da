"""Joins the offsets of many packed calls under `vmap` into those of one call."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.problems.mapped_offsets import Joined, MappedOffsets, start_and_length
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed


def join_offsets(_: Target, batches: list[MappedOffsets]) -> list[Joined]:
    return list(map(_joined, batches))


def _joined(mapped: MappedOffsets) -> Joined:
    if mapped.offsets.ndim > 2:
        return jax.vmap(_joined)(mapped)

    def of_call(offsets: Array, lengths: Array | None) -> tuple[Array, Array]:
        tokens = surveyed(Segments(offsets, lengths, mapped.count, mapped.rows))
        return start_and_length(tokens, jnp.arange(-1, mapped.count + 1))

    starts, lengths = jax.vmap(of_call)(mapped.offsets, mapped.lengths)
    starts += jnp.arange(mapped.calls)[:, None] * mapped.rows
    return Joined(jnp.append(starts, mapped.calls * mapped.rows), lengths.ravel())
