"""Inverts a triangular [64, 64] by doubling blocks along its diagonal:

    [[P, 0], [-A, Q]] ** -1 = [[P', 0], [Q' A P', Q']],   where P' and Q' are the inverses of P and Q

Every block is the inverse for a run of tokens, so with unit keys and beta <= 2 no entry exceeds 2, and float16 holds
it. The series (I + A)(I + A²)(I + A⁴)... takes fewer products, but reaches 1e9 on the way for one repeated key.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics, warp_products
from pallas_kernels.device.fragments import WARP_ROWS
from pallas_kernels.device.machine import machine
from pallas_kernels.device.warp_products import BLOCKS
from pallas_kernels.tiled.gated.run import products


class Lower(NamedTuple):
    """A square that is zero above its diagonal, as four strips of 16 columns in float16. Its diagonal is ignored."""

    strips: list[Array]

    @classmethod
    def of(cls, square: Array) -> "Lower":
        return cls(warp_products.blocks_of(_half(square)))


def invert(lower: Lower, scratch: Ref) -> Array:
    """Returns (I - lower) ** -1 in float16, which may overwrite the scratch.

    Each warp inverts its own 16 x 16, and products of the whole warpgroup take the last two doublings.
    """
    rows = warp_products.block_rows()
    warp = rows >> 4
    choose = warp_products.choose
    own = lower.strips[0]
    for i in (1, 2, 3):
        own = choose(warp == i, lower.strips[i], own)
    own = _half(_invert_blocks(own.astype(F32), BLOCKS.per_row(rows & (WARP_ROWS - 1))))

    def part(row: int, column: int, size: int = 1) -> Ref:
        return scratch.at[pl.ds(row * WARP_ROWS, size * WARP_ROWS), pl.ds(column * WARP_ROWS, size * WARP_ROWS)]

    # One tile has the inverses on its diagonal, and below that `lower`, which the products replace.
    # All warps take part in each product, and those in other rows discard theirs.
    strips = [choose(warp == i, own, strip) for i, strip in enumerate(lower.strips)]
    scratch[:, : 3 * WARP_ROWS] = jnp.concatenate(strips[:3], axis=1)
    machine().publish()
    upper, bottom = products([(strips[1], part(1, 0))], [(strips[3], part(3, 2))])
    upper, bottom = products([(_half(upper), part(0, 0))], [(_half(bottom), part(2, 2))])
    strips[0] = choose(warp == 1, _half(upper), strips[0])
    strips[2] = choose(warp == 3, _half(bottom), strips[2])

    intrinsics.join_warps()
    scratch[:, :WARP_ROWS] = strips[0]
    machine().publish()
    (corner,) = products([(jnp.concatenate(strips[2:], axis=1), part(2, 0, 2))])
    (corner,) = products([(_half(corner), part(0, 0, 2))])
    for i, block in enumerate(warp_products.blocks_of(_half(corner))):
        strips[i] = choose(warp >= 2, block, strips[i])
    intrinsics.join_warps()
    return jnp.concatenate(strips, axis=1)


def _invert_blocks(lower: Array, row: Array) -> Array:
    column = BLOCKS.column_numbers()

    apart = jnp.where(row > column, row ^ column, 0)

    def corners(size: int) -> Array:
        """Keeps the lower left quarter of each block of twice that size along the diagonal."""
        return jnp.where(apart & -size == size, lower, 0.0)

    inverse = jnp.where(row == column, 1.0, corners(1))
    for size in (2, 4, 8):
        rounded = _half(inverse)
        left = warp_products.row_products(rounded, warp_products.transposed(_half(corners(size))))
        inverse = warp_products.add_row_products(inverse, _half(left), warp_products.transposed(rounded))
    return inverse


def _half(tile: Array) -> Array:
    return lax.optimization_barrier(tile.astype(jnp.float16))  # or it is converted one element at a time
