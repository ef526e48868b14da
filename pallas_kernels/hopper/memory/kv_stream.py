"""Brings one request's keys and values into shared memory, a tile at a time."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import ROWS, WARPS
from pallas_kernels.device.intrinsics import each_warp
from pallas_kernels.hopper.memory.pipeline import Load, Pipeline, arrivals, share_out
from pallas_kernels.hopper.memory.quantised_tiles import QuantisedTiles, quantised_bytes
from pallas_kernels.hopper.memory.tiles import Tiles
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import Keys, PagedKeys, Place

_LOOKUPS_AT_ONCE = 4


def keys_per_copy(keys: Keys) -> int:
    """Returns how many keys one TMA copy takes. A request's only page may be overrun, since no key follows it."""
    if not isinstance(keys, PagedKeys):
        return ROWS
    is_plain = keys.v is not None and not keys.is_quantised
    return ROWS if keys.table.shape[1] == 1 and is_plain else math.gcd(keys.page_size, ROWS)


def allocate_pipelines(
    keys: Keys, rows: int, stages: int, consumers: int | None = None, *, banded_values: bool = True
) -> tuple[Pipeline, Pipeline]:
    """Returns pipelines for tiles of K and of V."""

    def pipeline(source: Ref, width: int, banded: bool) -> Pipeline:
        tiles = Tiles.allocate(stages, rows, width, source.dtype, banded=banded)
        return Pipeline.allocate(tiles, stages, copies=tile_arrivals(keys, tiles), consumers=consumers)

    return pipeline(keys.k, keys.dims[0], False), pipeline(keys.v, keys.dims[1], banded_values)


def allocate_quantised_pipelines(
    keys: Keys, rows: int, stages: int, spare: tuple[int, int] = (1, 1)
) -> tuple[Pipeline, Pipeline]:
    """Returns pipelines for the stored tiles of a quantised cache. V's tiles get the `spare` view."""
    k = QuantisedTiles.for_pages(stages, rows, keys.k, keys_per_copy(keys))
    v = QuantisedTiles.for_pages(stages, rows, keys.v, keys_per_copy(keys), spare)
    k_pipeline, v_pipeline = (Pipeline.allocate(tiles, stages, copies=tile_arrivals(keys, tiles)) for tiles in (k, v))
    return k_pipeline, v_pipeline


def quantised_stage_bytes(keys: Keys, rows: int) -> int:
    return sum(quantised_bytes(rows, pages.shape[-1], keys_per_copy(keys)) for pages in (keys.k, keys.v))


def tile_arrivals(keys: Keys, tiles: Tiles) -> int:
    return arrivals(tiles.rows // keys_per_copy(keys) * tiles.panels)


class Loads(NamedTuple):
    k: Load
    v: Load


def tile_loads(keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> Loads:
    """Returns the copies for a tile of K and of V. A warp copies panels of a few long runs, or else whole runs."""
    run_length = keys_per_copy(keys)
    runs = size // run_length

    def find(run: Int) -> Place:
        return keys.find(request, first_key + run * run_length)

    # A few long runs are looked up now, so that the wait for a free slot hides it.
    early = [find(run) for run in range(runs if runs < WARPS else 0)]

    def load(source: Ref, rest: Ref | None, shift: Array | None, tiles: Tiles, slot: Array, barrier: Ref) -> None:
        def rows_of(array: Ref, place: Place, head: Int) -> Ref:
            page, row = place
            return array.at[keys.index(page, pl.ds(row if shift is None else row + shift, run_length), head)]

        def copy(piece: Array) -> None:
            run, panel = split(piece, tiles.panels)
            place = early[0]
            own = source.shape[-1]
            for other in range(1, runs):
                place = jax.tree.map(functools.partial(jnp.where, run == other), early[other], place)
            load_panel = functools.partial(tiles.load_panel, slot, run * run_length, panel)
            if rest is None:
                return load_panel(rows_of(source, place, head), barrier)
            lax.cond(
                panel * tiles.columns < own,
                lambda: load_panel(rows_of(source, place, head), barrier),
                lambda: load_panel(rows_of(rest, place, 0), barrier, -own),
            )

        def by_run(warp: Array) -> None:
            batch = min(runs // WARPS, _LOOKUPS_AT_ONCE)

            @pl.loop(0, runs // WARPS, step=batch)
            def _(first: Array) -> None:
                own = [(first + n) * WARPS + warp for n in range(batch)]
                for run, place in zip(own, list(map(find, own)), strict=True):
                    tiles.load(slot, run * run_length, rows_of(source, place, head), barrier)

        share_out(runs * tiles.panels, copy, barrier) if early else each_warp(by_run)

    shift = keys.value_shift(request)
    return Loads(functools.partial(load, keys.k, keys.k_rope, None), functools.partial(load, keys.v, None, shift))


class KeyStream(NamedTuple):
    """Tile i passes through the pipelines as step `first_step + i`."""

    k: Pipeline
    v: Pipeline
    request: Request
    tiles: Any  # `KeyTiles` or `ListedTiles`
    first_step: Int = 0

    def loads(self, keys: Keys, head: Array, i: Int) -> Loads:
        return tile_loads(keys, self.request.index, head, self.tiles.first_key(i), self.tiles.size)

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
