"""Keeps a ring full of 16-bit tiles of a latent cache. One of its two readers does this in passing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.hopper.memory.kv_stream import KeyStream, keys_per_copy, tile_arrivals
from pallas_kernels.hopper.memory.pipeline import Load, Ring
from pallas_kernels.hopper.memory.quantised_tiles import NarrowTiles
from pallas_kernels.hopper.memory.tiles import Tiles, tile_bytes
from pallas_kernels.problems.keys import Keys

_MOST_STAGES = 6
_FIRST_TILES = 2  # that are asked for before any has come. With more, all blocks get their second tile late


def allocate_rings(keys: Keys, dtype: DTypeLike, room: int) -> tuple[Ring, Ring | None]:
    """The ring that the tensor cores read, and for fp8 the one that TMA fills."""
    width = keys.dims[0]
    if not keys.is_quantised:
        stages = min(_MOST_STAGES, room // tile_bytes(ROWS, width))
        tiles = Tiles.allocate(stages, ROWS, width, dtype)
        return Ring.allocate(tiles, stages, copies=tile_arrivals(keys, tiles), readers=2), None
    columns = (
        2 * PANEL if keys_per_copy(keys) % 2 or width % (2 * PANEL) == 0 else PANEL
    )  # TMA writes at multiples of 128 bytes
    stages = min(_MOST_STAGES, (room - 2 * tile_bytes(ROWS, width)) // (ROWS * columns * pl.cdiv(width, columns)))
    narrow = NarrowTiles.in_panels(stages, ROWS, keys.k, columns)
    wide = Tiles.allocate(2, ROWS, width, dtype)
    return Ring.allocate(wide, 2, copies=1, readers=2), Ring.allocate(
        narrow, stages, copies=tile_arrivals(keys, narrow)
    )


class Feed(NamedTuple):
    """An fp8 tile is widened one step before it is needed."""

    stream: KeyStream
    narrow: Ring | None
    keys: Keys

    def start(self) -> None:
        ring = self.narrow or self.stream.k
        stream = self.stream

        def fill(first: int, end: int) -> None:
            steps = pl.loop(first, jnp.minimum(end, stream.tiles.total))
            steps(lambda i: ring.fill(stream.first_step + i, self._load(i)))

        if self.narrow is not None:
            fill(0, ring.stages)
            return self._widen(self.narrow, stream.tiles.total * 0)
        fill(0, _FIRST_TILES)
        ring.wait(stream.first_step)
        fill(_FIRST_TILES, ring.stages)

    def during[Result](self, i: Array, read: Callable[[], Result]) -> Result:
        """Runs `read`, which releases tile i."""
        if (narrow := self.narrow) is None:
            # `start` waited for a tile, and a reader that does so must wait for all.
            pl.when(i > 0)(lambda: (self.stream.keys(i), None)[1])
            return self._refilling(self.stream.k, i, read)
        pl.when(i + 1 < self.stream.tiles.total)(lambda: self._widen(narrow, i + 1))
        return read()

    def _widen(self, narrow: Any, i: Array) -> None:
        step = self.stream.first_step + i

        def write(tiles: Tiles, slot: Array, barrier: Ref) -> None:
            narrow.tiles.widen_into(narrow.wait(step), tiles, slot)
            plgpu.commit_smem()  # the tensor cores see the wide tile, and every warp has finished with the narrow one
            plgpu.barrier_arrive(barrier)

        self._refilling(narrow, i, lambda: self.stream.k.fill(step, write))

    def _refilling[Result](self, ring: Ring, i: Array, read: Callable[[], Result]) -> Result:
        """The next pages are looked up first, so that `read` hides the wait for them."""
        ahead = i + ring.stages
        total = self.stream.tiles.total
        load = self._load(jnp.minimum(ahead, total - 1))
        result = read()
        pl.when(ahead < total)(lambda: ring.fill(self.stream.first_step + ahead, load))
        return result

    def _load(self, i: Int) -> Load:
        return self.stream.loads(self.keys, self.stream.request.index * 0, i)[0]
