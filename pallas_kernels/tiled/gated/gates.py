"""A chunk's vectors with an entry for each token: its gates, and the norms of its queries and keys."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_sums
from pallas_kernels.device.fragments import LOG2E, SQUARE, STRIP, Fragment, add_strips
from pallas_kernels.problems.rules import NORM_EPSILON, Rule, safe_decay
from pallas_kernels.tiled.linear.chunks import CHUNK

STEEPEST = 150.0 / LOG2E
"""The decay to which steeper ones are cut. It leaves exactly 0, and sums of 64 stay precise."""

TOKEN_LANES = Fragment.streaming(CHUNK, run=2, max_columns=CHUNK)
"""Each warp holds all of this tile's columns, two to a thread."""


def gate_vector(source: Ref, index: Sequence[Int]) -> Array:
    """Returns source[index] along the columns of `TOKEN_LANES`."""
    return indexed.gather(source, [jnp.broadcast_to(i, CHUNK) for i in index], TOKEN_LANES.column_layout)


def read_decays(rule: Rule, rows: Array, head: Int) -> Array:
    """Returns the decays of those rows as they are stored, for a rule that has none by channel."""
    return rule.read_decay(gate_vector, rows, head)


def spent_in(decays: Array, tokens: Array) -> Array:
    """Returns the running sums, in base 2, of the first so many decays."""
    rates = safe_decay(decays, STEEPEST) * LOG2E
    rates = jnp.where(TOKEN_LANES.column_vector_numbers() < tokens, rates, 0.0)
    return warp_sums.running_sums(rates, TOKEN_LANES.column_layout)


def inverse_norms(panels: Iterable[Array]) -> Array:
    """Returns, along the rows, the factors that normalise a 16-bit tile."""
    squares = Fragment(CHUNK, STRIP).full(0.0)
    for panel in panels:
        values = intrinsics.widened(panel, SQUARE)
        squares = add_strips(squares, values * values)
    return lax.rsqrt(squares.sum(axis=1) + NORM_EPSILON)
