"""The types and head dims that the kernels take. Each function returns the limit that is broken, or None."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.keys import ContiguousKeys, Keys, LatentKeys
from pallas_kernels.problems.quantised import FP8, per_element
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence

_MAX_HEAD_DIM = 256
_MAX_TAPS = 8
_MAX_LATENT_DIM = 512
_MAX_ROPE_DIM = 128
_LATENT_STEP = 64  # channels, which the latent kernels take at a time
_ROW_BYTES = 16  # that a cache's rows must be multiples of, since a cache is never copied to pad them


def of_attention(problem: Attention) -> str | None:
    score = problem.scores.function
    functions = [("mask", mask) for mask in problem.visibility.masks] + [("score", score)] * (score is not None)
    for name, function in functions:
        if function is not None and (step := function.formula.obstacle) is not None:
            width = " in float64" if step.dtype is not None and step.dtype.name == "float64" else ""
            return f"has no operation {step.name!r}{width} for a pair of a query and a key, and {name} uses it"
    return of_keys(problem.keys, problem.q.dtype)


def of_keys(keys: Keys, dtype: Any) -> str | None:
    """`dtype` is that of the queries or of the new tokens."""
    if isinstance(keys, LatentKeys):
        return _of_type(dtype) or _of_latents(keys)
    if isinstance(keys, ContiguousKeys):
        return _of_type(dtype) or _of_head_dims(keys.dims)
    return _of_type(dtype) or _of_head_dims(keys.dims) or _of_pages(keys)


def of_recurrence(problem: Recurrence) -> str | None:
    return _of_head_dims((problem.k.shape[-1], problem.v.shape[-1]))


def of_linear_backward(backward: LinearBackward) -> str | None:
    return _of_type(backward.problem.k.dtype) or of_recurrence(backward.problem)


def of_convolution(problem: Convolution) -> str | None:
    if problem.width > _MAX_TAPS:
        return f"needs a kernel of width up to {_MAX_TAPS}, got {problem.width}"
    return None


def _of_type(dtype: Any) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16, FP8):
        return f"needs q, k and v in bfloat16 or float16, got {dtype}"
    return None


def _of_head_dims(dims: Sequence[int]) -> str | None:
    if max(dims) > _MAX_HEAD_DIM:
        return f"needs q, k and v with head dims up to {_MAX_HEAD_DIM}, got {max(dims)}"
    return None


def _of_pages(keys: Keys) -> str | None:
    step = _ROW_BYTES // keys.k.dtype.itemsize * per_element(keys.k.dtype)
    for dim in keys.dims:
        if dim % step:
            return f"needs a cache whose head dims are multiples of {step}, got {dim}"
    return None


def _of_latents(keys: LatentKeys) -> str | None:
    rope_dim = keys.k.shape[-1] - keys.latent_dim
    for name, dim, most in (("latent_dim", keys.latent_dim, _MAX_LATENT_DIM), ("rope_dim", rope_dim, _MAX_ROPE_DIM)):
        if dim % _LATENT_STEP or dim > most:
            return f"needs a cache whose {name} is a multiple of {_LATENT_STEP} up to {most}, got {dim}"
    return None
