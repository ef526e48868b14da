"""The float32 sums to which all blocks add their shares of the gradient of k or v, in any order.

The L2 cache adds 3.9 TB/s if each 8 lanes bring one line of 128 bytes, and 2.4 TB/s from the tensor cores' layout. One
exchange between lanes gives such lines, with every 16 columns in another order. The sums keep that order to the end.
They have a spare row for each key of a tile, which takes the share of one that does not exist.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.core import jax_private
from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.intrinsics import as_fragment, runs_of
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.mosaic_private import canonical_layout
from pallas_kernels.problems.scores import Dropout
from pallas_kernels.tiled.memory.tiles import padded_width

_NEXT_ROW = 4  # lanes, in the tensor cores' layout


def _lines() -> Fragment:
    """A warp keeps its 16 rows. Each 8 lanes have two neighbouring ones of every 8, and a lane has runs of 4."""
    tiling = plgpu.Tiling(((ROWS, 32), (16, 32), (8, 32), (2, 32), (4,)))
    own = canonical_layout(tiling, warp_dims=(-9,), lane_dims=(-5, -2), vector_dim=-1)
    return Fragment(ROWS, PANEL, plgpu.Layout.TILED(own.tiling, own.warp_dims, own.lane_dims, own.vector_dim))


LINES = _lines()


def zeros_for(array: Any) -> Array:
    return jnp.zeros((math.prod(array.shape[:-1]) + ROWS, padded_width(array.shape[-1])), F32)


def or_spare(places: Array, is_live: Array, rows: int) -> Array:
    """Returns the rows of the sums for a tile of keys, given their `places` among the gradient's `rows`."""
    exists = is_live & (places >= 0) & (places < rows)
    return choose(exists, places, Fragment(ROWS, PANEL).row_numbers() + rows)


def add(sums: Ref, places: Array, lines: Array, panel: int) -> None:
    """Adds a square that is `in_lines`. `places` are those of `or_spare`, in the row layout of `LINES`."""
    indexed.store_rows(sums, (places,), lines, LINES, panel * PANEL, add=True, in_range=True, apart=None)


def rounded(sums: Array, gradient: jax.ShapeDtypeStruct, dropout: Dropout | None) -> Array:
    """Ends the pass. With `dropout`, it makes up for the weights that were dropped. A block takes 16 rows."""
    rows = math.prod(gradient.shape[:-1])
    tile = Fragment.streaming(PANEL, run=2, rows=16).covering(sums.shape[1])

    def body(inputs: tuple[Ref, Dropout | None], result: Ref, _scratch: None) -> None:
        sums, dropout = inputs
        row = tile.row_numbers() + block_index() * tile.rows
        column = tile.column_numbers()
        stored = (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2)
        values = indexed.gather(sums, (tile.per_row(row), stored), tile.layout, runs=True)
        indexed.store_rows(result, (row,), values if dropout is None else values * dropout.factor, tile)

    type_ = jax.ShapeDtypeStruct((rows, gradient.shape[-1]), gradient.dtype)
    made = launch("round_key_sums", body, (sums, dropout), type_, blocks=pl.cdiv(rows, tile.rows))
    return made.reshape(gradient.shape)


def in_lines(square: Array) -> Array:
    """Takes a square from the tensor cores' layout to that of `LINES`."""
    if jax_private.interpreting():
        return square.reshape(ROWS, -1, 2, 4, 2).swapaxes(-2, -3).reshape(square.shape)
    result = plgpu.ShapeDtypeStruct(LINES.shape, jnp.dtype(F32), LINES.layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def exchange(_: Any, square: Any) -> Any:
        thread = mgpu.utils.thread_idx()
        is_odd = arith.trunci(ir.IntegerType.get_signless(1), arith.shrui(thread, mgpu.c(2, thread.type)))
        ptx = f"shfl.sync.bfly.b32 $0, $1, {_NEXT_ROW}, 31, 0xffffffff;"
        pairs = runs_of(square)
        runs: list[list[Any]] = []
        for first in range(0, len(pairs), 8):
            for lower in range(2):
                own = [x for pair in pairs[first + lower : first + 8 : 2] for x in pair]
                of_even_row = []
                of_odd_row = []
                for left, right in zip(own[:4], own[4:], strict=True):
                    given = arith.select(is_odd, left, right)
                    taken = mgpu.utils.inline_ptx(ptx, given, result_types=given.type, has_side_effects=True)
                    of_even_row.append(arith.select(is_odd, taken, left))
                    of_odd_row.append(arith.select(is_odd, right, taken))
                runs += [of_even_row, of_odd_row]
        return as_fragment(runs, LINES)

    return exchange(square)
