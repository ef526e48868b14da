"""Merging partial results, and the gradients of that."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.primitive import Target
from pallas_kernels.core.types import shaped_like
from pallas_kernels.core.views import dense
from pallas_kernels.problems.merge import MergeBackward, Merged, Part, Parts, Totals
from pallas_kernels.problems.quantised import finished

_UNROLLED_PARTS = 8


def merge(_: Target, parts: Parts) -> tuple[Array, Array]:
    types = parts.result_types()
    parts = dense(parts).flattened()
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
    backward = dense(backward).flattened()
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
    d_outs = totals.d_part(lses, d_out, _per_row)
    d_lses = totals.d_part_lse(lses, dots)
    made = replace(parts, outs=d_outs, lses=d_lses)
    made = made if parts.is_stacked else replace(parts, outs=tuple(d_outs), lses=tuple(d_lses))
    return jax.tree.map(
        lambda want, x: None if want is None else x.astype(want.dtype).reshape(want.shape),
        types,
        made,
        is_leaf=lambda x: x is None,
    )


def _per_row(vector: Array) -> Array:
    return vector[..., None]
