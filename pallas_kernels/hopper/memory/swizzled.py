"""Stores a warpgroup's tile to shared memory in four instructions, with no moves between registers.

Pallas's own store spends a select or a move on most registers, and each of those waits for the store before it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import LANES, STRIP, WARP_ROWS, WARPS, Fragment

_ROW_BYTES = 128
_CHUNK_BYTES = 16


def store(ref: Ref, values: Array) -> None:
    """Does ref[...] = values, on 64 rows of 128 bytes that are swizzled and not tiled. It includes no barrier.

    Of 32-bit values, every 8 columns are stored with the even ones first. `in_order` undoes that.
    """
    if jax_private.interpreting():
        return ref.set(values)
    assert ref.dtype == values.dtype and values.shape == (64, _ROW_BYTES // values.dtype.itemsize)
    swizzle = plgpu.SwizzleTransform(_ROW_BYTES)  # type: ignore[abstract]
    per_register = values.dtype.itemsize // 2

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), plgpu.Layout.WGMMA))
    def run(_: Any, memory: ir.Value, values: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        i8 = ir.IntegerType.get_signless(8)
        thread = mgpu.utils.thread_idx()
        registers = [vector.bitcast(ir.VectorType.get((per_register,), i32), x) for x in values.registers.flat]
        words = [vector.extract(x, [], [i]) for x in registers for i in range(per_register)]

        def bits(first: int, count: int) -> ir.Value:
            return arith.andi(arith.shrui(thread, mgpu.c(first, i32)), mgpu.c(2**count - 1, i32))

        def plus(total: ir.Value, count: ir.Value, size: int) -> ir.Value:
            return arith.addi(total, arith.muli(count, mgpu.c(size, i32)))

        # Each 8 lanes give the rows at which one of the four words goes: in the upper or lower half, left or right.
        lower, right = (bits(3, 1), bits(4, 1)) if per_register == 1 else (bits(4, 1), bits(3, 1))
        row = plus(plus(bits(0, 3), lower, WARP_ROWS // 2), bits(5, 2), WARP_ROWS)
        first = plus(plus(mgpu.c(0, i32), row, _ROW_BYTES), arith.xori(right, bits(0, 3)), _CHUNK_BYTES)
        for i in range(4):
            offset = arith.xori(first, mgpu.c(2 * i * _CHUNK_BYTES, i32))
            pointer = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memory), [offset], i8)
            ptx = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            mgpu.utils.inline_ptx(ptx, pointer, *words[4 * i : 4 * i + 4], has_side_effects=True, convergent=True)

    run(ref, values)


def zero_rows_from(ref: Ref, first: Array) -> None:
    """Does ref[first:] = 0 on 64 such rows. It finds its addresses anew, so around a loop it holds no register."""
    if jax_private.interpreting():
        return ref.set(jnp.where(jnp.arange(64)[:, None] < first, ref[...], 0))
    swizzle = plgpu.SwizzleTransform(_ROW_BYTES)  # type: ignore[abstract]
    threads = WARPS * LANES
    step = threads * _CHUNK_BYTES
    lines = [
        "mov.u32 place, %tid.x;",
        f"and.b32 place, place, {threads - 1};",
        f"mul.lo.u32 place, place, {_CHUNK_BYTES};",
    ]
    lines += ["add.u32 address, place, $0;", f"mad.lo.s32 place, $1, {-_ROW_BYTES}, place;"]
    for offset in range(0, 64 * _ROW_BYTES, step):
        lines += [f"setp.ge.s32 p, place, {-offset};", f"@p st.shared.v4.b32 [address + {offset}], {{0, 0, 0, 0}};"]
    ptx = f"{{ .reg .b32 place, address; .reg .pred p; {' '.join(lines)} }}"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), plgpu.Layout.WG_SPLAT(())))
    def run(_: Any, memory: ir.Value, first: Any) -> None:
        mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(memory), first.registers.item(), has_side_effects=True)

    run(ref, first)


def in_order(values: Array, tile: Fragment) -> Array:
    """Reorders float32 values that `store` wrote, and that are now in a streaming tile with runs of 8."""
    if jax_private.interpreting():
        return values
    assert tile.run == STRIP and values.dtype == jnp.float32
    return intrinsics.permute_runs(values, tile, [i // 2 + i % 2 * STRIP // 2 for i in range(STRIP)])
