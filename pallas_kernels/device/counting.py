"""Lets a warpgroup count along a row of numbers: which have a flag, and how many fall in each bin."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, memref, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Ref
from pallas_kernels.device.fragments import LANES, SCALAR_LAYOUT, WARPS, Fragment
from pallas_kernels.device.intrinsics import runs_of
from pallas_kernels.device.mosaic_private import from_registers
from pallas_kernels.device.packed_words import split_by

THREADS = WARPS * LANES
_LAYOUT = Fragment.streaming(LANES, run=1).layout


class Ranks(NamedTuple):
    before: Array  # how many flags are set before each
    total: Array


class Stretch(NamedTuple):
    """A piece of a row, as a tile of which each warp has one line. Neighbours are in neighbouring lanes."""

    per_thread: int

    @staticmethod
    def allocate_scratch() -> Any:
        return plgpu.SMEM((WARPS,), jnp.int32)

    @property
    def size(self) -> int:
        return THREADS * self.per_thread

    @property
    def tile(self) -> Fragment:
        return Fragment(WARPS, LANES * self.per_thread, _LAYOUT)

    def numbers(self) -> Array:
        tile = self.tile
        return tile.per_row(tile.row_numbers() * tile.columns) + tile.column_numbers()

    def ranks(self, flags: Array, scratch: Ref) -> Ranks:
        if jax_private.interpreting():
            return Ranks(jnp.cumsum(flags, dtype=jnp.int32).reshape(flags.shape) - flags, flags.sum(dtype=jnp.int32))
        int32 = jnp.dtype(jnp.int32)
        types = plgpu.ShapeDtypeStruct(flags.shape, int32, _LAYOUT), plgpu.ShapeDtypeStruct((), int32, SCALAR_LAYOUT)

        @plgpu.inline_mgpu(arg_types=(_LAYOUT, plgpu.RefType()), return_type=types)
        def count(_: Any, flags: Any, scratch: ir.Value) -> Any:
            word = ir.IntegerType.get_signless(32)
            earlier_lanes = mgpu.utils.inline_ptx("mov.u32 $0, %lanemask_lt;", result_types=word)
            in_warp = mgpu.c(0, word)
            ranks = []
            for (flag,) in runs_of(flags):
                ptx = "vote.sync.ballot.b32 $0, $1, 0xffffffff;"
                votes = mgpu.utils.inline_ptx(ptx, flag, result_types=word, has_side_effects=True)
                ranks.append(arith.addi(in_warp, math.ctpop(arith.andi(votes, earlier_lanes))))
                in_warp = arith.addi(in_warp, math.ctpop(votes))
            earlier_warps, total = _across_warps(in_warp, scratch)
            registers = np.empty(flags.registers.shape, object)
            for index, rank in zip(np.ndindex(registers.shape), ranks, strict=True):
                registers[index] = vector.broadcast(ir.VectorType.get((1,), word), arith.addi(earlier_warps, rank))
            everyone = mgpu.FragmentedArray.splat(total, (), is_signed=True)
            return from_registers(registers, flags.layout, is_signed=True), everyone

        return Ranks(*count(plgpu.layout_cast(flags, _LAYOUT), scratch))

    @staticmethod
    def anywhere(in_warp: Array, scratch: Ref) -> Array:
        """Returns whether any warp has a number other than 0."""
        least = Stretch(per_thread=1)
        return least.ranks(least.tile.full(in_warp) != 0, scratch).total > 0

    def tally(self, counts: Ref, bins: Array, flags: Array) -> None:
        """Adds 1 to counts[bin] in shared memory, wherever the flag is set. It includes no barrier."""
        if jax_private.interpreting():
            counts[...] = counts[...].at[bins].add(flags.astype(jnp.int32))
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _LAYOUT, _LAYOUT))
        def add(_: Any, counts: ir.Value, bins: Any, flags: Any) -> None:
            for (number,), (flag,) in zip(runs_of(bins), runs_of(flags), strict=True):
                place = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(counts), [number], number.type)
                mgpu.utils.inline_ptx("@$1 red.shared.add.u32 [$0], 1;", place, flag, has_side_effects=True)

        add(counts, *(plgpu.layout_cast(x, _LAYOUT) for x in (bins, flags)))


def _across_warps(own: ir.Value, scratch: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the sum of the earlier warps' numbers, and that of all."""
    index = ir.IndexType.get()
    warp, _ = split_by(split_by(mgpu.utils.thread_idx(), THREADS)[1], LANES)
    mgpu.warpgroup_barrier()  # every warp has read the numbers before
    memref.store(own, scratch, [arith.index_cast(index, warp)])
    mgpu.warpgroup_barrier()  # every warp sees these
    earlier = total = mgpu.c(0, own.type)
    for other in range(WARPS):
        earlier = arith.select(arith.cmpi(arith.CmpIPredicate.eq, warp, mgpu.c(other, warp.type)), total, earlier)
        total = arith.addi(total, memref.load(scratch, [mgpu.c(other, index)]))
    return earlier, total
