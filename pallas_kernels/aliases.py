"""Type aliases, and the type of an array."""

from typing import Any

from jax import Array, ShapeDtypeStruct

type Int = Array | int

type Ref = Any
"""A Pallas reference to memory. Descriptions such as `Segments` hold arrays outside a kernel and refs inside."""


def like(array: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)
