"""Merging partial results, and the gradients of that."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import shaped_like
from pallas_kernels.core.views import dense
from pallas_kernels.problems.merge import MergeBackward, Merged, Part, Parts, Totals
from pallas_kernels.problems.quantised import finished

_UNROLLED_PARTS = 8


def merge(_: Target, parts: Parts) -> tuple[Array, Array]:
    types = parts.result_types()
    parts = _with_parts_first(dense(parts)).flattened()
    rows, dim = parts.result_types()[0].shape
    merged = Merged(jnp.zeros((rows, dim)), jnp.full(rows, -jnp.inf), jnp.zeros(rows))
    if parts.is_stacked and len(parts.outs) > _UNROLLED_PARTS:
        merged, _rest = lax.scan(
            lambda sums, part: (sums.absorb([Part(*part)], _per_row), None), merged, (parts.outs, parts.lses)
        )
    else:
        merged = merged.absorb(list(map(Part, parts.outs, parts.lses)), _per_row)
    out, lse, _remainder = merged.finish(_per_row)
    heads = max((len(x) for x in jax.tree.leaves(parts.epilogue)), default=1)
    return shaped_like((finished(out.reshape(-1, heads, dim), parts.out_dtype, parts.epilogue), lse), types)


def merge_gradients(_: Target, backward: MergeBackward) -> Parts:
    types = backward.gradient_types()
    backward = dense(backward)
    stack_axis = backward.parts.stack_axis
    backward = replace(backward, parts=_with_parts_first(backward.parts)).flattened()
    parts = backward.parts
    d_out = backward.d_out.astype(jnp.float32)
    lses = jnp.asarray(parts.lses)
    dots = jnp.asarray(jax.tree.map(lambda out: (out.astype(jnp.float32) * d_out).sum(axis=-1), parts.outs))
    zeros = jnp.zeros(len(d_out))
    merged, _rest = lax.scan(
        lambda sums, part: (sums.absorb([Part(*part)], jnp.asarray), None),
        Merged(zeros, zeros - jnp.inf, zeros),
        (dots, lses),
    )
    totals = Totals(merged, 0.0 if backward.d_lse is None else backward.d_lse)
    d_outs: Any = totals.d_part(lses, d_out, _per_row)
    d_lses: Any = totals.d_part_lse(lses, dots)
    if not parts.is_stacked:
        d_outs = tuple(d_outs)
        d_lses = tuple(d_lses)

    def as_wanted(type_: Any, gradient: Array) -> Array | None:
        if type_ is None:
            return None
        if stack_axis:
            gradient = gradient.reshape(parts.count, math.prod(type_.shape[:stack_axis]), -1).swapaxes(0, 1)
        return gradient.astype(type_.dtype).reshape(type_.shape)

    return jax.tree.map(as_wanted, types, replace(types, outs=d_outs, lses=d_lses), is_leaf=lambda x: x is None)


def _with_parts_first(parts: Parts) -> Parts:
    if parts.stack_axis == 0:
        return parts
    outs, lses = (jnp.moveaxis(x, parts.stack_axis, 0) for x in (parts.outs, parts.lses))
    return replace(parts, outs=outs, lses=lses, stack_axis=0)


def _per_row(vector: Array) -> Array:
    return vector[..., None]
