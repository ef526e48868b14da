"""Inverts a triangular [64, 64] by doubling blocks along its diagonal:

    [[P, 0], [-A, Q]] ** -1 = [[P', 0], [Q' A P', Q']],   where P' and Q' are the inverses of P and Q

Every block is the inverse for a run of tokens, so with unit keys and beta <= 2 no entry exceeds 2, and float16 holds
it. The series (I + A)(I + A²)(I + A⁴)... takes fewer products, but reaches 1e9 on the way for one repeated key.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics, warp_products
from pallas_kernels.device.fragments import WARP_ROWS
from pallas_kernels.device.warp_products import BLOCKS
from pallas_kernels.hopper.gated.run import products


def invert(lower: Array, scratch: Ref) -> Array:
    """Returns (I - lower) ** -1. `lower` is zero above its diagonal, and the diagonal is ignored.

    Each warp inverts its own 16 x 16, and `wgmma` takes the last two doublings. The result may overwrite the scratch.
    """
    rows = BLOCKS.per_row(warp_products.block_rows())
    warp = rows >> 4
    strips = warp_products.blocks_of(lower)
    own = strips[0]
    for i in (1, 2, 3):
        own = jnp.where(warp == i, strips[i], own)
    own = _invert_blocks(own, rows & (WARP_ROWS - 1))

    def part(row: int, column: int, size: int = 1) -> Ref:
        return scratch.at[pl.ds(row * WARP_ROWS, size * WARP_ROWS), pl.ds(column * WARP_ROWS, size * WARP_ROWS)]

    # One tile has the inverses on its diagonal, and below that `lower`, which the products replace.
    # All warps take part in each product, and those in other rows discard theirs.
    strips = [jnp.where(warp == i, own, strip) for i, strip in enumerate(strips)]
    rounded = list(map(_half, strips))
    scratch[:, : 3 * WARP_ROWS] = jnp.concatenate(rounded[:3], axis=1)
    plgpu.commit_smem()
    upper, bottom = products([(rounded[1], part(1, 0))], [(rounded[3], part(3, 2))])
    upper, bottom = products([(_half(upper), part(0, 0))], [(_half(bottom), part(2, 2))])
    strips[0] = jnp.where(warp == 1, upper, strips[0])
    strips[2] = jnp.where(warp == 3, bottom, strips[2])

    intrinsics.join_warps()
    scratch[:, :WARP_ROWS] = _half(strips[0])
    plgpu.commit_smem()
    (corner,) = products([(jnp.concatenate([_half(strips[2]), rounded[3]], axis=1), part(2, 0, 2))])
    (corner,) = products([(_half(corner), part(0, 0, 2))])
    for i, block in enumerate(warp_products.blocks_of(corner)):
        strips[i] = jnp.where(warp >= 2, block, strips[i])
    intrinsics.join_warps()
    return jnp.concatenate(strips, axis=1)


def _invert_blocks(lower: Array, row: Array) -> Array:
    column = BLOCKS.column_numbers()

    def corners(size: int) -> Array:
        """Keeps the lower left quarter of each block of twice that size along the diagonal."""
        return jnp.where((row > column) & ((row ^ column) >= size) & ((row ^ column) < 2 * size), lower, 0.0)

    inverse = jnp.where(row == column, 1.0, corners(1))
    for size in (2, 4, 8):
        rounded = _half(inverse)
        left = warp_products.row_products(rounded, warp_products.transposed(_half(corners(size))))
        inverse = warp_products.add_row_products(inverse, _half(left), warp_products.transposed(rounded))
    return inverse


def _half(tile: Array) -> Array:
    return lax.optimization_barrier(tile.astype(jnp.float16))  # or it is converted one element at a time
