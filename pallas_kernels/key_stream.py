"""Brings one request's keys and values into shared memory, a tile at a time."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import divide, divide_up
from pallas_kernels.intrinsics import each_warp
from pallas_kernels.keys import Keys, Place
from pallas_kernels.narrow_tiles import NarrowTiles, narrow_bytes
from pallas_kernels.problem import Request
from pallas_kernels.registers import WARPS
from pallas_kernels.ring import Load, Ring
from pallas_kernels.tiles import Tiles

_LOOKUPS_AT_ONCE = 4


class KeyTiles(NamedTuple):
    """A range of tiles, numbered from its last. There is always one, so rows with no keys need no path of their own."""

    last: Array
    total: Array
    size: int

    @classmethod
    def visible(cls, request: Request, first_token: Int, tokens: Int, size: int) -> "KeyTiles":
        """Those that some of the given query tokens see."""
        last_token = jnp.minimum(first_token + tokens, request.length) - 1
        first = divide(request.first_key(first_token), size)
        end = jnp.where(first_token < request.length, divide_up(request.end_key(last_token), size), 0)
        return cls(jnp.maximum(end - 1, 0), jnp.maximum(end - first, 1), size)

    def part(self, index: Array, parts: Array) -> "KeyTiles":
        share = divide_up(self.total, parts)
        return KeyTiles(self.last - index * share, jnp.minimum(share, self.total - index * share), self.size)

    def cuts(self, every: int) -> Array:
        """Into how many parts the multiples of `every` tiles cut it."""
        return divide(self.last, every) - divide(self.last - self.total + 1, every) + 1

    def cut(self, index: Array, every: int) -> "KeyTiles":
        first = (divide(self.last, every) - index) * every
        last = jnp.minimum(self.last, first + every - 1)
        return KeyTiles(last, last - jnp.maximum(first, self.last - self.total + 1) + 1, self.size)

    def first_key(self, index: Int) -> Array:
        return (self.last - index) * self.size


def allocate_rings(
    keys: Keys, rows: int, stages: int, readers: int | None = None, *, banded_values: bool = True
) -> tuple[Ring, Ring]:
    """Rings for tiles of K and of V."""

    def ring(source: Ref, width: int, banded: bool) -> Ring:
        tiles = Tiles.allocate(stages, rows, width, source.dtype, banded=banded)
        return Ring.allocate(tiles, stages, copies=rows // keys.run * tiles.panels, readers=readers)

    return ring(keys.k, keys.dims[0], False), ring(keys.v, keys.dims[1], banded_values)


def allocate_narrow_rings(keys: Keys, rows: int, stages: int, spare: tuple[int, int] = (1, 1)) -> tuple[Ring, Ring]:
    """For a quantised cache. V's tiles get the `spare` view."""
    k, v = (
        NarrowTiles.for_pages(stages, rows, keys.k, keys.run),
        NarrowTiles.for_pages(stages, rows, keys.v, keys.run, spare),
    )
    k_ring, v_ring = (Ring.allocate(tiles, stages, copies=rows // keys.run * tiles.panels) for tiles in (k, v))
    return k_ring, v_ring


def narrow_stage_bytes(keys: Keys, rows: int) -> int:
    return sum(narrow_bytes(rows, pages.shape[-1], keys.run) for pages in (keys.k, keys.v))


def tile_loads(keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> tuple[Load, Load]:
    """For a tile of K and one of V."""
    runs = size // keys.run

    def find(run: Int) -> tuple[Int, Place]:
        return run * keys.run, keys.find(request, first_key + run * keys.run)

    # A few long runs are looked up now, so that the wait for a free slot hides it.
    early = [find(run) for run in range(runs)] if runs < WARPS else None

    def load(source: Ref, rest: Ref | None, shift: Array | None, tiles: Tiles, slot: Array, barrier: Ref) -> None:
        def copy(found: list[tuple[Int, Place]]) -> None:
            for row, (page, first) in found:
                rows = pl.ds(first if shift is None else first + shift, keys.run)
                tiles.load(slot, row, source.at[keys.index(page, rows, head)], barrier)
                if rest is not None:
                    panel = source.shape[-1] // tiles.columns
                    tiles.load(slot, row, rest.at[rows, 0], barrier, first_panel=panel)

        def share(warp: Array) -> None:
            """One warp could not issue so many short copies in time."""
            batch = min(runs // WARPS, _LOOKUPS_AT_ONCE)
            pl.loop(0, runs // WARPS, step=batch)(lambda j: copy([find((j + n) * WARPS + warp) for n in range(batch)]))

        each_warp(share) if early is None else copy(early)

    shift = keys.value_shift(request)
    return functools.partial(load, keys.k, keys.k_rope, None), functools.partial(load, keys.v, None, shift)


class KeyStream(NamedTuple):
    """Tile i passes through the rings as step `first_step + i`."""

    k: Ring
    v: Ring
    request: Request
    tiles: KeyTiles
    first_step: Int = 0

    def loads(self, keys: Keys, head: Array, i: Int) -> tuple[Load, Load]:
        return tile_loads(keys, self.request.index, head, self.tiles.first_key(i), self.tiles.size)

    def fill(self, i: Int, loads: tuple[Load, Load]) -> None:
        self.k.fill(self.first_step + i, loads[0])
        self.v.fill(self.first_step + i, loads[1])

    def keys(self, i: Int) -> Array:
        """Waits for a tile of K, and returns its slot. Rows outside the request's keys may hold anything."""
        return self.k.wait(self.first_step + i)

    def values(self, i: Int) -> Array:
        return self.cleaned(self.v, i)

    def cleaned(self, ring: Ring, i: Int) -> Array:
        """Waits for a tile, zeroes such rows, and returns its slot."""
        slot, first_key = ring.wait(self.first_step + i), self.tiles.first_key(i)
        ring.tiles.keep_rows(slot, *(bound - first_key for bound in self.request.live_keys()))
        return slot
