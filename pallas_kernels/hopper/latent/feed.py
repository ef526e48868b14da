"""Keeps a pipeline full of 16-bit tiles of a latent cache. One of its two consumers does this in passing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.device.machine import Load
from pallas_kernels.hopper.key_copies import keys_per_copy, tile_arrivals
from pallas_kernels.problems.keys import Keys
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.quantised_tiles import QuantisedTiles
from pallas_kernels.tiled.memory.tiles import Tiles, tile_bytes

_MOST_STAGES = 6
_FIRST_TILES = 2  # that are asked for before any has come. With more, all blocks get their second tile late


def allocate_pipelines(keys: Keys, dtype: DTypeLike, room: int) -> tuple[Pipeline, Pipeline | None]:
    """Returns the pipeline that the tensor cores read, and for fp8 also the one that copies fill."""
    width, latent_dim = keys.dims
    with_weights = max(width, latent_dim + PANEL)

    def allocate(count: int) -> Tiles:
        return Tiles.allocate(count, ROWS, with_weights, dtype).narrowed(width)

    if not keys.is_quantised:
        stages = min(_MOST_STAGES, room // tile_bytes(ROWS, with_weights))
        tiles = allocate(stages)
        return Pipeline.allocate(tiles, stages, copies=tile_arrivals(keys, tiles), consumers=2), None
    columns = (
        2 * PANEL if keys_per_copy(keys) % 2 or width % (2 * PANEL) == 0 else PANEL
    )  # TMA writes at multiples of 128 bytes
    room -= 2 * tile_bytes(ROWS, with_weights)
    stages = min(_MOST_STAGES, room // (ROWS * columns * pl.cdiv(width, columns)))
    quantised = QuantisedTiles.in_panels(stages, ROWS, keys.k, columns)
    stored = Pipeline.allocate(quantised, stages, copies=tile_arrivals(keys, quantised))
    return Pipeline.allocate(allocate(2), 2, copies=1, consumers=2), stored


class Feed(NamedTuple):
    """An fp8 tile is dequantised one step before it is needed."""

    stream: KeyStream
    quantised: Pipeline | None
    keys: Keys

    def ask(self) -> None:
        """Asks for the first tiles. It comes before `start`, and may come before the end of the task before."""
        self._fill(0, _FIRST_TILES if self.quantised is None else self.quantised.stages)

    def start(self) -> None:
        stream = self.stream
        if self.quantised is not None:
            return self._dequantise(self.quantised, stream.tiles.total * 0)
        stream.k.wait(stream.first_step)
        self._fill(_FIRST_TILES, stream.k.stages)

    def _fill(self, first: int, end: int) -> None:
        pipeline = self.quantised or self.stream.k
        steps = pl.loop(first, jnp.minimum(end, self.stream.tiles.total))
        steps(lambda i: pipeline.fill(self.stream.first_step + i, self._load(i)))

    def dequantise_next(self, i: Array) -> None:
        """Comes before the caller's product with tile i."""
        if (quantised := self.quantised) is not None:
            pl.when(i + 1 < self.stream.tiles.total)(lambda: self._dequantise(quantised, i + 1))

    def prepare_refill(self, i: Array) -> Callable[[], None]:
        """Comes while that product runs. Returns what is left to do once tile i is released."""
        if self.quantised is not None:
            return lambda: None
        refill = self._refill(self.stream.k, i)

        # `start` waited for a tile, and a consumer that does so must wait for all.
        @pl.when(i > 0)
        def _() -> None:
            self.stream.keys(i)

        return refill

    def _dequantise(self, quantised: Any, i: Array) -> None:
        step = self.stream.first_step + i

        def write(tiles: Tiles, slot: Array, barrier: Ref) -> None:
            quantised.tiles.dequantise_into(quantised.wait(step), tiles, slot)
            plgpu.commit_smem()  # the tensor cores see the new tile, and every warp has finished with its source
            plgpu.barrier_arrive(barrier)

        refill = self._refill(quantised, i)
        self.stream.k.fill(step, write)
        refill()

    def _refill(self, pipeline: Pipeline, i: Array) -> Callable[[], None]:
        """Looks up the next pages for the slot of tile i, and returns their copy. Work in between hides the wait."""
        ahead = i + pipeline.stages
        total = self.stream.tiles.total
        load = self._load(jnp.minimum(ahead, total - 1))
        return lambda: pl.when(ahead < total)(lambda: pipeline.fill(self.stream.first_step + ahead, load))

    def _load(self, i: Int) -> Load:
        return self.stream.loads(self.keys, self.stream.request.index * 0, i).k
