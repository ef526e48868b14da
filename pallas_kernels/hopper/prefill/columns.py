"""Lets two consumers share 64 query rows, where heads are too wide for one: each has half of the columns.

They exchange their shares of the products, and each then takes the whole softmax.
"""

from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.problems.attention import Attention
from pallas_kernels.tiled.memory import shares
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for


class Exchange(NamedTuple):
    shares: Ref | None  # without room for them, or halves of whole panels, each consumer takes the whole products
    joined: Ref  # keeps a consumer from the other's share until it is there, and from q's tile until both are done
    taken: Ref  # keeps it from storing its next share until the other has read this one

    @classmethod
    def allocate(cls, problem: Attention) -> "Exchange":
        is_halved = panels_for(problem.keys.dims[0]) % 2 == 0 and not problem.keys.is_quantised
        room = plgpu.SMEM((2, ROWS, ROWS), F32) if is_halved else None
        return cls(room, plgpu.Barrier(num_arrivals=2), plgpu.Barrier(num_arrivals=2))


class Columns(NamedTuple):
    """The columns of the output that one consumer holds. Without an `exchange` it has them all."""

    values: Tiles
    exchange: Exchange | None
    me: Array

    @property
    def width(self) -> int:
        """The columns of its output."""
        return PANEL * (self.values.panels if self.exchange is None else pl.cdiv(self.values.panels, 2))

    @property
    def first(self) -> Int:
        """If the number of panels is odd, both consumers have the middle one."""
        return 0 if self.exchange is None else self.me * (self.values.panels * PANEL - self.width)

    def issue_products(self, sums: Ref, queries: Tiles, slot: Array, keys: Tiles, key_slot: Array) -> None:
        is_halved = self.exchange is not None and self.exchange.shares is not None
        panels = keys.panels // 2 if is_halved else keys.panels
        first = self.me * panels if is_halved else 0
        if self.exchange is not None:  # else the addresses of so many panels are kept in registers
            slot, key_slot = map(intrinsics.uniform, (slot, key_slot))
        for panel in range(panels):
            plgpu.wgmma(sums, queries.panel(slot, first + panel), keys.panel(key_slot, first + panel).T)

    def whole_products(self, own: Array, *, is_first: bool) -> Array:
        exchange = self.exchange
        if exchange is None or exchange.shares is None:
            return own
        if not is_first:
            plgpu.barrier_wait(exchange.taken)
        whole = shares.summed(own, self.me, exchange.shares, self._join)
        plgpu.barrier_arrive(exchange.taken)
        return whole

    def issue_weighted(self, sums: Ref, weights: Array, slot: Array) -> None:
        first = self.first
        own = slice(None) if isinstance(first, int) else pl.ds(pl.multiple_of(first, PANEL), self.width)
        for band in range(self.values.rows // ROWS):
            plgpu.wgmma(sums, weights[:, band * ROWS : (band + 1) * ROWS], self.values.band(slot, band).at[:, own])

    def finish(self) -> None:
        """After this, the output may take the place of the queries."""
        if self.exchange is not None:
            self._join() if self.exchange.shares is None else plgpu.barrier_wait(self.exchange.taken)

    def _join(self) -> None:
        assert self.exchange is not None
        plgpu.barrier_arrive(self.exchange.joined)
        plgpu.barrier_wait(self.exchange.joined)
