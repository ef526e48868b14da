"""The gradients of a merge. For a part with weight = exp(its lse - lse) and dot = its out . d_out:

    its d_out = weight * d_out
    its d_lse = weight * (dot - sum over parts of weight * dot + d_lse)

A block takes 4 or more rows, in strips of up to 256 columns. A first pass over the parts finds each row's totals, and a
second one writes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref, shaped_like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.merge import MergeBackward, Merged, Part, Parts, Totals


def merge_gradients(_target: Target, backward: MergeBackward) -> Parts:
    types = backward.gradient_types()
    backward = backward.flattened()
    rows, dim = backward.d_out.shape
    tile = Fragment.streaming(dim)
    strips = pl.cdiv(dim, tile.columns)

    def body(backward: MergeBackward, gradients: Parts, _scratch: None) -> None:
        parts = backward.parts
        row = tile.row_numbers() + block_index() * tile.rows
        zeros = tile.row_vector(0.0)

        def for_parts(function: Callable[[Int, Any], Any], carry: Any) -> Any:
            if parts.is_stacked:
                return lax.fori_loop(0, parts.count, function, carry)
            for i in range(parts.count):
                carry = function(i, carry)
            return carry

        def locate(arrays: Any, i: Any) -> tuple[Ref, tuple[Any, ...]]:
            return (arrays, parts.index(i, row)) if parts.is_stacked else (arrays[i], (row,))

        def d_out(strip: Array) -> Array:
            return indexed.load_rows(backward.d_out, (row,), tile, strip * tile.columns).astype(F32)

        def load(i: Int) -> tuple[Array, Array]:
            def add(strip: Array, dot: Array) -> Array:
                part = indexed.load_rows(*locate(parts.outs, i), tile, strip * tile.columns)
                return dot + (part.astype(F32) * d_out(strip)).sum(axis=1)

            dot = lax.fori_loop(0, strips, add, zeros) if any(backward.wanted[1]) else zeros
            return dot, indexed.gather(*locate(parts.lses, i), tile.row_layout)

        def write(i: Int, _: None) -> None:
            dot, lse = load(i)
            d_part, index = locate(gradients.outs, i)
            d_lse = locate(gradients.lses, i)[0]
            if d_lse is not None:
                indexed.scatter(d_lse, index, totals.d_part_lse(lse, dot), tile.row_layout)
            if d_part is not None:

                @pl.loop(0, strips)
                def _(strip: Array) -> None:
                    values = totals.d_part(lse, d_out(strip), tile.per_row)
                    indexed.store_rows(d_part, index, values, tile, strip * tile.columns)

        dots = for_parts(
            lambda i, dots: dots.absorb([Part(*load(i))], jnp.asarray), Merged(zeros, zeros - jnp.inf, zeros)
        )
        totals = Totals(
            dots, 0.0 if backward.d_lse is None else indexed.gather(backward.d_lse, (row,), tile.row_layout)
        )
        for_parts(write, None)

    made = launch("merge_gradients", body, backward, backward.gradient_types(), blocks=pl.cdiv(rows, tile.rows))
    return shaped_like(replace(made, stack_axis=types.stack_axis), types)
