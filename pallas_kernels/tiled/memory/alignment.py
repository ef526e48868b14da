"""Pads head dims with zeros, since copies take only rows that are multiples of 16 bytes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.views import dense
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.recurrence import Recurrence

_ALIGNMENT = 8  # 16-bit elements


def aligned(array: Array) -> Array:
    missing = -array.shape[-1] % _ALIGNMENT
    return jnp.pad(dense(array), [(0, 0)] * (len(array.shape) - 1) + [(0, missing)]) if missing else array


def cut_to(dim: int, array: Array) -> Array:
    """Does the opposite of `aligned`. Indexing would be a gather where a shape holds a `Size`."""
    return array if array.shape[-1] == dim else lax.slice_in_dim(array, 0, dim, axis=-1)


def aligned_attention(problem: Attention) -> Attention:
    k_rope = problem.keys.k_rope
    if k_rope is not None and (problem.keys.k.shape[-1] % PANEL or k_rope.shape[-1] % _ALIGNMENT):
        problem = problem.joined()
    keys = replace(problem.keys, k=aligned(problem.keys.k), v=aligned(problem.keys.v))
    if (epilogue := problem.epilogue) is not None:
        shift, smooth = jax.tree.map(aligned, (epilogue.shift, epilogue.smooth))
        epilogue = replace(epilogue, shift=shift, smooth=smooth)
    return replace(problem, q=aligned(problem.q), keys=keys, epilogue=epilogue)


def aligned_recurrence(problem: Recurrence) -> Recurrence:
    return replace(problem, q=aligned(problem.q), k=aligned(problem.k), v=aligned(problem.v))
