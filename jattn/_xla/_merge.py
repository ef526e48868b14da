"""Merging partial results."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.merge import Merged, Parts
from pallas_kernels.primitive import Target

_UNROLLED_PARTS = 8


def merge(_: Target, parts: Parts) -> tuple[Array, Array]:
    def per_row(vector: Array) -> Array:
        return vector[:, None]

    rows, dim = parts.result_types()[0].shape
    merged = Merged(jnp.zeros((rows, dim)), jnp.full(rows, -jnp.inf), jnp.zeros(rows))
    if parts.is_stacked and len(parts.outs) > _UNROLLED_PARTS:
        merged, _rest = lax.scan(
            lambda sums, part: (sums.absorb([part], per_row), None), merged, (parts.outs, parts.lses)
        )
    else:
        merged = merged.absorb(list(zip(parts.outs, parts.lses, strict=True)), per_row)
    out, lse = merged.finish(per_row)
    return out.astype(parts.out_dtype), lse
