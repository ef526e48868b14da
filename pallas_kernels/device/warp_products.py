"""Products that each warp takes by itself with `mma.sync`, in registers and with no barrier.

The operands are tiles of [64, 16] in the tensor cores' layout, so each warp has one block of 16 x 16.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32
from pallas_kernels.device.fragments import ROWS, WARP_ROWS, Fragment
from pallas_kernels.device.mosaic_private import from_registers

BLOCKS = Fragment(ROWS, WARP_ROWS)


def block_rows() -> Array:
    """Returns, along the rows, each row's number in the whole tile. It is not hoisted out of loops."""
    return lax.optimization_barrier(BLOCKS.row_numbers())


def blocks_of(tile: Array) -> list[Array]:
    """Cuts a tile into strips of 16 columns, which moves no data."""
    return [tile[:, start : start + WARP_ROWS] for start in range(0, tile.shape[1], WARP_ROWS)]


def diagonal_blocks(square: Array) -> Array:
    """Returns each warp's block on the diagonal of a float32 [64, 64]."""
    warp = BLOCKS.per_row(block_rows() >> 4)
    own, *others = blocks_of(square)
    for i, other in enumerate(others, start=1):
        own = jnp.where(warp == i, other, own)
    return own


def own_blocks(square: Array) -> Array:
    """`diagonal_blocks` for a 16-bit square."""
    warp = block_rows() >> 4
    own, *others = blocks_of(square)
    for i, other in enumerate(others, start=1):
        own = choose(warp == i, other, own)
    return own


def diagonals(blocks: Array) -> Array:
    """Returns, along the rows, the diagonal of each float32 block."""
    is_own = BLOCKS.per_row(block_rows() & (WARP_ROWS - 1)) == BLOCKS.column_numbers()
    return jnp.where(is_own, blocks, 0.0).sum(axis=1)


def add_row_products(total: Array, left: Array, right: Array) -> Array:
    """Returns total + left @ right.T for each block. The total is float32, and the others have one 16-bit type."""
    if jax_private.interpreting():
        return total + (_as_blocks(left).astype(F32) @ _as_blocks(right).astype(F32).mT).reshape(total.shape)
    kind = "f16" if left.dtype == jnp.float16 else "bf16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    ptx = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)

    @plgpu.inline_mgpu(arg_types=(BLOCKS.layout,) * 3, return_type=_type_of(total))
    def multiply(_: Any, total: Any, left: Any, right: Any) -> Any:
        f32 = ir.F32Type.get()
        sums = list(total.registers.flat)
        results = []
        for half in (0, 1):  # the first 8 rows of `right`, and then the others
            old = [vector.extract(pair, [], [i]) for pair in sums[2 * half : 2 * half + 2] for i in (0, 1)]
            inputs = [*_words(left), *_words(right)[half::2], *old]
            four: Any = llvm.inline_asm(
                llvm.StructType.get_literal([f32] * 4), inputs, ptx, constraints, has_side_effects=True
            )
            new = [llvm.extractvalue(f32, four, [i]) for i in range(4)]
            results += [vector.from_elements(sums[0].type, pair) for pair in (new[:2], new[2:])]
        return _like(total, results)

    return multiply(total, left, right)


def row_products(left: Array, right: Array) -> Array:
    return add_row_products(BLOCKS.full(0.0), left, right)


def row_dots(pairs: Iterable[tuple[Array, Array]]) -> Array:
    """Returns the sum of (left * right).sum(axis=1) over pairs of 16-bit tiles, as the diagonal of their product."""
    total = BLOCKS.full(0.0)
    for left, right in pairs:
        for blocks in zip(blocks_of(left), blocks_of(right), strict=True):
            total = add_row_products(total, *blocks)
    return diagonals(total)


def transposed(blocks: Array) -> Array:
    """Transposes each block of a 16-bit tile."""
    if jax_private.interpreting():
        return _as_blocks(blocks).mT.reshape(blocks.shape)
    ptx = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"

    @plgpu.inline_mgpu(arg_types=(BLOCKS.layout,), return_type=_type_of(blocks))
    def transpose(_: Any, blocks: Any) -> Any:
        quarters: list[Any] = [llvm.inline_asm(x.type, [x], ptx, "=r,r", has_side_effects=True) for x in _words(blocks)]
        return _like(blocks, [mgpu.utils.bitcast(quarters[i], blocks.registers.flat[0].type) for i in (0, 2, 1, 3)])

    return transpose(blocks)


def choose(condition: Array, blocks: Array, others: Array) -> Array:
    """`jnp.where` for 16-bit tiles, and a condition along the rows that is the same throughout each warp.

    It selects whole registers, where `jnp.where` would take each apart.
    """
    if jax_private.interpreting():
        return jnp.where(condition[:, None], blocks, others)

    @plgpu.inline_mgpu(arg_types=(BLOCKS.row_layout, BLOCKS.layout, BLOCKS.layout), return_type=_type_of(blocks))
    def select(_: Any, condition: Any, blocks: Any, others: Any) -> Any:
        flag = vector.extract(condition.registers.flat[0], [], [0])
        words = [arith.select(flag, *pair) for pair in zip(_words(blocks), _words(others), strict=True)]
        return _like(blocks, [mgpu.utils.bitcast(word, blocks.registers.flat[0].type) for word in words])

    return select(condition, blocks, others)


def _as_blocks(tile: Array) -> Array:
    return tile.reshape(-1, WARP_ROWS, WARP_ROWS)


def _type_of(tile: Array) -> Any:
    return plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, BLOCKS.layout)


def _words(blocks: Any) -> list[Any]:
    """Returns a thread's register of each quarter: upper left, lower left, upper right and lower right."""
    return [mgpu.utils.bitcast(pair, ir.IntegerType.get_signless(32)) for pair in blocks.registers.flat]


def _like(blocks: Any, quarters: list[Any]) -> Any:
    registers = np.empty(blocks.registers.shape, object)
    for index, quarter in zip(np.ndindex(registers.shape), quarters, strict=True):
        registers[index] = quarter
    return from_registers(registers, blocks.layout, is_signed=None)
