"""Sums that the threads of each warp take among themselves, with no barrier."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Ref
from pallas_kernels.device.fragments import LANES, ROWS, SCALAR_LAYOUT, WARP_ROWS, WARPS
from pallas_kernels.device.intrinsics import fresh_thread_index, runs_of
from pallas_kernels.device.mosaic_private import from_registers
from pallas_kernels.device.packed_words import bit_field


def running_sums(values: Array, layout: Any, *, reverse: bool = False, inclusive: bool = True) -> Array:
    """Returns the prefix sums of an int32 or float32 vector that each warp holds, one run to a thread.

    In `reverse` they start from its end. Unless they are `inclusive`, each leaves out its own entry.
    """
    step = -1 if reverse else 1
    if jax_private.interpreting():
        sums = jnp.cumsum(values[::step])
        return (sums if inclusive else jnp.concatenate([jnp.zeros(1, sums.dtype), sums[:-1]]))[::step]
    is_float = values.dtype == jnp.float32
    add = arith.addf if is_float else arith.addi

    def from_earlier(value: ir.Value, distance: int) -> ir.Value:
        """Returns the value of the lane that comes so much earlier, or 0."""
        direction, bound = ("down", LANES - 1) if reverse else ("up", 0)
        shuffle = f"shfl.sync.{direction}.b32 x|p, $1, {distance}, {bound}, 0xffffffff;"
        ptx = f"{{ .reg .b32 x; .reg .pred p; {shuffle} selp.b32 $0, x, 0, p; }}"
        return mgpu.utils.inline_ptx(ptx, value, result_types=value.type, has_side_effects=True)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout))
    def scan(_: Any, values: Any) -> Any:
        (run,) = runs_of(values)
        own = list(itertools.accumulate(run[::step], add))
        total = own[-1]
        for distance in (1, 2, 4, 8, 16):
            total = add(total, from_earlier(total, distance))
        earlier = from_earlier(total, 1) if is_float else arith.subi(total, own[-1])
        sums = [add(earlier, x) for x in own]
        sums = sums if inclusive else [earlier, *sums[:-1]]
        registers = values.registers.copy()
        registers.flat[0] = vector.from_elements(registers.flat[0].type, sums[::step])
        return from_registers(registers, values.layout, is_signed=values.is_signed)

    return scan(plgpu.layout_cast(values, layout))


def store_column_sums(ref: Ref, first_column: Array, tile: Array) -> None:
    """Sums each warp's 16 rows of a float32 tensor-core tile of [64, 32], into its row of `ref` in shared memory.

    Eight lanes hold the same eight columns. In each of three rounds, a lane gives half of its columns to a partner.
    """
    assert tile.shape == (ROWS, LANES)
    if jax_private.interpreting():
        return ref.at[:, pl.ds(first_column, LANES)].set(tile.reshape(WARPS, WARP_ROWS, LANES).sum(axis=1))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR_LAYOUT, plgpu.Layout.WGMMA))
    def store(_: Any, memory: ir.Value, first_column: Any, tile: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        thread = fresh_thread_index()
        bits = functools.partial(bit_field, thread)
        runs = runs_of(tile)
        sums = [
            arith.addf(*pair) for rows in zip(runs[::2], runs[1::2], strict=True) for pair in zip(*rows, strict=True)
        ]
        for bit in (4, 3, 2):
            keeps_last = arith.cmpi(arith.CmpIPredicate.ne, bits(bit, 1), mgpu.c(0, i32))
            halves = zip(sums[: len(sums) // 2], sums[len(sums) // 2 :], strict=True)
            ptx = f"shfl.sync.bfly.b32 $0, $1, {1 << bit}, 31, 0xffffffff;"
            sums = []
            for first, last in halves:
                given = arith.select(keeps_last, first, last)
                taken = mgpu.utils.inline_ptx(ptx, given, result_types=given.type, has_side_effects=True)
                sums.append(arith.addf(arith.select(keeps_last, last, first), taken))

        column = first_column.registers.item()
        for part, size in ((bits(3, 2), 8), (bits(0, 2), 2), (bits(2, 1), 1)):
            column = arith.addi(column, arith.muli(part, mgpu.c(size, i32)))
        memref.store(sums[0], memory, [arith.index_cast(ir.IndexType.get(), i) for i in (bits(5, 2), column)])

    return store(ref, first_column, tile)
