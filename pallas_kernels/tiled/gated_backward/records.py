"""What the backward pass's two scans leave of each chunk, for the kernel that takes all chunks at once.

Records have the type of the inputs. A sum can leave the range of float16, so there each strip of 64 value columns of a
record is divided by a *unit*, which is a power of two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import PANEL, SQUARE, STRIP
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import Segments
from pallas_kernels.tiled.gated.gates import TOKEN_LANES
from pallas_kernels.tiled.gated.run import Chunk
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.linear.chunks import CHUNK, unit_for
from pallas_kernels.tiled.linear.states import state_tile
from pallas_kernels.tiled.linear.tasks import ScanTask
from pallas_kernels.tiled.memory.tiles import panels_for

IN_STRIPS = PANEL // STRIP, CHUNK, STRIP


def chunk_schedule(tokens: Segments) -> TileSchedule:
    """Its tasks number the records."""
    return TileSchedule(tokens, CHUNK, ascending=True)


def in_strips() -> tuple[Array, Array, Array]:
    """Returns where a square's elements go in an array of `IN_STRIPS`, so that a warp's accesses cover whole lines."""
    column = SQUARE.column_numbers()
    return column >> 3, SQUARE.per_row(warp_products.block_rows()), column & (STRIP - 1)


class Record(NamedTuple):
    tiles: Ref  # [chunks, heads, rows, columns]
    units: Ref | None  # [chunks, heads, strips]

    @classmethod
    def of_states(cls, problem: Recurrence) -> "Record":
        """Returns the types for a state of each chunk, which is transposed as in the scanners."""
        return cls._types(problem, problem.v.shape[-1], problem.k.shape[-1])

    @classmethod
    def of_writes(cls, problem: Recurrence) -> "Record":
        """Returns the types for what each token writes, before its strength."""
        return cls._types(problem, CHUNK, problem.v.shape[-1])

    @classmethod
    def _types(cls, problem: Recurrence, *sides: int) -> "Record":
        leading = chunk_schedule(problem.tokens).tasks, problem.heads
        dtype = problem.k.dtype
        units = jax.ShapeDtypeStruct((*leading, panels_for(problem.v.shape[-1])), F32)
        tiles = jax.ShapeDtypeStruct((*leading, *(panels_for(side) * PANEL for side in sides)), dtype)
        return cls(tiles, units if dtype == jnp.float16 else None)

    def window(self, entry: Int, head: Int, first_row: Int = 0) -> Window:
        return Window(self.tiles, (entry, head, pl.ds(first_row, CHUNK)))

    def unit(self, entry: Int, head: Int, strip: Int) -> Array | None:
        return None if self.units is None else self.units[entry, head, strip]


def first_entry(problem: Recurrence, task: ScanTask) -> Array:
    return intrinsics.uniform(chunk_schedule(problem.tokens).first_task(task.request))


class Recorder(NamedTuple):
    """Sends a scanner's tiles to the records of one request. The scanner waits for the copies before its next step."""

    strip: Strip
    first_entry: Array

    def keep_state(self, record: Record, chunk: Chunk, state: Array) -> None:
        strip = self.strip
        run = strip.run
        entry = self.first_entry + chunk.position
        rounded = self._in_units(record, entry, state, 0).astype(record.tiles.dtype)
        outbox = run.shared.outbox
        if outbox is None:
            tile = state_tile(run.problem)
            indexed.store_rows(
                record.tiles, (entry, run.head, tile.row_numbers() + strip.column), rounded, tile, apart=2
            )
            return
        outbox.write_without_barriers(strip.number, rounded)
        machine().publish()
        outbox.store(strip.number, 0, record.window(entry, run.head, strip.column))
        machine().send()

    def stage_writes(self, record: Record, chunk: Chunk, written: Array) -> None:
        self.strip.replace_values(chunk, self._in_units(record, self.first_entry + chunk.position, written, 1))

    def send_writes(self, record: Record, chunk: Chunk) -> None:
        strip = self.strip
        run = strip.run
        destination = record.window(self.first_entry + chunk.position, run.head)
        run.shared.v.store(strip.value_slot(chunk), 0, destination, strip.column)
        machine().send()

    def _in_units(self, record: Record, entry: Array, values: Array, scratch: int) -> Array:
        """A step has two vectors of scratch, so that no warp overwrites one that another has yet to read."""
        if record.units is None:
            return values
        strip = self.strip
        assert strip.run.shared.maxima is not None
        maxima = strip.run.shared.maxima.at[strip.number, scratch]
        maxima[...] = jnp.abs(values).max(axis=1)
        intrinsics.join_warps()
        unit = unit_for(plgpu.load(maxima, layout=TOKEN_LANES.column_layout, optimized=False).max())
        index = entry, strip.run.head, TOKEN_LANES.column_vector_numbers() * 0 + divide(strip.column, PANEL)
        apart = 2 if strip.run.layout.heads == 1 else 1
        indexed.scatter(record.units, index, jnp.broadcast_to(unit, CHUNK), TOKEN_LANES.column_layout, apart=apart)
        return values * (1 / unit)
