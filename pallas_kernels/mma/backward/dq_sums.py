"""The float32 sums to which all blocks of the fast backward pass add their shares of q's gradient, in any order.

Before Hopper an atomic addition takes one number from each thread, and a warp then has four from each of 8 rows. So
those lie together: each 8 columns make two *planes* of [rows, 4], one of the even columns and one of the odd. The
kernel here ends the pass with d_q = round(scale * sums), in tiles of 32 rows of one head.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.core import jax_private, sized
from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.device import indexed, intrinsics, parameters
from pallas_kernels.device.fragments import LANES, PANEL, ROWS, SCALAR_LAYOUT, STRIP, WARP_ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.packed_words import split_by, times
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.scores import Scalar
from pallas_kernels.tiled.memory.copies import global_address
from pallas_kernels.tiled.memory.tiles import panels_for

_PER_ROW = STRIP // 2  # numbers in a plane
_PLANES = PANEL // _PER_ROW  # of a panel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AtomicSums:
    values: Ref  # [heads, planes, rows, 4]

    @classmethod
    def of(cls, problem: Attention) -> "AtomicSums":
        rows, heads, dim = problem.q.shape
        return cls(jax.ShapeDtypeStruct((heads, panels_for(dim) * _PLANES, rows + rows % 2, _PER_ROW), F32))

    def clear(self, head: Array, first_row: Array, count: Array, most: int) -> None:
        """The tile has planes on its rows."""
        tile = Fragment.streaming(most * _PER_ROW, run=_PER_ROW, rows=self.values.shape[1])
        token, column = split(tile.column_numbers(), _PER_ROW)
        index = head, tile.per_row(tile.row_numbers()), jnp.where(token < count, first_row + token, -1), column
        indexed.scatter(self.values, index, tile.full(0.0), tile.layout, runs=True)

    def add(self, head: Array, first_row: Array, panel: Int, square: Array, kept: tuple[Array, Array]) -> None:
        """Adds a range of a square's rows. The others may hold NaN, and belong to another request."""
        if jax_private.interpreting():  # it runs one block at a time
            planes = self.values.at[head, pl.ds(panel * _PLANES, _PLANES)]
            row = jnp.arange(ROWS)
            row = jnp.where((row >= kept[0]) & (row < kept[1]), row + first_row, planes.shape[1])
            shares = square.reshape(ROWS, -1, _PER_ROW, 2).transpose(1, 3, 0, 2).reshape(_PLANES, ROWS, _PER_ROW)
            planes[...] = planes[...].at[:, row].add(shares, mode="drop")
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA, *[SCALAR_LAYOUT] * 5))
        def add(_: Any, memory: ir.Value, square: Any, *scalars: Any) -> None:
            _add_square(memory, self.values, square, *(x.registers.item() for x in scalars))

        add(sized.memory_of(self.values), square, head, jnp.int32(panel * _PLANES), first_row, *kept)

    def finish(self, problem: Attention) -> Array:
        """Returns the gradient of q."""
        rows, heads, dim = problem.q.shape
        tile = Fragment.streaming(panels_for(dim) * PANEL, rows=32)
        half = tile.halved()

        def body(inputs: tuple[Ref, Scalar], gradient: Ref, _scratch: None) -> None:
            sums, scale = inputs
            block, head = split(block_index(), heads)
            strip, column = split(half.column_numbers(), _PER_ROW)
            row = half.per_row(half.row_numbers() + block * tile.rows)
            even, odd = (
                indexed.gather(sums, (head, 2 * strip + i, row, column), half.layout, runs=True) for i in (0, 1)
            )
            values = intrinsics.interleave(even, odd, tile) * scale[0]
            indexed.store_rows(gradient, (tile.row_numbers() + block * tile.rows, head), values, tile)

        inputs = self.values, problem.scores.scale
        return launch("round_atomic_sums", body, inputs, like(problem.q), blocks=pl.cdiv(rows, tile.rows) * heads)


def _add_square(memory: ir.Value, sums: Ref, square: Any, *scalars: ir.Value) -> None:
    head, first_plane, first_row, first, end = scalars
    row_bytes = 4 * _PER_ROW
    plane_bytes = sums.shape[2] * row_bytes
    warp, lane = split_by(intrinsics.fresh_thread_in_warpgroup(), LANES)
    own, column = split_by(lane, _PER_ROW)
    upper = arith.addi(times(warp, WARP_ROWS), own)
    address = global_address(memory, sums, (head, first_plane, arith.addi(first_row, upper), column))
    for i, pair in enumerate(intrinsics.runs_of(square)):
        strip, lower = divmod(i, 2)
        row = arith.addi(upper, mgpu.c(8 * lower, upper.type))
        is_kept = arith.andi(
            arith.cmpi(arith.CmpIPredicate.sge, row, first), arith.cmpi(arith.CmpIPredicate.slt, row, end)
        )
        for parity, value in enumerate(pair):
            plane = arith.addi(address, parameters.scalar((2 * strip + parity) * plane_bytes, 64))
            ptx = f"@$0 red.global.add.f32 [$1 + {8 * lower * row_bytes}], $2;"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [is_kept, plane, value], ptx, "b,l,f", has_side_effects=True)
