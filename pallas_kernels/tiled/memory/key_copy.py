"""Fetches tiles of keys by `cp.async`. Each row looks up its own page, so pages may have any size."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.machine import Load, Loads
from pallas_kernels.problems.keys import ChosenKeys, Keys, PagedKeys, Place
from pallas_kernels.tiled.memory import copies
from pallas_kernels.tiled.memory.copies import Panels, Rows
from pallas_kernels.tiled.memory.tiles import Tiles


class KeyCopy(NamedTuple):
    """Some keys of one request and head. Those outside the `bounds` arrive as zeros, whatever memory holds."""

    keys: Keys
    request: Array
    head: Int
    numbers: Array
    bounds: tuple[Int, Int]
    place: Place | None  # on pages. Chosen rows have no page, and count through the whole cache

    @classmethod
    def of(cls, keys: Keys, request: Array, head: Int, first: Int, count: int, bounds: tuple[Int, Int]) -> "KeyCopy":
        numbers = copies.row_numbers(count, first)
        place: Place | None = None
        if isinstance(keys, ChosenKeys):
            place = None, indexed.gather(keys.table, (request, numbers), copies.copy_layout(count))
        elif isinstance(keys, PagedKeys):
            place = indexed.with_vector_indexing(keys, copies.copy_layout(count)).find(request, numbers)
        return cls(keys, request, head, numbers, bounds, place)

    def loads(self) -> Loads:
        """Returns the copies of whole tiles for a pipeline. Each arrives once."""

        def arriving(fetch: Callable[[Tiles, Array], None]) -> Load:
            def load(tiles: Tiles, slot: Array, barrier: Ref) -> None:
                fetch(tiles, slot)
                copies.arrive_when_copied(barrier)

            return load

        return Loads(arriving(self.fetch_keys), arriving(self.fetch_values))

    def fetch_keys(self, tiles: Tiles, slot: Int, first_row: Int = 0) -> None:
        keys = self.keys
        own = tiles.panels if keys.k_rope is None else keys.k.shape[-1] // tiles.columns
        copies.fetch(Panels.of(tiles, slot, len(self.numbers), first_row, range(own)), self._rows(keys.k, self.head))
        if keys.k_rope is not None:
            rest = Panels.of(tiles, slot, len(self.numbers), first_row, range(own, tiles.panels))
            copies.fetch(rest, self._rows(keys.k_rope, 0))

    def fetch_values(self, tiles: Tiles, slot: Int, first_row: Int = 0) -> None:
        rows = self._rows(self.keys.v, self.head, self.keys.value_shift(self.request))
        copies.fetch(Panels.of(tiles, slot, len(self.numbers), first_row), rows)

    def _rows(self, array: Ref, head: Int, shift: Array | None = None) -> Rows:
        if self.place is None:
            _, start = self.keys.find(self.request, 0)
            return Rows.run(array, (start if shift is None else start + shift, head), 0, self.numbers, self.bounds)
        first, end = self.bounds
        live = (self.numbers >= first) & (self.numbers < end)
        page, row = self.place
        if page is None:
            return Rows.numbered(array, row, live)
        return Rows.at(array, self.keys.index(page, row, head), live)
