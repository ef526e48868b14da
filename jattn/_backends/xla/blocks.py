"""Block sizes, and products of blocks."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.problems.segments import Segments


def tokens_per_block(segments: Segments, most: int) -> int:
    """Follows the mean length, which affects only speed."""
    mean = -(-segments.rows // segments.count)
    return min(most, 1 << (mean - 1).bit_length())


def blocks_at_once(target: Target, blocks: int, elements_per_block: int) -> int:
    """A CPU wants its temporaries in the cache, and a GPU needs more work to be busy."""
    budget = 2**21 if target.platform == "cpu" else 2**25
    return max(1, min(blocks, budget // elements_per_block))


def product(subscripts: str, left: Array, right: Array) -> Array:
    """Sums in float32, and keeps a GPU from rounding float32 operands."""
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def careful_product(subscripts: str, left: Array, right: Array, *, right_axis: int) -> Array:
    """`product` over the last axis of `left`, in quarters for float32: one running sum would lose two of its bits."""
    pieces = min(4, left.shape[-1]) if left.dtype == jnp.float32 else 1
    pairs = zip(jnp.array_split(left, pieces, -1), jnp.array_split(right, pieces, right_axis), strict=True)
    return functools.reduce(jnp.add, (product(subscripts, *pair) for pair in pairs))
