"""Moves a warpgroup's tile to or from shared memory in four instructions, with no moves between registers.

Pallas's own store spends a select or a move on most registers, and each of those waits for the store before it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import LANES, SCALAR_LAYOUT, STRIP, WARP_ROWS, WARPS, Fragment
from pallas_kernels.device.mosaic_private import from_registers
from pallas_kernels.device.packed_words import bit_field

_ROW_BYTES = 128
_CHUNK_BYTES = 16


def store(ref: Ref, values: Array, *, afresh: bool = False) -> None:
    """Does ref[...] = values, on 64 rows of 128 bytes that are swizzled and not tiled. It includes no barrier.

    Of 32-bit values, every 8 columns are stored with the even ones first. `in_order` undoes that. With `afresh` it
    finds its addresses anew, so around a loop it holds no register.
    """
    if jax_private.interpreting():
        return ref.set(values)
    assert ref.dtype == values.dtype and values.shape == (64, _ROW_BYTES // values.dtype.itemsize)
    swizzle = plgpu.SwizzleTransform(_ROW_BYTES)  # type: ignore[abstract]
    per_register = values.dtype.itemsize // 2

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), plgpu.Layout.WGMMA))
    def run(_: Any, memory: ir.Value, values: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        thread = intrinsics.fresh_thread_index() if afresh else mgpu.utils.thread_idx()
        registers = [vector.bitcast(ir.VectorType.get((per_register,), i32), x) for x in values.registers.flat]
        words = [vector.extract(x, [], [i]) for x in registers for i in range(per_register)]
        if mgpu.utils.get_arch().major < 9:
            assert per_register == 1
            _store_words(memory, thread, words)
            return
        for i, pointer in enumerate(_along_own_rows(memory, thread, lower_first=per_register == 1)):
            ptx = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            mgpu.utils.inline_ptx(ptx, pointer, *words[4 * i : 4 * i + 4], has_side_effects=True, convergent=True)

    run(ref, values)


def _store_words(memory: ir.Value, thread: ir.Value, words: list[ir.Value]) -> None:
    """Before Hopper there is no `stmatrix`. The words go strip by strip, the upper row first."""
    row = bit_field(thread, 2, 3)
    first = _sum(
        (bit_field(thread, 5, 2), WARP_ROWS * _ROW_BYTES),
        (row, _ROW_BYTES + _CHUNK_BYTES),
        (bit_field(thread, 0, 2), 4),
    )
    for i, word in enumerate(words):
        strip, lower = divmod(i, 2)
        pointer = _advanced(memory, arith.xori(first, mgpu.c(strip * _CHUNK_BYTES, first.type)))
        ptx = f"st.shared.b32 [$0 + {lower * 8 * _ROW_BYTES}], $1;"
        mgpu.utils.inline_ptx(ptx, pointer, word, has_side_effects=True)


def store_transposed(ref: Ref, values: Array) -> None:
    """Does ref[...] = values.T without `stmatrix`, for 16-bit rows that are swizzled and tiled. It needs a GPU."""
    transforms = plgpu.TilingTransform((8, _ROW_BYTES // 2)), plgpu.SwizzleTransform(_ROW_BYTES)  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), plgpu.Layout.WGMMA))
    def run(_: Any, memory: ir.Value, values: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        thread = intrinsics.fresh_thread_index()
        row = bit_field(thread, 2, 3)
        chunk = arith.xori(_sum((bit_field(thread, 5, 2), 2)), row)
        first = _sum((row, _ROW_BYTES), (chunk, _CHUNK_BYTES), (bit_field(thread, 0, 2), 4))
        for i, pair in enumerate(values.registers.flat):
            strip, lower = divmod(i, 2)
            pointer = _advanced(memory, arith.xori(first, mgpu.c(lower * _CHUNK_BYTES, i32)))
            turn = "movmatrix.sync.aligned.m8n8.trans.b16 word, $1;"
            ptx = f"{{ .reg .b32 word; {turn} st.shared.b32 [$0 + {strip * STRIP * _ROW_BYTES}], word; }}"
            mgpu.utils.inline_ptx(ptx, pointer, mgpu.utils.bitcast(pair, i32), has_side_effects=True, convergent=True)

    run(ref, values)


def load(ref: Ref, *, transposed: bool = False) -> Array:
    """Returns ref[...] or its transpose, for such a square of 16-bit values. It always finds its addresses anew."""
    if jax_private.interpreting():
        return ref[...].T if transposed else ref[...]
    swizzle = plgpu.SwizzleTransform(_ROW_BYTES)  # type: ignore[abstract]
    result = plgpu.ShapeDtypeStruct(ref.shape, ref.dtype, plgpu.Layout.WGMMA)
    ptx = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)),), return_type=result)
    def run(_: Any, memory: ir.Value) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        thread = intrinsics.fresh_thread_index()
        pointers = _down_own_columns(memory, thread) if transposed else _along_own_rows(memory, thread)
        fours = [
            mgpu.utils.inline_ptx(ptx, pointer, result_types=[i32] * 4, has_side_effects=True, convergent=True)
            for pointer in pointers
        ]
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(ref.dtype))
        layout = plgpu.Layout.WGMMA.to_mgpu()
        registers = np.empty(layout.registers_shape(ref.shape), object)
        for index, word in zip(np.ndindex(registers.shape), itertools.chain(*fours), strict=True):
            registers[index] = mgpu.utils.bitcast(word, pair)
        return from_registers(registers, layout, is_signed=None)

    return run(ref)


def _along_own_rows(memory: ir.Value, thread: ir.Value, *, lower_first: bool = True) -> Iterator[ir.Value]:
    """Each 8 lanes give the rows of one of an instruction's four words: in the upper or lower half, left or right."""
    lower, right = (bit_field(thread, bit, 1) for bit in ((3, 4) if lower_first else (4, 3)))
    row = _sum((bit_field(thread, 0, 3), 1), (lower, WARP_ROWS // 2), (bit_field(thread, 5, 2), WARP_ROWS))
    first = _sum((row, _ROW_BYTES), (arith.xori(right, bit_field(thread, 0, 3)), _CHUNK_BYTES))
    return (_advanced(memory, arith.xori(first, mgpu.c(2 * i * _CHUNK_BYTES, first.type))) for i in range(4))


def _down_own_columns(memory: ir.Value, thread: ir.Value) -> Iterator[ir.Value]:
    """The same for the transpose, in which a warp's rows are 16 of the columns in memory."""
    row = _sum((bit_field(thread, 0, 3), 1), (bit_field(thread, 4, 1), WARP_ROWS // 2))
    chunk = _sum((bit_field(thread, 3, 1), 1), (bit_field(thread, 5, 2), 2))
    first = _sum((row, _ROW_BYTES), (arith.xori(chunk, bit_field(thread, 0, 3)), _CHUNK_BYTES))
    return (_advanced(memory, arith.addi(first, mgpu.c(i * WARP_ROWS * _ROW_BYTES, first.type))) for i in range(4))


def _sum(*terms: tuple[ir.Value, int]) -> ir.Value:
    return functools.reduce(arith.addi, (arith.muli(count, mgpu.c(size, count.type)) for count, size in terms))


def _advanced(memory: ir.Value, size: ir.Value) -> ir.Value:
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memory), [size], ir.IntegerType.get_signless(8))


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

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), SCALAR_LAYOUT))
    def run(_: Any, memory: ir.Value, first: Any) -> None:
        mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(memory), first.registers.item(), has_side_effects=True)

    run(ref, first)


def in_order(values: Array, tile: Fragment) -> Array:
    """Reorders float32 values that `store` wrote, and that are now in a streaming tile with runs of 8."""
    if jax_private.interpreting():
        return values
    assert tile.run == STRIP and values.dtype == jnp.float32
    return intrinsics.permute_runs(values, tile, [i // 2 + i % 2 * STRIP // 2 for i in range(STRIP)])
