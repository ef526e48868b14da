"""Refs whose shapes hold a `Size`. Mosaic takes only constant shapes, so it gets a placeholder for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.sizes import varies
from pallas_kernels.core.types import Ref

_PLACEHOLDER = 1024  # longer than any copy, and aligned for all


def placeholder(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(_PLACEHOLDER if varies(size) else size for size in array.shape), array.dtype)


def strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns those of a compact array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Sized:
    """A kernel's operand with its true shape. It is no pytree and has no `at`, so code that does not know it fails."""

    memory: Ref  # it has the placeholder's shape
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> Array:
        """Reads one element, which must exist."""
        return self.memory[self._place(index)]

    def __setitem__(self, index: Any, value: Array) -> None:
        self.memory[self._place(index)] = value

    def _place(self, index: Any) -> tuple[Any, ...]:
        """Nothing checks an element's index, so the last one can take it anywhere."""
        index = index if isinstance(index, tuple) else (index,)
        places = [jnp.asarray(i, jnp.int32) for i in index]
        assert len(places) == self.ndim and not any(map(jnp.ndim, places))
        if not varies(*self.shape[1:]):
            return tuple(places)
        if math.prod(self.shape) >= 2**31:
            raise OverflowError(f"an array of shape {self.shape} is too large to be indexed with 32 bits")
        return *[0] * (self.ndim - 1), sum(i * stride for i, stride in zip(places, strides(self.shape), strict=True))


def with_shape(memory: Ref, shape: tuple[int, ...]) -> Ref:
    return Sized(memory, shape) if varies(*shape) else memory


def memory_of(ref: Ref) -> Ref:
    """Returns the ref as Mosaic has it. That is for TMA, which gets the true shape at launch, and for its address."""
    return ref.memory if isinstance(ref, Sized) else ref
