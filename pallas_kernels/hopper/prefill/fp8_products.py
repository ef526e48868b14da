"""Products of fp8 that start from zero. Through Pallas, each would first spend an instruction on every sum."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.intrinsics import as_fragment
from pallas_kernels.device.packed_words import run_ptx
from pallas_kernels.tiled.memory.copies import shared_address

_STEP = 32  # of the summed axis, in one instruction
_PANEL = plgpu.RefType((plgpu.SwizzleTransform(128),))  # type: ignore[abstract]
# A descriptor has the address in units of 16 bytes, then 8 rows' 1024 bytes in those, and a swizzle of 128 bytes.
_DESCRIPTOR = 1 << 16 | 1024 // 16 << 32 | 1 << 62


def issue_product(left: Array | Ref, right: Ref, depth: int) -> Array:
    """Starts left [64, depth] @ right [columns, depth].T. Only `awaited` may read the result.

    Operands in shared memory are untiled panels. One in registers comes from `as_operand`.
    """
    if jax_private.interpreting():
        return left[...].astype(F32) @ right[...].astype(F32).T
    tile = Fragment(ROWS, right.shape[0])
    count = tile.columns // 2  # of a thread's sums
    is_held = not hasattr(left, "transforms")
    types = plgpu.Layout.WGMMA_8BIT if is_held else _PANEL, _PANEL

    @plgpu.inline_mgpu(arg_types=types, return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(F32), tile.layout))
    def multiply(_: Any, left: Any, right: ir.Value) -> Any:
        word = ir.IntegerType.get_signless(32)
        operands: list[ir.Value] = []
        lines = ["wgmma.fence.sync.aligned;"]

        def name(value: ir.Value) -> str:
            operands.append(value)
            return f"${count + len(operands) - 1}"

        sums = ", ".join(f"${i}" for i in range(count))
        for step in range(pl.cdiv(depth, _STEP)):
            if is_held:
                words = (mgpu.utils.bitcast(x, word) for x in left.registers.ravel()[4 * step : 4 * step + 4])
                first = f"{{{', '.join(map(name, words))}}}"
            else:
                first = name(_descriptor(left, step))
            form = f"wgmma.mma_async.sync.aligned.m64n{tile.columns}k{_STEP}.f32.e4m3.e4m3"
            lines.append(f"{form} {{{sums}}}, {first}, {name(_descriptor(right, step))}, {int(step > 0)}, 1, 1;")
        lines.append("wgmma.commit_group.sync.aligned;")
        constraints = ["=&f"] * count + ["r" if x.type == word else "l" for x in operands] + ["~{memory}"]
        made = run_ptx("\n".join(lines), [ir.F32Type.get()] * count, operands, ",".join(constraints))
        return as_fragment([made[i : i + 2] for i in range(0, count, 2)], tile)

    return multiply(left, right)


def _descriptor(panel: ir.Value, step: int) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    address = shared_address(panel)
    place = arith.shrui(arith.andi(address, mgpu.c(2**18 - 1, address.type)), mgpu.c(4, address.type))
    return arith.ori(
        arith.extui(i64, arith.addi(place, mgpu.c(step * _STEP // 16, address.type))), mgpu.c(_DESCRIPTOR, i64)
    )
