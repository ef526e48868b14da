"""Moves a tensor-core tile of [64, 64] between registers and global memory, 16 bytes to a thread.

In that layout a thread has two neighbours, so 16-bit values would take four times as many accesses, each to half of a
sector. Here the four lanes of a row exchange their pairs instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.mosaic_private import from_registers

_IN_PAIRS = Fragment(ROWS, PANEL)
_IN_RUNS = Fragment(ROWS, PANEL, plgpu.Layout.WGMMA_UPCAST_4X)
_QUAD = 4


def load_squares(places: Sequence[tuple[Ref, Int]], index: tuple[Any, ...]) -> list[Array]:
    """It is `indexed.load_rows` for each array and first column, on rows that are multiples of 8 elements.

    All loads start before the first exchange waits for one.
    """
    tiles = [_IN_RUNS if _gains(source) else _IN_PAIRS for source, _ in places]
    loaded = [indexed.load_rows(ref, index, tile, column) for (ref, column), tile in zip(places, tiles, strict=True)]
    return [x if tile is _IN_PAIRS else _exchanged(x, tile, _IN_PAIRS) for x, tile in zip(loaded, tiles, strict=True)]


def store_square(destination: Ref, index: tuple[Any, ...], value: Array, first_column: Int) -> None:
    if not _gains(destination):
        return indexed.store_rows(destination, index, value, _IN_PAIRS, first_column)
    in_runs = _exchanged(value.astype(destination.dtype), _IN_PAIRS, _IN_RUNS)
    return indexed.store_rows(destination, index, in_runs, _IN_RUNS, first_column)


def _gains(ref: Ref) -> bool:
    return ref.dtype.itemsize == 2 and not jax_private.interpreting()


def _exchanged(values: Array, old: Fragment, new: Fragment) -> Array:
    result = plgpu.ShapeDtypeStruct(new.shape, values.dtype, new.layout)

    @plgpu.inline_mgpu(arg_types=(old.layout,), return_type=result)
    def exchange(_: Any, values: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        as_words = [vector.bitcast(ir.VectorType.get((old.run // 2,), word), x) for x in values.registers.flat]
        words = np.array([vector.extract(x, [], [i]) for x in as_words for i in range(old.run // 2)], object)
        # Each 32 columns have four words of the upper row, and four of the lower. In pairs, those alternate.
        by_row = words.reshape(-1, _QUAD, 2).swapaxes(1, 2) if old is _IN_PAIRS else words
        turned = np.array([_transposed(list(own)) for own in by_row.reshape(-1, _QUAD)], object)
        turned = turned.reshape(-1, 2, _QUAD).swapaxes(1, 2) if new is _IN_PAIRS else turned
        layout = new.layout.to_mgpu()
        registers = np.empty(layout.registers_shape(new.shape), object)
        for index, own in zip(np.ndindex(registers.shape), turned.reshape(-1, new.run // 2), strict=True):
            run = vector.from_elements(ir.VectorType.get((len(own),), word), list(own))
            registers[index] = vector.bitcast(ir.VectorType.get((new.run,), values.mlir_dtype), run)
        return from_registers(registers, layout, is_signed=None)

    return exchange(plgpu.layout_cast(values, old.layout))


def _transposed(words: list[ir.Value]) -> list[ir.Value]:
    """Word i of lane j becomes word j of lane i, among each four lanes."""
    lane = mgpu.utils.thread_idx()
    for distance in (1, 2):
        bit = mgpu.c(distance, lane.type)
        has_bit = arith.cmpi(arith.CmpIPredicate.eq, arith.andi(lane, bit), bit)
        ptx = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
        for low in (i for i in range(_QUAD) if not i & distance):
            high = low + distance
            given = arith.select(has_bit, words[low], words[high])
            taken = mgpu.utils.inline_ptx(ptx, given, result_types=given.type, has_side_effects=True)
            words[low] = arith.select(has_bit, taken, words[low])
            words[high] = arith.select(has_bit, words[high], taken)
    return words
