"""Converts between float32 and the bytes of float8_e4m3fn, by integer arithmetic, for cards that have no instruction.

A byte is a sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity, and 0x7F is NaN.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.types import F32

_DROPPED = 20  # bits of a float32's mantissa
_REBIAS = (127 - 7) << 3  # the exponents' difference, in its place in the byte
_LEAST_NORMAL = 2.0**-6
_LEAST = 2.0**-9
_LARGEST = 0x7E
_NAN = 0x7F


def decoded(stored: Array) -> Array:
    """Returns the float32 values of int8 bytes."""
    bits = stored.astype(jnp.int32)
    size = bits & _NAN
    normal = lax.bitcast_convert_type((size + _REBIAS) << _DROPPED, F32)
    magnitude = jnp.where(size < 8, size.astype(F32) * _LEAST, jnp.where(size == _NAN, jnp.nan, normal))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(magnitude, jnp.int32) | (bits >> 7 << 31), F32)


def encoded(values: Array) -> Array:
    """Returns int8 bytes for float32 values, rounded to the nearest or even. Larger ones become the largest."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    size = jnp.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    normal = ((size + (2 ** (_DROPPED - 1) - 1) + ((size >> _DROPPED) & 1)) >> _DROPPED) - _REBIAS
    small = lax.bitcast_convert_type(jnp.abs(values) + _LEAST * 2**23, jnp.int32) & 15  # the sum's last bit is `_LEAST`
    magnitude = jnp.where(jnp.abs(values) < _LEAST_NORMAL, small, jnp.minimum(normal, _LARGEST))
    return (jnp.where(values == values, magnitude, _NAN) | (bits >> 31 << 7)).astype(jnp.int8)
