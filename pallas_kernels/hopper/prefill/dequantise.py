"""Lets a sweep read a quantised cache: the warpgroup that fetches also turns each tile into one of q's type."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.problems.keys import Keys
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.tiled.memory.dequantise import Dequantiser
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


def allocate_dequantised_pipelines(
    keys: Keys, dtype: DTypeLike, rows: int, stages: int, consumers: int
) -> tuple[Pipeline, Pipeline]:
    k, v = (Tiles.allocate(stages, rows, dim, dtype, banded=bool(i)) for i, dim in enumerate(keys.dims))
    return Pipeline.allocate(k, stages, copies=1, consumers=consumers), Pipeline.allocate(
        v, stages, copies=1, consumers=consumers
    )


def fill_dequantised(stream: KeyStream, quantised: tuple[Pipeline, Pipeline], keys: Any, head: Array) -> None:
    """Fills all the stream's steps. K and V each have one stored slot, which TMA refills while the other is read."""

    def dequantise(i: Array, source: Any, coding: Coding, destination: Pipeline, ahead: Any) -> None:
        step = stream.first_step + i
        dequantiser = Dequantiser.of(source.tiles, coding, keys, stream.request, head, stream.tiles.first_key(i))

        def write(tiles: Tiles, slot: Array, barrier: Ref) -> None:
            dequantiser.write(source.wait(step), tiles, slot, tiles.panels)
            plgpu.commit_smem()  # the tensor cores see the new tile, and every warp has finished with its source
            plgpu.barrier_arrive(barrier)

        destination.fill(step, write)
        pl.when(i + 1 < stream.tiles.total)(lambda: source.fill(step + 1, ahead))

    k, v = quantised
    stream._replace(k=k, v=v).fill(0, stream.loads(keys, head, 0))

    @pl.loop(0, stream.tiles.total)
    def _(i: Array) -> None:
        i = intrinsics.uniform(i)
        ahead = stream.loads(keys, head, jnp.minimum(i + 1, stream.tiles.total - 1))
        for arguments in zip(quantised, (keys.k_coding, keys.v_coding), (stream.k, stream.v), ahead, strict=True):
            dequantise(i, *arguments)
