"""Type aliases, and the type of an array."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, tree

F32 = jnp.float32

type Int = Array | int

type Ref = Any
"""A Pallas reference to memory. Descriptions such as `Segments` hold arrays outside a kernel and refs inside."""


def like(array: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)


def shaped_like[Tree](arrays: Tree, types: Any) -> Tree:
    return tree.map(lambda array, type_: array.reshape(type_.shape), arrays, types)
