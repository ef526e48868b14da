"""Lets a sweep read a quantised cache: the warpgroup that fetches also turns each tile into one of q's type."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import Keys
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.tiled.memory.dequantise import Dequantiser
from pallas_kernels.tiled.memory.kv_stream import KeyStream, allocate_quantised_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


def allocate_dequantised_pipelines(
    keys: Keys, dtype: DTypeLike, rows: int, stages: int, consumers: int
) -> tuple[Pipeline, Pipeline]:
    k, v = (Tiles.allocate(stages, rows, dim, dtype, banded=bool(i)) for i, dim in enumerate(keys.dims))
    return Pipeline.allocate(k, stages, copies=1, consumers=consumers), Pipeline.allocate(
        v, stages, copies=1, consumers=consumers
    )


def allocate_stored_pipelines(problem: Attention, rows: int) -> tuple[Pipeline, ...]:
    """K and V each have one stored slot, which TMA refills while the other is read. Wide ones take turns in one."""
    pipelines = allocate_quantised_pipelines(problem.keys, rows, 1)
    return pipelines[:1] if problem.is_wide else pipelines


def fill_dequantised(stream: KeyStream, quantised: tuple[Pipeline, ...], keys: Any, head: Array) -> None:
    """Fills all the stream's steps."""
    total = stream.tiles.total

    def dequantise(i: Array, source: Any, coding: Coding, destination: Pipeline) -> None:
        step = stream.first_step + i
        dequantiser = Dequantiser.of(source.tiles, coding, keys, stream.request, head, stream.tiles.first_key(i))

        def write(tiles: Tiles, slot: Array, barrier: Ref) -> None:
            dequantiser.write(source.wait(step), tiles, slot, tiles.panels)
            plgpu.commit_smem()  # the tensor cores see the new tile, and every warp has finished with its source
            plgpu.barrier_arrive(barrier)

        destination.fill(step, write)

    def side_by_side(i: Array) -> None:
        ahead = stream.loads(keys, head, jnp.minimum(i + 1, total - 1))
        codings = keys.k_coding, keys.v_coding
        for source, coding, destination, load in zip(quantised, codings, (stream.k, stream.v), ahead, strict=True):
            dequantise(i, source, coding, destination)
            pl.when(i + 1 < total)(functools.partial(source.fill, stream.first_step + i + 1, load))

    def in_turns(i: Array) -> None:
        (source,) = quantised
        values = stream.loads(keys, head, i).v
        dequantise(i, source, keys.k_coding, stream.k)
        source.fill(0, values)
        ahead = stream.loads(keys, head, jnp.minimum(i + 1, total - 1)).k
        dequantise(i, source, keys.v_coding, stream.v)
        pl.when(i + 1 < total)(lambda: source.fill(0, ahead))

    for source, load in zip(quantised, stream.loads(keys, head, 0), strict=False):
        source.fill(stream.first_step, load)
    step = side_by_side if len(quantised) == 2 else in_turns
    pl.loop(0, total)(lambda i: step(intrinsics.uniform(i)))
