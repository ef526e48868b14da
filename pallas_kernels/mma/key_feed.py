"""Takes tiles of K and V through one buffer each. While a kernel multiplies one of them, the other is on its way."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.core.types import Int
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.mma.products import Matrix
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import Keys, PagedKeys
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.problems.tile_lists import ListedTiles
from pallas_kernels.tiled.memory import copies
from pallas_kernels.tiled.memory.dequantise import Dequantiser
from pallas_kernels.tiled.memory.key_copy import KeyCopy
from pallas_kernels.tiled.memory.quantised_tiles import QuantisedTiles, quantised_bytes
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for, tile_bytes


class KeyBuffers(NamedTuple):
    k: Tiles
    v: Tiles
    dequantised: Tiles | None  # K's tile of a quantised cache in q's type, and then V's

    @classmethod
    def allocate(cls, keys: Keys, rows: int, dtype: DTypeLike) -> "KeyBuffers":
        if not keys.is_quantised:
            k, v = (Tiles.allocate(1, rows, dim, dtype) for dim in keys.dims)
            return cls(k, v, None)
        k, v = (QuantisedTiles.for_pages(1, rows, pages, ROWS) for pages in (keys.k, keys.v))
        return cls(k, v, Tiles.allocate(1, rows, max(keys.dims), dtype))

    @staticmethod
    def size(keys: Keys, rows: int, itemsize: int) -> int:
        """Returns their bytes."""
        if not keys.is_quantised:
            return sum(tile_bytes(rows, dim, itemsize) for dim in keys.dims)
        stored = sum(quantised_bytes(rows, pages.shape[-1], ROWS) for pages in (keys.k, keys.v))
        return stored + tile_bytes(rows, max(keys.dims))


class KeyFeed(NamedTuple):
    """Each step takes K and then V, or with `values_first` the other way round. Keys that are not live are zeros."""

    source: Keys
    buffers: KeyBuffers
    request: Request
    head: Array
    tiles: KeyTiles | ListedTiles
    values_first: bool

    def start(self) -> None:
        self._start(self._copy(0), values=self.values_first)

    def keys(self, i: Array) -> Matrix:
        return self._take(i, values=False)

    def values(self, i: Array) -> Matrix:
        return self._take(i, values=True)

    def _take(self, i: Array, *, values: bool) -> Matrix:
        """Waits for a tile, which is when all warps have finished with the one before, and fetches the one after."""
        buffers = self.buffers
        stored = buffers.v if values else buffers.k
        dequantiser = None if buffers.dequantised is None else self._dequantiser(stored, i, values=values)
        following = self._copy(i if values == self.values_first else i + 1)
        copies.await_copies()
        self._start(following, values=not values)
        if dequantiser is None or buffers.dequantised is None:
            return Matrix.tile(stored, 0)
        panels = panels_for(self.source.dims[values])
        dequantiser.write(0, buffers.dequantised, 0, panels)
        copies.join_block()
        return Matrix.tile(buffers.dequantised, 0, panels=panels)

    def _dequantiser(self, stored: Tiles, i: Array, *, values: bool) -> Dequantiser:
        keys = self.source
        assert isinstance(keys, PagedKeys) and isinstance(stored, QuantisedTiles)
        coding: Coding = keys.v_coding if values else keys.k_coding
        return Dequantiser.of(stored, coding, keys, self.request, self.head, self.tiles.first_key(i))

    def _copy(self, i: Int) -> KeyCopy:
        """The tile after the last has no live key, which keeps a step free of branches."""
        total = self.tiles.total
        first, end = self.request.live_keys()
        first_key = self.tiles.first_key(jnp.minimum(i, total - 1))
        bounds = first, jnp.where(i < total, end, 0)
        return KeyCopy.of(self.source, self.request.index, self.head, first_key, self.tiles.size, bounds)

    def _start(self, copy: KeyCopy, *, values: bool) -> None:
        if values:
            copy.fetch_values(self.buffers.v, 0)
        else:
            copy.fetch_keys(self.buffers.k, 0)
