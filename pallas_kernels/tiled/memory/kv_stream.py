"""Brings one request's keys and values into shared memory, a tile at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.machine import Loads, machine
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import Keys
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.quantised_tiles import QuantisedTiles, quantised_bytes
from pallas_kernels.tiled.memory.tiles import Tiles


def allocate_pipelines(
    keys: Keys, rows: int, stages: int, consumers: int | None = None, *, banded_values: bool = True
) -> tuple[Pipeline, Pipeline]:
    """Returns pipelines for tiles of K and of V."""

    def pipeline(source: Ref, width: int, banded: bool) -> Pipeline:
        tiles = Tiles.allocate(stages, rows, width, source.dtype, banded=banded and machine().takes_bands)
        return Pipeline.allocate(tiles, stages, copies=machine().key_arrivals(keys, tiles), consumers=consumers)

    return pipeline(keys.k, keys.dims[0], False), pipeline(keys.v, keys.dims[1], banded_values)


def allocate_quantised_pipelines(
    keys: Keys, rows: int, stages: int, spares: Sequence[tuple[int, int]] = ((1, 1), (1, 1))
) -> tuple[Pipeline, Pipeline]:
    """Returns pipelines for the stored tiles of a quantised cache, whose spare views have those shapes."""
    run = machine().keys_per_copy(keys)
    k, v = (
        QuantisedTiles.for_pages(stages, rows, x, run, spare) for x, spare in zip((keys.k, keys.v), spares, strict=True)
    )
    k_pipeline, v_pipeline = (
        Pipeline.allocate(tiles, stages, copies=machine().key_arrivals(keys, tiles)) for tiles in (k, v)
    )
    return k_pipeline, v_pipeline


def quantised_stage_bytes(keys: Keys, rows: int) -> int:
    return sum(quantised_bytes(rows, pages.shape[-1], machine().keys_per_copy(keys)) for pages in (keys.k, keys.v))


class KeyStream(NamedTuple):
    """Tile i passes through the pipelines as step `first_step + i`."""

    k: Pipeline
    v: Pipeline
    request: Request
    tiles: Any  # `KeyTiles` or `ListedTiles`
    first_step: Int = 0

    def loads(self, keys: Keys, head: Array, i: Int) -> Loads:
        return machine().key_loads(keys, self.request.index, head, self.tiles.first_key(i), self.tiles.size)

    def fill(self, i: Int, loads: Loads) -> None:
        self.k.fill(self.first_step + i, loads.k)
        self.v.fill(self.first_step + i, loads.v)

    def fill_keys_first(self, keys: Keys, head: Array) -> None:
        """Fills all steps. Each tile of K goes ahead of the V of the step before, and consumers must take it so."""
        last = self.tiles.total - 1
        self.k.fill(self.first_step, self.loads(keys, head, 0).k)

        @pl.loop(1, self.tiles.total)
        def _(i: Array) -> None:
            k = self.loads(keys, head, i).k
            v = self.loads(keys, head, i - 1).v
            self.k.fill(self.first_step + i, k)
            self.v.fill(self.first_step + i - 1, v)

        self.v.fill(self.first_step + last, self.loads(keys, head, last).v)

    def pass_over(self, first: Int, end: Int) -> None:
        """Releases a range of tiles that a consumer does not need."""

        @pl.loop(first, end)
        def _(i: Array) -> None:
            for pipeline in (self.k, self.v):
                pipeline.wait(self.first_step + i)
                pipeline.release(self.first_step + i)

    @contextlib.contextmanager
    def seen_by(self, first_token: Int, tokens: int) -> Iterator["KeyStream"]:
        """Yields the steps that a consumer of those tokens needs, and releases the others before and after."""
        own = self.tiles.within(KeyTiles.visible(self.request, first_token, tokens, self.tiles.size))
        first = self.tiles.last - own.last
        self.pass_over(0, first)
        yield self._replace(tiles=own, first_step=self.first_step + first)
        self.pass_over(first + own.total, self.tiles.total)

    def keys(self, i: Int) -> Array:
        """Waits for a tile of K, and returns its slot. Rows outside the request's keys may hold anything."""
        return self.k.wait(self.first_step + i)

    def values(self, i: Int) -> Array:
        return self.cleaned(self.v, i)

    def cleaned(self, pipeline: Pipeline, i: Int) -> Array:
        """Waits for a tile, zeroes such rows, and returns its slot."""
        slot = pipeline.wait(self.first_step + i)

        @pl.when(self.tiles.may_overhang(i))
        def _() -> None:
            first_key = self.tiles.first_key(i)
            pipeline.tiles.keep_rows(slot, *(bound - first_key for bound in self.request.live_keys()))

        return slot
