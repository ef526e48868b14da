"""The types and head dims that the kernels take. Each function returns the limit that is broken, or None."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jattn._backends.family import Call
from pallas_kernels.core.target import SHARED_BYTES, Target
from pallas_kernels.problems.appends import NewLatents
from pallas_kernels.problems.attention import NARROW_DIM, Attention
from pallas_kernels.problems.backward import Backward
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.keys import ContiguousKeys, Keys, LatentKeys
from pallas_kernels.problems.quantised import FP8, per_element
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.problems.selection import Selection

_MAX_WIDE_DIM = 512
_MAX_SMALL_DIM = 128  # that fits in the shared memory of every card, in any type and scan
_WIDE_KEYS_BYTES = SHARED_BYTES["8.0"]  # of shared memory, in which every scan fits at every head dim
_MAX_INDEX_HEADS = 128
_MAX_TAPS = 8
_MAX_LATENT_DIM = 512
_MAX_ROPE_DIM = 128
_LATENT_STEP = 64  # channels, which the latent kernels take at a time
_ROW_BYTES = 16  # that a cache's rows must be multiples of, since a cache is never copied to pad them


def of_device(target: Target) -> str | None:
    if target.capability not in SHARED_BYTES:
        return f"needs a GPU of compute capability {', '.join(SHARED_BYTES)}, and the call is compiled for {target}"
    return None


def of_tiled(call: Call, *, is_hopper: bool) -> str | None:
    """Judges the inputs of an op that a machine has."""
    problem = call.operands[0]
    match call.op:
        case "attention":
            return _of_attention(problem, is_hopper) or _of_width(problem, is_hopper)
        case "attention_gradients":
            forward = problem.problem
            return _of_attention(forward, is_hopper) or _of_wide_gradients(problem) or _of_width(forward, is_hopper)
        case "latent_attention":
            return of_keys(problem.keys, problem.latent_dtype)
        case "latent_attention_gradients":
            return of_keys(problem.problem.keys, problem.problem.latent_dtype) or _of_wide_gradients(problem)
        case "select_keys":
            return _of_selection(problem)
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
    if dim > _MAX_SMALL_DIM and has_more_tiles and target.shared_bytes < _WIDE_KEYS_BYTES:
        return f"needs head dims up to {_MAX_SMALL_DIM} for this scan in the shared memory of {target}, got {dim}"
    return None


def _of_attention(problem: Attention, is_hopper: bool) -> str | None:
    score = problem.scores.function
    functions = [("mask", mask) for mask in problem.visibility.masks] + [("score", score)] * (score is not None)
    for name, function in functions:
        if function is not None and (step := function.formula.obstacle) is not None:
            width = " in float64" if step.dtype is not None and step.dtype.name == "float64" else ""
            return f"has no operation {step.name!r}{width} for a pair of a query and a key, and {name} uses it"
    if not is_hopper and problem.q.dtype == jnp.float32:
        return _of_tf32(problem)
    return of_keys(problem.keys, problem.q.dtype)


def _of_width(problem: Attention, is_hopper: bool) -> str | None:
    dims = problem.keys.dims
    if not problem.is_wide:
        return None
    if problem.keys.is_quantised and dims[0] != dims[1]:
        return f"needs a quantised cache with head dims above {NARROW_DIM} to have equal ones, got {list(dims)}"
    if not is_hopper:
        return f"needs q, k and v with head dims up to {NARROW_DIM}, except in Hopper's own kernels, got {max(dims)}"
    return None


def _of_wide_gradients(backward: Backward) -> str | None:
    """One kernel serves latents and wide heads, and it adds up the gradients of the keys in any order."""
    problem = backward.problem
    if not problem.is_wide and not isinstance(problem.keys, LatentKeys):
        return None
    if backward.deterministic and backward.wanted & {"k", "v"}:
        return f"needs deterministic=False for the gradients of k and v at head dims above {NARROW_DIM}"
    if problem.keys.dims[0] > _MAX_LATENT_DIM + _LATENT_STEP:
        return f"needs rows of up to {_MAX_LATENT_DIM + _LATENT_STEP} channels for a gradient"
    return None


def _of_selection(problem: Selection) -> str | None:
    _, heads, dim = problem.q.shape
    if problem.q.dtype == jnp.float32:
        return "needs q and k in bfloat16 or float16, got float32"
    if heads > _MAX_INDEX_HEADS:
        return f"needs q with up to {_MAX_INDEX_HEADS} heads, got {heads}"
    if dim % 8 or dim > NARROW_DIM:
        return f"needs q and k with a head dim that is a multiple of 8 up to {NARROW_DIM}, got {dim}"
    return None


def _of_tf32(problem: Attention) -> str | None:
    keys = problem.keys
    if not problem.allows_tf32:
        return "needs q, k and v in bfloat16 or float16, or a matmul precision that allows TF32, got float32"
    if keys.k.dtype != jnp.float32:
        return f"needs q in bfloat16 or float16 for a cache of {keys.k.dtype}, got float32"
    if max(keys.dims) > _MAX_SMALL_DIM:
        return f"needs q, k and v with head dims up to {_MAX_SMALL_DIM} in float32, got {max(keys.dims)}"
    return None if isinstance(keys, ContiguousKeys) else _of_pages(keys)


def of_keys(keys: Keys, dtype: Any) -> str | None:
    """`dtype` is that of the queries or of the new tokens."""
    if isinstance(keys, LatentKeys):
        return _of_type(dtype) or _of_latents(keys)
    if isinstance(keys, ContiguousKeys):
        return _of_type(dtype) or _of_head_dims(keys.dims, _MAX_WIDE_DIM)
    return _of_type(dtype) or _of_head_dims(keys.dims, _MAX_WIDE_DIM) or _of_pages(keys)


def of_appended(keys: Keys, dtype: Any) -> str | None:
    """An append multiplies nothing, so it also takes a cache in float32."""
    if dtype == keys.k.dtype == jnp.float32:
        return _of_head_dims(keys.dims, _MAX_WIDE_DIM) or _of_pages(keys)
    return of_keys(keys, dtype)


def of_appended_latents(keys: LatentKeys, new: NewLatents) -> str | None:
    """Rows that are only copied may have any type, and any width that leaves them aligned."""
    return _of_pages(keys) if new.rotation is None else of_keys(keys, new.k_rope.dtype)


def of_recurrence(problem: Recurrence) -> str | None:
    return _of_head_dims((problem.k.shape[-1], problem.v.shape[-1]), NARROW_DIM)


def of_convolution(problem: Convolution) -> str | None:
    if problem.width > _MAX_TAPS:
        return f"needs a kernel of width up to {_MAX_TAPS}, got {problem.width}"
    return None


def _of_type(dtype: Any) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16, FP8):
        return f"needs q, k and v in bfloat16 or float16, got {dtype}"
    return None


def _of_head_dims(dims: Sequence[int], most: int) -> str | None:
    if max(dims) > most:
        return f"needs q, k and v with head dims up to {most}, got {max(dims)}"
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
