"""Reads JAX's settings for the precision of float32 products."""

from typing import Any

import jax
from jax import lax

_WITH_TF32 = {"default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32", "tf32_tf32_f32"}


def allows_tf32(precision: Any = None) -> bool:
    """Whether `jnp.matmul` with that `precision` would round float32 operands to TF32 on a GPU."""
    if isinstance(precision, tuple | list):
        return all(map(allows_tf32, precision))
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or "default"
    if isinstance(precision, lax.Precision | lax.DotAlgorithmPreset):
        precision = precision.name
    return isinstance(precision, str) and precision.lower() in _WITH_TF32
