"""The warpgroups that carry the state from chunk to chunk, 64 value columns each, in float32 accumulators.

    written [64, 64] = v, or what a `Correction` makes of it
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
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.hopper.gated.correction import Correction
from pallas_kernels.hopper.gated.layout import Factor
from pallas_kernels.hopper.gated.run import Chunk, Meanwhile, Run, by_rows, fetch_keys, panels_of, products
from pallas_kernels.hopper.gated.solver import Solver
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE, RoundedWeights
from pallas_kernels.hopper.memory import tiles


class _Written(NamedTuple):
    """What a chunk writes, as left operands."""

    answering: RoundedWeights | None  # for the queries of its own tokens
    joining: list[RoundedWeights]  # for the state: in one part, or as a rounded part and its remainder


class Scanner(NamedTuple):
    """Its values start at `column`. Past the last one they are zeros, and the output is dropped."""

    run: Run
    correction: Correction | None
    number: Array
    column: Array
    out_ref: Ref | None = None

    def prime(self) -> None:
        if self.run.layout.scanners_solve:
            Solver(self.run, self.correction, self.number).prime()
        pl.loop(0, self.run.layout.stages.values - 1)(lambda number: self._fetch_values(Chunk(self.run, number)))

    def advance(self, first: Int, end: Int, state: Array) -> Array:
        """Takes the state through the run's tokens from `first`, which starts a chunk, up to `end`."""
        return lax.fori_loop(divide(first, CHUNK), divide_up(end, CHUNK), lambda i, x: self.step(i, x)[0], state)

    def finish(self) -> None:
        last = Chunk(self.run, intrinsics.uniform(self.run.chunks - 1))

        def store_last() -> None:
            out = plgpu.load(self.run.shared.v.panel(self._value_slot(last), 0), layout=SQUARE.layout)
            self.store_rows(last.rows(SQUARE.row_numbers()), out)
            plgpu.commit_smem()  # the next run's copies come after these loads

        if self.out_ref is not None:
            pl.when(last.tokens < CHUNK)(store_last)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.run.finish()

    def step(self, number: Array, state: Array) -> tuple[Array, Array]:
        """Returns the state after a chunk, and the chunk's fade: a scalar, or a vector along the state's columns."""
        run = self.run
        shared = run.shared
        # A ragged batch has more numbers to keep, so there no address may be hoisted out of the loop.
        chunk = Chunk(run, number if run.problem.tokens.is_regular else intrinsics.uniform(number))
        if run.layout.scanners_solve:
            Solver(run, self.correction, self.number).solve_own(chunk)
        tile = Fragment(*state.shape)
        rounded = RoundedWeights.of(state, shared.k.dtype)

        def fade() -> tuple[Array, Array]:
            if not run.layout.by_channel:
                return state * shared.fades[chunk.stage], shared.fades[chunk.stage]
            fades = plgpu.load(shared.fades.at[chunk.stage], layout=tile.column_layout, optimized=False)
            return state * tile.per_column(fades), fades

        def read_state(meanwhile: Meanwhile) -> tuple[Any, ...]:
            """Returns what the queries read, if there are any, and then the results of `meanwhile`."""
            if shared.q is None:
                return None, *meanwhile()
            return products(by_rows(rounded.values, panels_of(shared.q, chunk.key_slot)), meanwhile=meanwhile)

        def answers(read: Array | None) -> Array | None:
            return None if read is None else rounded.restored(read) * chunk.factor(Factor.ANSWER)

        plgpu.barrier_wait(shared.barriers.solved.at[chunk.key_slot])
        self._refill_keys(chunk)
        if self.correction is None:
            read, faded, fades, written = read_state(lambda: (*fade(), self._as_operands(chunk, self._values(chunk))))
            out = answers(read)
        else:
            errors = self.correction.errors(chunk, rounded, lambda: self._values(chunk))
            read, *early = read_state(tuple if run.layout.by_channel else fade)  # a vector would find no registers
            corrected, out = self.correction.corrected(chunk, errors, lambda: [answers(read)])
            written = self._as_operands(chunk, corrected)
            faded, fades = early or fade()
        state = self._add(chunk, written, out, faded)
        self._release(chunk)
        plgpu.commit_smem()  # every warp has read its values, and written its output in their place
        if out is not None:
            self._send_output(chunk)
        self._fetch_values(chunk.later(run.layout.stages.values - 1))
        return state, fades

    def store_rows(self, rows: Array, out: Array) -> None:
        """Stores a square that is not transposed."""
        head = self.run.head * self.run.problem.group + self.run.member
        indexed.store_rows(self.out_ref, (rows, head), out, SQUARE, self.column, apart=2)

    def _as_operands(self, chunk: Chunk, written: Array) -> _Written:
        layout = self.run.layout
        dtype = self.run.shared.k.dtype
        weighted = intrinsics.widened(written, SQUARE) * chunk.factor(Factor.JOIN)
        joining = RoundedWeights.of(weighted, dtype)
        parts = [joining._replace(values=lax.optimization_barrier(joining.values))]  # or it is converted twice
        if not layout.recalls and not layout.by_channel:  # nothing else is rounded then, so the state can be exact
            remainder = joining.scaled(weighted) - intrinsics.widened(parts[0].values, SQUARE)
            parts.append(joining._replace(values=remainder.astype(dtype)))
        if not layout.answers:
            return _Written(None, parts)
        return _Written(
            RoundedWeights(written, None) if written.dtype == dtype else RoundedWeights.of(written, dtype), parts
        )

    def _add(self, chunk: Chunk, written: _Written, out: Array | None, state: Array) -> Array:
        """Adds what the chunk writes to the state and to its output.

        The output then takes the place of the values, of which each warp overwrites only those that it has read.
        """
        shared = self.run.shared
        keys, slot = (shared.k, chunk.key_slot) if shared.joining_keys is None else (shared.joining_keys, chunk.stage)
        answering, joining = written
        has_units = shared.k.dtype == jnp.float16

        def join(state: Ref) -> None:
            for part in joining:
                tiles.issue_weighted_rows(state, part.values, keys, slot)

        def answer_and_join(sums: tuple[Ref, Ref]) -> None:
            assert answering is not None and shared.scores is not None
            out, state = sums
            plgpu.wgmma(out, answering.values, shared.scores.panel(chunk.stage, 0).T)
            join(state)
            total = answering.restored(plgpu.wgmma_accumulator_load(out, wait_n=len(joining)))
            total = total * chunk.factor(Factor.SCORE_UNIT) if has_units else total
            shared.v.panel(self._value_slot(chunk), 0).T[...] = total.astype(shared.v.dtype)

        start = plgpu.ACC.init(joining[0].scaled(state))
        if answering is None or out is None:
            return joining[0].restored(pl.run_state(join)(start))
        out = answering.scaled(out / chunk.factor(Factor.SCORE_UNIT) if has_units else out)
        return joining[0].restored(pl.run_state(answer_and_join)((plgpu.ACC.init(out), start))[1])

    def _release(self, chunk: Chunk) -> None:
        """No arrival may be left over at the end of a run."""
        is_awaited = chunk.later(self.run.layout.stages.solved).exists
        pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.run.shared.barriers.scanned.at[chunk.key_slot]))

    def _refill_keys(self, chunk: Chunk) -> None:
        """A chunk is solved only once all scanners have left the one that had its stage, whose keys may then go."""
        layout = self.run.layout
        if layout.scanners_fetch:
            earlier = chunk.later(-layout.stages.solved)
            pl.when((earlier.number >= 0) & (self.number == 0))(lambda: fetch_keys(earlier.later(layout.stages.keys)))

    def _value_slot(self, chunk: Chunk) -> Array:
        stages = self.run.layout.stages.values
        return self.number * stages + split(chunk.number, stages)[1]

    def _fetch_values(self, chunk: Chunk) -> None:
        run = self.run
        slot = self._value_slot(chunk)

        @pl.when(chunk.exists)
        def _() -> None:
            barrier = run.shared.barriers.values_loaded.at[slot]
            run.shared.v.load(slot, 0, chunk.window(run.problem.v, run.head), barrier, self.column)

    def _values(self, chunk: Chunk) -> Array:
        shared = self.run.shared
        slot = self._value_slot(chunk)
        plgpu.barrier_wait(shared.barriers.values_loaded.at[slot])
        shared.v.keep_first_rows(slot, chunk.tokens)
        return plgpu.load(shared.v.panel(slot, 0).T, layout=SQUARE.layout)

    def _send_output(self, chunk: Chunk) -> None:
        """TMA cannot stop at a last token, so a short chunk is left to `finish`."""
        run = self.run

        @pl.when(chunk.tokens == CHUNK)
        def _() -> None:
            rows = chunk.window(self.out_ref, run.head * run.problem.group + run.member)
            run.shared.v.store(self._value_slot(chunk), 0, rows, self.column)
            plgpu.commit_smem_to_gmem_group()

        plgpu.wait_smem_to_gmem(1, wait_read_only=True)  # the chunk before has left its tile
