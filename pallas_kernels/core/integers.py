"""Index arithmetic that works alike on scalars and vectors, inside and outside kernels."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.core.sizes import Size, bit_length, reciprocal, varies
from pallas_kernels.core.types import Int


def divide(a: Int, b: Int) -> Array:
    """Returns a // b for a >= 0. The operator would spend instructions on the sign."""
    dividend = jnp.asarray(a, jnp.int32)
    if not (isinstance(b, Size) and 0 < b < 2**31):
        return lax.div(dividend, jnp.asarray(b, jnp.int32))
    # A GPU divides by way of floats, which is slow and leaves the uniform registers.
    multiplier, shift = (jnp.asarray(x, jnp.int32) for x in reciprocal(b))
    high = (dividend.astype(jnp.int64) * multiplier.astype(jnp.int64) >> 32).astype(jnp.int32)
    return (dividend + high >> shift) - (dividend >> 31)


def divide_up(a: Int, b: Int) -> Array:
    return divide(a + b - 1, b)


def split(a: Int, b: Int) -> tuple[Array, Array]:
    """Returns the quotient and the remainder, for a >= 0."""
    quotient = divide(a, b)
    return quotient, a - quotient * b


def clamp(x: Int, low: Int, high: Int) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def choose(condition: Array | bool, scalar: Int, otherwise: Int) -> Array:
    """`jnp.where` for integers. Given a vector of conditions and then a scalar, Mosaic makes the result unsigned."""
    zeros = 0 * jnp.asarray(condition, jnp.int32) if jnp.ndim(condition) else np.int32(0)
    return jnp.where(condition, scalar + zeros, otherwise)


def search(edge: Callable[[Array], Array], count: int, value: Array) -> Array:
    """Returns the last i in [0, count) with edge(i) <= value, or 0. It is in range even if `edge` is not sorted."""

    def advance(found: Array, step: Int) -> Array:
        probe = jnp.minimum(found + step, count - 1)
        return jnp.where(edge(probe) <= value, probe, found)

    if varies(count):
        first = jnp.int32(1) << jnp.asarray(bit_length(count - 1), jnp.int32) >> 1
        return lax.while_loop(lambda x: x[1] > 0, lambda x: (advance(*x), x[1] >> 1), (value * 0, first))[0]
    return functools.reduce(advance, (1 << bit for bit in reversed(range((count - 1).bit_length()))), value * 0)


def search_from(edge: Callable[[Array], Array], first: Array, width: Array, last: int, value: Array) -> Array:
    """Like `search`, for an answer in [first, first + width] and at most `last`. `width` is a scalar."""

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, width = carry
        half = divide_up(width, 2)
        probe = jnp.minimum(found + half, last)
        return jnp.where(edge(probe) <= value, probe, found), width - half

    found, _ = lax.while_loop(lambda carry: carry[1] > 0, halve, (clamp(first, 0, last), jnp.minimum(width, last)))
    return found


def unravel(number: Array, shape: tuple[int, ...]) -> list[Array]:
    """The index of an element of a row-major array."""
    index = []
    for size in reversed(shape[1:]):
        number, place = split(number, size)
        index.append(place)
    return [number, *reversed(index)]
