"""Gathers and scatters in which an index out of range is padding. JAX's own wrap negative ones."""

from typing import Any

from jax import Array


def take(array: Array, index: Any) -> Array:
    """array[index], with zeros for indices out of range, negative ones too."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(array: Array, index: Any, value: Array) -> Array:
    """array[index] = value, dropping indices out of range, negative ones too."""
    return array.at[index].set(value.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def add(array: Array, index: Any, value: Array) -> Array:
    """Like `put`, for array[index] += value."""
    return array.at[index].add(value, mode="drop", wrap_negative_indices=False)
