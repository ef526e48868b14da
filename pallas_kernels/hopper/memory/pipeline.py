"""A ring of tiles that TMA fills ahead of their readers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import WARPS
from pallas_kernels.device.intrinsics import each_warp
from pallas_kernels.hopper.memory.tiles import Tiles

type Load = Callable[[Tiles, Array, Ref], None]
"""Starts the copies that fill one slot of the tiles and arrive on the barrier."""


def arrivals(copies: int) -> int:
    """For a barrier of `share_out`."""
    return max(WARPS, copies)


def share_out(copies: int, copy: Callable[[Array], None], barrier: Ref) -> None:
    """Lets the warps take the copies in turn. If all ran the code for each, they would slow the warps that compute.

    A warp without one arrives all the same, so that it cannot fall a turn of the ring behind.
    """

    def serve(warp: Array) -> None:
        whole = copies - copies % WARPS
        if whole:
            pl.loop(0, whole, step=WARPS, unroll=whole <= 2 * WARPS)(lambda first: copy(first + warp))
        if whole < copies:
            pl.when(whole + warp < copies)(lambda: copy(whole + warp))
        if copies < WARPS:
            pl.when(warp >= copies)(lambda: plgpu.barrier_arrive(barrier))

    each_warp(serve)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    """Step s uses slot s % stages. Every step that is filled must be waited for, once, by each reader."""

    tiles: Tiles
    full: Ref  # keeps readers from a slot until its copies have landed
    free: Ref | None  # keeps a producer from a slot until all readers have released it
    stages: int = field(metadata={"static": True})

    @classmethod
    def allocate(cls, tiles: Tiles, stages: int, *, copies: int, readers: int | None = None) -> "Ring":
        """Without `readers`, one warpgroup fills and reads, and calls `plgpu.commit_smem` before it refills a slot."""
        free = None if readers is None else plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(tiles, plgpu.Barrier(num_arrivals=copies, num_barriers=stages), free, stages)

    def slot(self, step: Int) -> Array:
        return split(step, self.stages)[1]

    def fill(self, step: Int, load: Load) -> None:
        slot = self.slot(step)
        free = self.free
        if free is not None:
            pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(free.at[slot]))
        load(self.tiles, slot, self.full.at[slot])

    def wait(self, step: Int) -> Array:
        """Returns the slot, once it is full."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, step: Int) -> None:
        assert self.free is not None
        plgpu.barrier_arrive(self.free.at[self.slot(step)])


def take_roles(
    me: jax.Array, readers: int, registers: tuple[int, int], fetch: Callable[[], None], compute: Callable[[], None]
) -> None:
    """The warpgroup after the readers fetches, and gives them registers. `registers` has its count and theirs."""

    @pl.when(me == readers)
    def _() -> None:
        plgpu.set_max_registers(registers[0], action="decrease")
        fetch()

    @pl.when(me < readers)
    def _() -> None:
        plgpu.set_max_registers(registers[1], action="increase")
        compute()
