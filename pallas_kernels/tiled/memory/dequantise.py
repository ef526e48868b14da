"""Turns a stored tile of a quantised cache into one of q's type."""

from typing import NamedTuple

from jax import Array

from pallas_kernels.core.types import Int
from pallas_kernels.device import cache_scales
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.tiled.memory.quantised_tiles import QuantisedTiles
from pallas_kernels.tiled.memory.tiles import Tiles


class Dequantiser(NamedTuple):
    source: QuantisedTiles
    coding: Coding
    head: Array
    by_band: list[Coding] | None  # a coding for each token, along the rows

    @classmethod
    def of(
        cls, source: QuantisedTiles, coding: Coding, keys: PagedKeys, request: Request, head: Array, first_key: Array
    ) -> "Dequantiser":
        """Loads a coding that is per token now, so that the wait for the tile hides it."""
        if not coding.per_token:
            return cls(source, coding, head, None)
        tile = source.fragment(PANEL)
        firsts = (tile.row_numbers() + first_key + row for row in range(0, source.rows, ROWS))
        by_band = [cache_scales.of_keys(coding, keys, request, head, key, tile.row_layout) for key in firsts]
        return cls(source, coding, head, by_band)

    def write(self, source_slot: Int, tiles: Tiles, slot: Int, panels: int) -> None:
        if self.coding.is_plain and panels == tiles.panels:
            return self.source.dequantise_into(source_slot, tiles, slot)
        tile = self.source.fragment(PANEL)
        for panel in range(panels):
            fixed = None if self.by_band else cache_scales.of_heads(self.coding, self.head, tile, panel * PANEL)
            for band in range(tiles.rows // ROWS):
                coding = self.by_band[band].map(tile.per_row) if self.by_band else fixed
                assert coding is not None
                values = coding.decode(self.source.dequantised(source_slot, band, panel))
                tiles.square(slot, band, panel)[...] = values.astype(tiles.dtype)
