"""Lays V out for a product with weights in fp8, which the tensor cores take only along the summed axis.

    transposed [tiles, heads, value dim, 128] = v [128 keys, value dim].T, for each tile of each request's keys

A block takes one tile of one head. Keys that no query sees become zeros, and all are in the order of `as_operand`.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.core import jax_private
from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.intrinsics import join_warps, runs_of
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import Window
from pallas_kernels.device.mosaic_private import from_registers
from pallas_kernels.device.packed_words import run_ptx
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import ContiguousKeys
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles, padded_width

KEYS = 2 * ROWS
_OPERAND = Fragment(ROWS, ROWS, plgpu.Layout.WGMMA_8BIT)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TransposedKeys(ContiguousKeys):
    """Its v is the transposed array, whose rows are padded to whole panels beyond `value_dim`."""

    value_dim: int = field(default=0, metadata={"static": True})

    @property
    def dims(self) -> tuple[int, int]:
        return super().dims[0], self.value_dim

    def allocate_values(self, stages: int, consumers: int) -> Pipeline:
        tiles = Tiles.allocate(stages, self.v.shape[2], KEYS, FP8)
        return Pipeline.allocate(tiles, stages, copies=1, consumers=consumers)

    def fill(self, stream: KeyStream, head: Array) -> None:
        """Fills all the stream's steps."""

        @pl.loop(0, stream.tiles.total)
        def _(i: Array) -> None:
            tile = _tile_of(self, stream.request.index, stream.tiles.first_key(i))
            source = Window(self.v, (tile, head, pl.ds(0, self.v.shape[2])))
            loads = stream.loads(self, head, i)
            stream.fill(i, loads._replace(v=lambda tiles, slot, barrier: tiles.load(slot, 0, source, barrier)))


def _tile_of(keys: ContiguousKeys, request: Array, key: Array) -> Array:
    return TileSchedule(keys.segments, KEYS).first_task(request) + divide(key, KEYS)


def transposed_keys(problem: Attention) -> TransposedKeys:
    keys = problem.keys
    assert isinstance(keys, ContiguousKeys)
    width = padded_width(problem.value_dim)
    in_runs = Fragment(ROWS, width, plgpu.Layout.WGMMA_UPCAST_4X)

    def schedule(keys: Any) -> TileSchedule:
        return TileSchedule(keys.segments, KEYS, keys.heads, keys.heads, ascending=True)

    def body(problem: Attention, result: Ref, scratch: tuple[Tiles, Tiles]) -> None:
        squares, transposed = scratch
        keys: Any = problem.keys
        request, head, first_key, exists = schedule(keys).locate(block_index())

        @pl.when(exists)
        def _() -> None:
            first, end = problem.request(request).live_keys()
            bands = range(KEYS // ROWS)
            numbers = (in_runs.row_numbers() + first_key + band * ROWS for band in bands)
            rows = (jnp.where((key >= first) & (key < end), keys.segments.start(request) + key, -1) for key in numbers)
            for band, values in enumerate([indexed.load_rows(keys.v, (row, head), in_runs) for row in rows]):
                squares.write(band, values)
            join_warps()  # each reads columns that all have written
            for panel in range(squares.panels):
                halves = [squares.read_square(band, panel, transposed=True).astype(F32) for band in bands]
                transposed.square(0, panel, 0)[...] = as_operand(jnp.concatenate(halves, axis=1))
            plgpu.commit_smem()  # TMA sees the tile
            transposed.store(0, 0, Window(result, (_tile_of(keys, request, first_key), head, pl.ds(0, width))))
            plgpu.commit_smem_to_gmem_group()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    shape = TileSchedule(keys.segments, KEYS).tasks, keys.heads, width, KEYS
    scratch = Tiles.allocate(KEYS // ROWS, ROWS, width, jnp.bfloat16), Tiles.allocate(1, width, KEYS, FP8)
    options: dict[str, Any] = {"blocks": schedule(keys).tasks, "scratch": scratch, "manual_barriers": True}
    result = jax.ShapeDtypeStruct(shape, FP8)
    v = launch("transpose_values", body, problem, result, **options)
    return TransposedKeys(keys.k, v, keys.segments, keys.k_rope, problem.value_dim)


def as_operand(values: Array) -> Array:
    """Rounds a float32 tile to fp8, in the layout of a left operand. No value leaves its thread.

    So the columns change places: of every 16, a thread that had 2t, 2t + 1, 2t + 8 and 2t + 9 has them at 4t to 4t + 3.
    """
    if jax_private.interpreting():
        return values.astype(FP8)
    result = plgpu.ShapeDtypeStruct(values.shape, FP8, _OPERAND.layout)
    pairs = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    ptx = f"{{ .reg .b16 low, high; {pairs} mov.b32 $0, {{low, high}}; }}"

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def convert(_: Any, values: Any) -> Any:
        runs = runs_of(values)  # strip by strip, the upper row first
        layout = _OPERAND.layout.to_mgpu()
        kind = ir.VectorType.get((4,), mgpu.utils.dtype_to_ir_type(FP8))
        registers = np.empty(layout.registers_shape(values.shape), object)
        for number, index in enumerate(np.ndindex(registers.shape)):
            first = 2 * number - number % 2
            (word,) = run_ptx(ptx, [ir.IntegerType.get_signless(32)], runs[first] + runs[first + 2], "=r,f,f,f,f")
            registers[index] = mgpu.utils.bitcast(word, kind)
        return from_registers(registers, layout, is_signed=None)

    return convert(values)
