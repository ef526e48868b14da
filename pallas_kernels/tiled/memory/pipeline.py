"""A pipeline of tiles that copies fill ahead of their consumers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.machine import Load, machine
from pallas_kernels.tiled.memory.tiles import Tiles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pipeline:
    """Step s uses slot s % stages. Every step that is filled must be waited for, once, by each consumer."""

    tiles: Tiles
    full: Ref  # keeps consumers from a slot until its copies have landed
    free: Ref | None  # keeps a producer from a slot until all consumers have released it
    stages: int = field(metadata={"static": True})

    @classmethod
    def allocate(cls, tiles: Tiles, stages: int, *, copies: int, consumers: int | None = None) -> "Pipeline":
        """Without `consumers`, one warpgroup fills and reads, and calls `Machine.publish` before a refill."""
        free = None if consumers is None else plgpu.Barrier(num_arrivals=consumers, num_barriers=stages)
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


def set_registers(count: int, action: Literal["decrease", "increase"]) -> None:
    if machine().moves_registers:
        plgpu.set_max_registers(count, action=action)


def take_roles(
    me: Array,
    consumers: int,
    registers: tuple[int, int] | None,
    produce: Callable[[], None],
    consume: Callable[[], None],
) -> None:
    """Makes a warpgroup after the consumers their producer. `registers` has its count per thread, and then theirs.

    Without them, all warpgroups keep the same number.
    """

    @pl.when(me >= consumers)
    def _() -> None:
        if registers is not None:
            set_registers(registers[0], "decrease")
        produce()

    @pl.when(me < consumers)
    def _() -> None:
        if registers is not None:
            set_registers(registers[1], "increase")
        consume()
