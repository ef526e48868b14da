"""Lets a sweep read a quantised cache: the warpgroup that fetches also turns each tile into 16-bit floats."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.problems.attention import Attention
from pallas_kernels.tiled.memory.dequantise import Dequantiser
from pallas_kernels.tiled.memory.kv_stream import KeyStream, allocate_quantised_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


def allocate_dequantised_pipelines(
    keys: Any, dtype: DTypeLike, rows: int, stages: int, consumers: int
) -> tuple[Pipeline, Pipeline]:
    """Values that need no scale or zero point are all exact in float16, to which they convert fastest."""
    k = Tiles.allocate(stages, rows, keys.dims[0], dtype)
    v = Tiles.allocate(
        stages,
        rows,
        keys.dims[1],
        jnp.float16 if keys.v_coding.is_plain else dtype,
        banded=True,
    )
    return Pipeline.allocate(k, stages, copies=1, consumers=consumers), Pipeline.allocate(
        v, stages, copies=1, consumers=consumers
    )


def allocate_stored_pipelines(problem: Attention, rows: int) -> tuple[Pipeline, ...]:
    """K and V each have one stored slot, which TMA refills while the other is read. Wide ones take turns in one."""
    pipelines = allocate_quantised_pipelines(problem.keys, rows, 1)
    return pipelines[:1] if problem.is_wide else pipelines


def fill_dequantised(
    stream: KeyStream, quantised: tuple[Pipeline, ...], keys: Any, head: Array, sides: Sequence[int] = (0, 1)
) -> None:
    """Fills all the stream's steps, for those `sides` of K and V."""
    total = stream.tiles.total

    def dequantise(i: Array, source: Any, side: int) -> None:
        step = stream.first_step + i
        coding = (keys.k_coding, keys.v_coding)[side]
        dequantiser = Dequantiser.of(source.tiles, coding, keys, stream.request, head, stream.tiles.first_key(i))

        def write(tiles: Tiles, slot: Array, barrier: Ref) -> None:
            dequantiser.write(source.wait(step), tiles, slot, tiles.panels)
            plgpu.commit_smem()  # the tensor cores see the new tile, and every warp has finished with its source
            plgpu.barrier_arrive(barrier)

        (stream.k, stream.v)[side].fill(step, write)

    def side_by_side(i: Array) -> None:
        ahead = stream.loads(keys, head, jnp.minimum(i + 1, total - 1))
        for side in sides:
            dequantise(i, quantised[side], side)
            pl.when(i + 1 < total)(functools.partial(quantised[side].fill, stream.first_step + i + 1, ahead[side]))

    def in_turns(i: Array) -> None:
        (source,) = quantised
        values = stream.loads(keys, head, i).v
        dequantise(i, source, 0)
        source.fill(0, values)
        ahead = stream.loads(keys, head, jnp.minimum(i + 1, total - 1)).k
        dequantise(i, source, 1)
        pl.when(i + 1 < total)(lambda: source.fill(0, ahead))

    first = stream.loads(keys, head, 0)
    for side in sides[: len(quantised)]:
        quantised[side].fill(stream.first_step, first[side])
    step = side_by_side if len(quantised) == 2 else in_turns
    pl.loop(0, total)(lambda i: step(intrinsics.uniform(i)))
