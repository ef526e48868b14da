"""Sums the float32 parts of the gradients of k and v, where several blocks have shared the queries of the same keys.

    gradient [rows, heads, dim] = sum of parts [parts, rows, heads, dim]

A block takes 16 rows of one head, in both.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.backward import Gradients

_ROWS = 16
_AT_ONCE = 4  # parts whose loads are in flight together


def parts_type(gradient: jax.ShapeDtypeStruct, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *gradient.shape), F32)


def sum_parts(parts: Gradients, gradients: dict[str, jax.ShapeDtypeStruct]) -> Gradients:
    """Adds them in order, so the bits repeat."""
    _, rows, heads, _ = next(iter(parts.values())).shape

    def body(parts: dict[str, Ref], totals: dict[str, Ref], _scratch: None) -> None:
        block, head = split(block_index(), heads)
        for name, total in totals.items():
            _sum(parts[name], total, block * _ROWS, head)

    return launch("sum_key_parts", body, parts, gradients, blocks=pl.cdiv(rows, _ROWS) * heads)


def _sum(parts: Ref, total: Ref, first_row: Array, head: Array) -> None:
    tile = Fragment.streaming(total.shape[-1], rows=_ROWS)
    index = jnp.where(tile.row_numbers() < _ROWS, first_row + tile.row_numbers(), -1), head

    def add(turn: Array, so_far: Array) -> Array:
        """A part past the last is loaded as zeros."""
        loaded = [indexed.load_rows(parts, (turn * _AT_ONCE + i, *index), tile) for i in range(_AT_ONCE)]
        return functools.reduce(jnp.add, loaded, so_far)

    indexed.store_rows(total, index, lax.fori_loop(0, pl.cdiv(parts.shape[0], _AT_ONCE), add, tile.full(0.0)), tile)
