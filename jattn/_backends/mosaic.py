"""The backend of Hopper kernels."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.traits import Traits
from pallas_kernels.core.primitive import Target
from pallas_kernels.core.views import dense
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.hopper import attention as attention_kernels
from pallas_kernels.hopper.backward import dispatch as gradient_kernels
from pallas_kernels.hopper.latent.kernel import MAX_LATENT_DIM, MAX_ROPE_DIM, latent_attention
from pallas_kernels.hopper.linear import decay_gradient as decay_kernel
from pallas_kernels.hopper.linear import dispatch as linear_kernels
from pallas_kernels.portable import append as append_kernel
from pallas_kernels.portable import commit as commit_kernel
from pallas_kernels.portable import convert as convert_kernel
from pallas_kernels.portable import latent_append as latent_kernels
from pallas_kernels.portable import linear_drafts as walk_kernels
from pallas_kernels.portable import merge as merge_kernel
from pallas_kernels.portable import merge_gradients as merge_gradient_kernel
from pallas_kernels.portable import rotary as rotary_kernel
from pallas_kernels.portable import states as state_kernels
from pallas_kernels.portable import tabulate as tabulate_kernel
from pallas_kernels.problems.appends import NewLatents, NewTokens, Paths, Rotated
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.keys import Contents, LatentKeys, PagedKeys
from pallas_kernels.problems.merge import MergeBackward, Parts
from pallas_kernels.problems.quantised import FP8, per_element
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.states import Move
from pallas_kernels.problems.table import Table
from pallas_kernels.problems.trees import Tree

_MAX_HEAD_DIM = 256
_TMA_BYTES = 16  # that rows must be multiples of
_ALIGNMENT = _TMA_BYTES // 2


def device_obstacle(target: Target) -> str | None:
    if target.is_hopper:
        return None
    capability = f" (compute capability {target.capability})" if target.capability else ""
    device = target.kind or f"an unknown {target.platform} device"
    return f"needs a Hopper GPU (compute capability 9.0), and the call is compiled for {device}{capability}"


def input_obstacle(traits: Traits) -> str | None:
    if traits.dtype is not None and traits.dtype not in (jnp.bfloat16, jnp.float16, FP8):
        return f"needs q, k and v in bfloat16 or float16, got {traits.dtype}"
    if traits.latent:
        latent_dim = traits.head_dims[1]
        rope_dim = traits.head_dims[0] - traits.head_dims[1]
        for name, dim, most in (("latent_dim", latent_dim, MAX_LATENT_DIM), ("rope_dim", rope_dim, MAX_ROPE_DIM)):
            if dim % PANEL or dim > most:
                return f"needs a cache whose {name} is a multiple of {PANEL} up to {most}, got {dim}"
        return None
    for dim in traits.head_dims:
        if dim > _MAX_HEAD_DIM:
            return f"needs q, k and v with head dims up to {_MAX_HEAD_DIM}, got {dim}"
        if traits.stored is not None and dim % (
            step := _TMA_BYTES // traits.stored.itemsize * per_element(traits.stored)
        ):
            return f"needs a cache whose head dims are multiples of {step}, got {dim}"
    return None


def attention(target: Target, problem: Attention) -> Results:
    if isinstance(problem.keys, LatentKeys):
        return latent_attention(target, problem)
    results = attention_kernels.attention(target, _aligned_attention(problem))
    return results._replace(out=results.out[..., : problem.value_dim])


def attention_gradients(target: Target, backward: Backward) -> Gradients:
    results = backward.results._replace(out=_aligned(backward.results.out))
    d_out = _aligned(backward.d_out)
    aligned = replace(backward, problem=_aligned_attention(backward.problem), results=results, d_out=d_out)
    gradients = gradient_kernels.attention_gradients(target, aligned)
    return {name: gradients[name][..., : x.shape[-1]] for name, x in backward.gradient_types(backward.wanted).items()}


def append(_: Target, keys: PagedKeys, new: NewTokens) -> tuple[Contents, Array | None]:
    return append_kernel.append(keys, new)


def latent_append(_: Target, keys: LatentKeys, new: NewLatents) -> tuple[Array, Rotated]:
    return latent_kernels.append(keys, new)


def latent_extract(_: Target, keys: LatentKeys, cotangents: NewLatents) -> Any:
    return latent_kernels.extract(keys, cotangents)


def commit(_: Target, keys: PagedKeys, paths: Paths) -> Contents:
    return commit_kernel.commit(keys, paths)


def rotate(_: Target, rotation: Rotation, x: Array, tokens: Segments) -> Array:
    return rotary_kernel.rotate(rotation, x, tokens)


def convert(_: Target, conversion: Conversion) -> Array:
    return convert_kernel.convert(conversion)


def fit_descales(_: Target, x: Array, tokens: Segments) -> Array:
    return convert_kernel.fit_descales(x, tokens)


def tabulate(_: Target, tables: list[Table]) -> list[Array]:
    return tabulate_kernel.tabulate(tables)


def extract(_: Target, keys: PagedKeys, tokens: Segments) -> Any:
    return append_kernel.extract(keys, tokens)


def merge(_: Target, parts: Parts) -> tuple[Array, Array]:
    return merge_kernel.merge(parts)


def merge_gradients(_: Target, backward: MergeBackward) -> Parts:
    return merge_gradient_kernel.merge_gradients(backward)


def linear(target: Target, problem: Recurrence, pool: Array | None) -> tuple[Array, Array]:
    states = problem.final_type() if pool is None else pool
    out, states = linear_kernels.linear(target, _aligned_recurrence(problem), states)
    return out[..., : problem.v.shape[-1]], states


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    out, snapshots = linear_kernels.verify(target, _aligned_recurrence(problem), tree, snapshots)
    return out[..., : problem.v.shape[-1]], snapshots


def replay(_: Target, problem: Recurrence, accepted: Array, pool: Array) -> Array:
    return walk_kernels.replay(problem, accepted, pool)


def scan(target: Target, problem: Recurrence) -> tuple[Array, Array | None]:
    out, states = linear_kernels.scan(target, _aligned_recurrence(problem), problem.final_type())
    return out[..., : problem.v.shape[-1]], states


def decay_gradient(_: Target, problem: Recurrence, d_out: Array, d_final: Array | None) -> Array:
    return decay_kernel.decay_gradient(_aligned_recurrence(problem), _aligned(d_out), d_final)


def move_states(_: Target, problem: Recurrence, move: Move, source: Array, pool: Array | None) -> Array:
    return state_kernels.move_states(problem, move, source, problem.final_type() if pool is None else pool)


def live_lengths(_: Target, problem: Recurrence, move: Move) -> Array:
    return state_kernels.live_lengths(problem, move)


def _aligned_attention(problem: Attention) -> Attention:
    if (k_rope := problem.keys.k_rope) is not None and (
        problem.keys.k.shape[-1] % PANEL or k_rope.shape[-1] % _ALIGNMENT
    ):
        problem = problem.joined()
    keys = replace(problem.keys, k=_aligned(problem.keys.k), v=_aligned(problem.keys.v))
    if (epilogue := problem.epilogue) is not None:
        shift, smooth = jax.tree.map(_aligned, (epilogue.shift, epilogue.smooth))
        epilogue = replace(epilogue, shift=shift, smooth=smooth)
    return replace(problem, q=_aligned(problem.q), keys=keys, epilogue=epilogue)


def _aligned_recurrence(problem: Recurrence) -> Recurrence:
    return replace(problem, q=_aligned(problem.q), k=_aligned(problem.k), v=_aligned(problem.v))


def _aligned(array: Array) -> Array:
    missing = -array.shape[-1] % _ALIGNMENT
    return jnp.pad(dense(array), [(0, 0)] * (len(array.shape) - 1) + [(0, missing)]) if missing else array
