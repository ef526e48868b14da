"""The warpgroups that carry the state from chunk to chunk, 64 value columns each, in float32 accumulators.

    written [64, 64] = what the `Writer` makes of v and the state
    out     [64, 64] = state @ q.T * ANSWER + written @ scores.T
    state  [64, dim] = state * fade + (written * JOIN) @ k

Every tile is transposed, with value columns on its rows. So each left operand is in registers, and neither the state
nor what is written passes through shared memory.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide, divide_up, split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.hopper.gated.layout import Factor
from pallas_kernels.hopper.gated.run import Chunk, Run, by_rows, panels_of, products
from pallas_kernels.hopper.gated.writer import Writer
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE, RoundedWeights
from pallas_kernels.hopper.memory import tiles


class Scanner(NamedTuple):
    """Its values start at `column`. Past the last one they are zeros, and the output is dropped."""

    run: Run
    writer: Writer
    number: Array
    column: Array
    out_ref: Ref | None = None

    def prime(self) -> None:
        pl.loop(0, self.run.layout.stages.values - 1)(lambda number: self._fetch_values(Chunk(self.run, number)))

    def advance(self, first: Int, end: Int, state: Array) -> Array:
        """Takes the state through the run's tokens from `first`, which starts a chunk, up to `end`."""
        return lax.fori_loop(divide(first, CHUNK), divide_up(end, CHUNK), lambda i, x: self.step(i, x)[0], state)

    def finish(self) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.run.finish()

    def step(self, number: Array, state: Array) -> tuple[Array, Array]:
        """Returns the state after a chunk, and the chunk's fade: a scalar, or a vector along the state's columns."""
        run = self.run
        shared = run.shared
        chunk = Chunk(run, number)
        tile = Fragment(*state.shape)
        rounded = RoundedWeights.of(state, shared.k.dtype)

        def fade() -> tuple[Array, Array]:
            if not run.layout.by_channel:
                return state * shared.fades[chunk.stage], shared.fades[chunk.stage]
            fades = plgpu.load(shared.fades.at[chunk.stage], layout=tile.column_layout, optimized=False)
            return state * tile.per_column(fades), fades

        plgpu.barrier_wait(shared.barriers.solved.at[chunk.key_slot])
        begun = self.writer.begin(chunk, rounded, lambda: self._values(chunk))
        if shared.q is None:
            written, faded, fades = self.writer.finish(chunk, begun, fade)
            _, state = self._add(chunk, written, None, faded)
            self._release(chunk)
            plgpu.commit_smem()  # every warp has read its values
        else:
            read, faded, fades = products(by_rows(rounded.values, panels_of(shared.q, chunk.key_slot)), meanwhile=fade)
            written, out = self.writer.finish(
                chunk, begun, lambda: [rounded.restored(read) * chunk.factor(Factor.ANSWER)]
            )
            out, state = self._add(chunk, written, out, faded)
            self._release(chunk)
            self._write(chunk, out)
        self._fetch_values(chunk.later(run.layout.stages.values - 1))
        return state, fades

    def store_rows(self, rows: Array, out: Array) -> None:
        """Stores a square that is not transposed."""
        head = self.run.head * self.run.problem.group + self.run.member
        indexed.store_rows(self.out_ref, (rows, head), out, SQUARE, self.column, apart=2)

    def _add(self, chunk: Chunk, written: Array, out: Array | None, state: Array) -> tuple[Any, Array]:
        """Adds what the chunk writes to its output and to the state."""
        layout = self.run.layout
        shared = self.run.shared
        dtype = shared.k.dtype
        keys, slot = (shared.k, chunk.key_slot) if shared.joining_keys is None else (shared.joining_keys, chunk.stage)
        weighted = written.astype(F32) * chunk.factor(Factor.JOIN)
        joining = RoundedWeights.of(weighted, dtype)
        parts = [lax.optimization_barrier(joining.values)]
        if not layout.recalls and not layout.by_channel:  # nothing else is rounded then, so the state can be exact
            parts.append((joining.scaled(weighted) - parts[0].astype(F32)).astype(dtype))

        def join(sums: Ref) -> None:
            for part in parts:
                tiles.issue_weighted_rows(sums, part, keys, slot)

        if out is None or shared.scores is None:
            return None, joining.restored(pl.run_state(join)(plgpu.ACC.init(joining.scaled(state))))
        scores = shared.scores.panel(chunk.stage, 0)
        answering = RoundedWeights(written, None) if written.dtype == dtype else RoundedWeights.of(written, dtype)

        def answer_and_join(sums: tuple[Ref, Ref]) -> None:
            plgpu.wgmma(sums[0], answering.values, scores.T)
            join(sums[1])

        has_units = dtype == jnp.float16
        out = answering.scaled(out / chunk.factor(Factor.SCORE_UNIT) if has_units else out)
        out, state = pl.run_state(answer_and_join)((plgpu.ACC.init(out), plgpu.ACC.init(joining.scaled(state))))
        out = answering.restored(out * chunk.factor(Factor.SCORE_UNIT) if has_units else out)
        return out, joining.restored(state)

    def _release(self, chunk: Chunk) -> None:
        """No arrival may be left over at the end of a run."""
        is_awaited = chunk.later(self.run.layout.stages.solved).exists
        pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.run.shared.barriers.scanned.at[chunk.key_slot]))

    def _value_slot(self, chunk: Chunk) -> Array:
        stages = self.run.layout.stages.values
        return self.number * stages + split(chunk.number, stages)[1]

    def _fetch_values(self, chunk: Chunk) -> None:
        run = self.run
        slot = self._value_slot(chunk)

        @pl.when(chunk.exists)
        def _() -> None:
            barrier = run.shared.barriers.values_loaded.at[slot]
            run.shared.v.load(slot, 0, chunk.rows_of(run.problem.v, run.head), barrier, self.column)

    def _values(self, chunk: Chunk) -> Array:
        shared = self.run.shared
        slot = self._value_slot(chunk)
        plgpu.barrier_wait(shared.barriers.values_loaded.at[slot])
        shared.v.keep_rows(slot, 0, chunk.tokens)
        return plgpu.load(shared.v.panel(slot, 0).T, layout=SQUARE.layout)

    def _write(self, chunk: Chunk, out: Array) -> None:
        """The output leaves through the values' tile, in which each warp overwrites only what it has read."""
        run = self.run
        values = run.shared.v
        slot = self._value_slot(chunk)
        values.panel(slot, 0).T[...] = out.astype(values.dtype)
        plgpu.commit_smem()

        def by_tma() -> None:
            values.store(slot, 0, chunk.rows_of(self.out_ref, run.head * run.problem.group + run.member), self.column)
            plgpu.commit_smem_to_gmem_group()

        def by_threads() -> None:
            self.store_rows(chunk.row_numbers(), plgpu.load(values.panel(slot, 0), layout=SQUARE.layout))
            plgpu.commit_smem()  # the next run's copies come after these loads

        lax.cond(chunk.tokens == CHUNK, by_tma, by_threads)
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)  # the chunk before has left its tile
