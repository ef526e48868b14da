"""What every scanner does around its products: it waits for the solvers, streams its values, and frees the stages."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import SQUARE, Fragment
from pallas_kernels.device.machine import machine
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.run import Chunk, Run, fetch_keys
from pallas_kernels.tiled.gated.solver import Solver
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.linear.tasks import ScanTask
from pallas_kernels.tiled.memory.tiles import Tiles


class Strip(NamedTuple):
    """A scanner's 64 value columns, from `column` on. Past the last one they are zeros, and the output is dropped."""

    run: Run
    correction: Correction | None
    number: Array  # of the scanner
    column: Array

    def prime(self) -> None:
        if self.run.layout.scanners_solve:
            Solver(self.run.of_first_head(), self.correction, self.number).prime()
        pl.loop(0, self.run.layout.stages.values - 1)(lambda number: self._fetch_values(Chunk(self.run, number)))

    def enter(self, number: Array) -> Chunk:
        """Starts a step. A ragged batch has more numbers to keep, so there no address may leave the loop."""
        run = self.run
        chunk = Chunk(run, number if run.problem.tokens.is_regular else intrinsics.uniform(number))
        if run.layout.stages.values == 1:  # they arrive while the chunk is solved
            machine().await_sent()
            self._fetch_values(chunk)
        if run.layout.scanners_solve:
            Solver(run.of_first_head(), self.correction, self.number).solve_own(chunk)
        return chunk

    def await_solver(self, chunk: Chunk) -> None:
        """A chunk is solved only once all scanners have left the one that had its stage, whose keys may then go."""
        layout = self.run.layout
        plgpu.barrier_wait(self.run.shared.barriers.solved.at[chunk.key_slot])
        if layout.scanners_fetch:
            earlier = chunk.later(-layout.stages.solved)
            pl.when((earlier.number >= 0) & (self.number == 0))(lambda: fetch_keys(earlier.later(layout.stages.keys)))

    def faded(self, chunk: Chunk, state: Array) -> tuple[Array, Array]:
        """Returns what the chunk leaves of a state, and its fade: a scalar, or a vector along the state's columns."""
        shared = self.run.shared
        if not self.run.layout.by_channel:
            fade = shared.fades[chunk.stage]
            return state * fade, fade
        tile = Fragment(*state.shape)
        fades = plgpu.load(shared.fades.at[chunk.stage], layout=tile.column_layout, optimized=False)
        return state * tile.per_column(fades), fades

    def joining_keys(self, chunk: Chunk) -> tuple[Tiles, Array]:
        """Returns the tiles and the slot of the keys under which the chunk's tokens join the state."""
        shared = self.run.shared
        return (shared.k, chunk.key_slot) if shared.joining_keys is None else (shared.joining_keys, chunk.stage)

    def value_slot(self, chunk: Chunk) -> Array:
        stages = self.run.layout.stages.values
        return self.number * stages + split(chunk.number, stages)[1]

    def values(self, chunk: Chunk) -> Array:
        """Waits for the chunk's values, and returns them transposed."""
        shared = self.run.shared
        slot = self.value_slot(chunk)
        plgpu.barrier_wait(shared.barriers.values_loaded.at[slot])
        shared.v.keep_first_rows(slot, chunk.tokens)
        return plgpu.load(shared.v.panel(slot, 0).T, layout=SQUARE.layout)

    def replace_values(self, chunk: Chunk, out: Array) -> None:
        """Puts a transposed square in the place of the values. Each warp overwrites only those that it has read."""
        values = self.run.shared.v
        machine().store_transposed(values.panel(self.value_slot(chunk), 0), out.astype(values.dtype))

    def release(self, chunk: Chunk) -> None:
        """Frees the chunk's stages. No arrival may be left over at the end of a run."""
        is_awaited = chunk.later(self.run.layout.stages.solved).exists
        pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.run.shared.barriers.scanned.at[chunk.key_slot]))
        machine().publish()  # every warp has read its values, and written its output in their place

    def send_whole(self, chunk: Chunk, out_ref: Ref) -> None:
        """Sends what has replaced the values. A copy cannot stop at a last token, so this leaves out a short chunk."""
        run = self.run

        @pl.when(chunk.tokens == CHUNK)
        def _() -> None:
            run.shared.v.store(self.value_slot(chunk), 0, chunk.window(out_ref, self._out_head), self.column)
            machine().send()

        machine().await_sent(1)  # the chunk before has left its tile

    def send_short(self, chunk: Chunk, out_ref: Ref) -> None:
        """Stores what `send_whole` has left out, and waits for all that it has sent."""

        @pl.when(chunk.tokens < CHUNK)
        def _() -> None:
            out = plgpu.load(self.run.shared.v.panel(self.value_slot(chunk), 0), layout=SQUARE.layout)
            self._store_rows(out_ref, chunk.rows(SQUARE.row_numbers()), out)
            machine().publish()  # later copies come after these loads

        machine().await_sent()

    def refill_values(self, chunk: Chunk) -> None:
        """Ends a step. The values of a later chunk take the tile of the one before."""
        if (ahead := self.run.layout.stages.values - 1) > 0:
            self._fetch_values(chunk.later(ahead))

    def fill_rows(self, task: ScanTask, out_ref: Ref) -> None:
        """Writes the task's output rows that come after its last token."""
        run = self.run

        @pl.loop(run.length, task.rows, step=CHUNK)
        def _(first: Array) -> None:
            token = SQUARE.row_numbers() + first
            rows = jnp.where(token < task.rows, run.start + token, -1)
            self._store_rows(out_ref, rows, SQUARE.full(task.sequence.filler))

    @property
    def _out_head(self) -> Int:
        return self.run.head * self.run.problem.group + self.run.member

    def _store_rows(self, out_ref: Ref, rows: Array, out: Array) -> None:
        indexed.store_rows(out_ref, (rows, self._out_head), out, SQUARE, self.column, apart=2)

    def _fetch_values(self, chunk: Chunk) -> None:
        run = self.run
        slot = self.value_slot(chunk)

        @pl.when(chunk.exists)
        def _() -> None:
            barrier = run.shared.barriers.values_loaded.at[slot]
            run.shared.v.load(slot, 0, chunk.window(run.problem.v, run.head), barrier, self.column)
