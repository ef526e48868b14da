"""The types and head dims that the kernels take. Each function returns the limit that is broken, or None."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jattn._backends.family import Call
from pallas_kernels.core.target import SHARED_BYTES, Target
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.keys import ContiguousKeys, Keys, LatentKeys
from pallas_kernels.problems.quantised import FP8, per_element
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence
from pallas_kernels.problems.rules import HeadDecay

_MAX_HEAD_DIM = 256
_MAX_NARROW_DIM = 128  # that fits in the shared memory of every card, in any type and scan
_WIDE_KEYS_BYTES = SHARED_BYTES["8.0"]  # of shared memory, in which every scan fits at every head dim
_MAX_TAPS = 8
_MAX_LATENT_DIM = 512
_MAX_ROPE_DIM = 128
_LATENT_STEP = 64  # channels, which the latent kernels take at a time
_ROW_BYTES = 16  # that a cache's rows must be multiples of, since a cache is never copied to pad them


def of_device(target: Target) -> str | None:
    if target.capability not in SHARED_BYTES:
        return f"needs a GPU of compute capability {', '.join(SHARED_BYTES)}, and the call is compiled for {target}"
    return None


def of_tiled(call: Call, *, has_tf32: bool) -> str | None:
    """Judges the inputs of an op that each machine has."""
    problem = call.operands[0]
    match call.op:
        case "attention":
            return _of_attention(problem, has_tf32)
        case "attention_gradients":
            return _of_attention(problem.problem, has_tf32)
        case "latent_attention":
            return of_keys(problem.keys, problem.latent_dtype)
        case "linear_gradients" | "gated_gradients":
            return _of_type(problem.problem.k.dtype) or of_recurrence(problem.problem)
    return of_recurrence(problem)


def of_shared_memory(call: Call, target: Target) -> str | None:
    """A chunked scan has whole rows of keys in shared memory. Single tokens and float32 need no scan."""
    problem = call.operands[0]
    problem = problem.problem if isinstance(problem, LinearBackward) else problem
    if not isinstance(problem, Recurrence) or problem.k.dtype == jnp.float32:
        return None
    if call.op == "linear" and not problem.tokens.is_packed and problem.tokens.longest == 1:
        return None
    dim = problem.k.shape[-1]
    if call.op == "linear_gradients":  # its scans swap keys and values
        dim = max(dim, problem.v.shape[-1])
    has_more_tiles = isinstance(problem.rule, HeadDecay) or problem.rule.form == "channel"
    if dim > _MAX_NARROW_DIM and has_more_tiles and target.shared_bytes < _WIDE_KEYS_BYTES:
        return f"needs head dims up to {_MAX_NARROW_DIM} for this scan in the shared memory of {target}, got {dim}"
    return None


def _of_attention(problem: Attention, has_tf32: bool) -> str | None:
    score = problem.scores.function
    functions = [("mask", mask) for mask in problem.visibility.masks] + [("score", score)] * (score is not None)
    for name, function in functions:
        if function is not None and (step := function.formula.obstacle) is not None:
            width = " in float64" if step.dtype is not None and step.dtype.name == "float64" else ""
            return f"has no operation {step.name!r}{width} for a pair of a query and a key, and {name} uses it"
    if has_tf32 and problem.q.dtype == jnp.float32:
        return _of_tf32(problem)
    return of_keys(problem.keys, problem.q.dtype)


def _of_tf32(problem: Attention) -> str | None:
    keys = problem.keys
    if not problem.allows_tf32:
        return "needs q, k and v in bfloat16 or float16, or a matmul precision that allows TF32, got float32"
    if keys.k.dtype != jnp.float32:
        return f"needs q in bfloat16 or float16 for a cache of {keys.k.dtype}, got float32"
    if max(keys.dims) > _MAX_NARROW_DIM:
        return f"needs q, k and v with head dims up to {_MAX_NARROW_DIM} in float32, got {max(keys.dims)}"
    return None if isinstance(keys, ContiguousKeys) else _of_pages(keys)


def of_keys(keys: Keys, dtype: Any) -> str | None:
    """`dtype` is that of the queries or of the new tokens."""
    if isinstance(keys, LatentKeys):
        return _of_type(dtype) or _of_latents(keys)
    if isinstance(keys, ContiguousKeys):
        return _of_type(dtype) or _of_head_dims(keys.dims)
    return _of_type(dtype) or _of_head_dims(keys.dims) or _of_pages(keys)


def of_appended(keys: Keys, dtype: Any) -> str | None:
    """An append multiplies nothing, so it also takes a cache in float32."""
    if dtype == keys.k.dtype == jnp.float32:
        return _of_head_dims(keys.dims) or _of_pages(keys)
    return of_keys(keys, dtype)


def of_recurrence(problem: Recurrence) -> str | None:
    return _of_head_dims((problem.k.shape[-1], problem.v.shape[-1]))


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
    step = _ROW_BYTES // min(keys.k.dtype.itemsize, 2) * per_element(keys.k.dtype)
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
