"""The one product of latent attention that Pallas does not offer."""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import nvvm

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Int
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.device.mosaic_private import from_registers
from pallas_kernels.tiled.memory.tiles import Tiles

_WIDEST = 256  # columns of one product


def issue_own_product(total: Array, tiles: Tiles, slot: Int, left_panel: int) -> Array:
    """Starts total + one panel of a tile of 64 rows @ as many of the tile's first columns as `total` has.

    Only `awaited` may read the result. Pallas takes a right operand that is several panels wide only with a left one
    in registers.
    """
    tile = tiles.band(slot)
    width = total.shape[1]
    if jax_private.interpreting():
        return total + tiles.panel(slot, left_panel)[...].astype(F32) @ tile[:, :width].astype(F32)
    transforms = plgpu.TilingTransform((ROWS, PANEL)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    types = plgpu.Layout.WGMMA, plgpu.RefType(transforms)

    @plgpu.inline_mgpu(arg_types=types, return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, types[0]))
    def multiply(_: Any, total: Any, memory: ir.Value) -> Any:
        def columns(start: int, count: int) -> ir.Value:
            return mgpu.memref_slice(memory, (slice(None), mgpu.ds(start // PANEL, count // PANEL)))

        pieces = [(start, min(_WIDEST, width - start)) for start in range(0, width, _WIDEST)]
        sums = [mgpu.WGMMAAccumulator.from_registers(total[:, start : start + count]) for start, count in pieces]
        sums = [
            mgpu.wgmma(x, columns(left_panel * PANEL, PANEL), columns(*own))
            for x, own in zip(sums, pieces, strict=True)
        ]
        nvvm.wgmma_commit_group_sync_aligned()
        registers = np.concatenate([x.value.registers for x in sums], axis=1)
        return from_registers(registers, total.layout, is_signed=None)

    return multiply(total, tile)
