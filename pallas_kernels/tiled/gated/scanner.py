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

from pallas_kernels.core.integers import divide, divide_up
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.device.machine import machine
from pallas_kernels.tiled.gated.layout import Factor
from pallas_kernels.tiled.gated.run import Chunk, Meanwhile, by_rows, panels_of, products
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.linear.chunks import CHUNK, RoundedWeights


class _Written(NamedTuple):
    """What a chunk writes, as left operands."""

    answering: RoundedWeights | None  # for the queries of its own tokens
    joining: list[RoundedWeights]  # for the state: in one part, or as a rounded part and its remainder


class Scanner(NamedTuple):
    strip: Strip
    out_ref: Ref | None = None

    def advance(self, first: Int, end: Int, state: Array) -> Array:
        """Takes the state through the run's tokens from `first`, which starts a chunk, up to `end`."""
        return lax.fori_loop(divide(first, CHUNK), divide_up(end, CHUNK), lambda i, x: self.step(i, x)[0], state)

    def finish(self) -> None:
        run = self.strip.run
        if self.out_ref is not None:
            self.strip.send_short(Chunk(run, intrinsics.uniform(run.chunks - 1)), self.out_ref)
        run.finish()

    def step(self, number: Array, state: Array) -> tuple[Array, Array]:
        """Returns the state after a chunk, and the chunk's fade."""
        strip = self.strip
        shared = strip.run.shared
        chunk = strip.enter(number)
        rounded = RoundedWeights.of(state, shared.k.dtype)

        def fade() -> tuple[Array, Array]:
            return strip.faded(chunk, state)

        def read_state(meanwhile: Meanwhile) -> tuple[Any, ...]:
            """Returns what the queries read, if there are any, and then the results of `meanwhile`."""
            if shared.q is None:
                return None, *meanwhile()
            return products(by_rows(rounded.values, panels_of(shared.q, chunk.key_slot)), meanwhile=meanwhile)

        def answers(read: Array | None) -> Array | None:
            return None if read is None else rounded.restored(read) * chunk.factor(Factor.ANSWER)

        strip.await_solver(chunk)
        if strip.correction is None:
            read, faded, fades, written = read_state(lambda: (*fade(), self._as_operands(chunk, strip.values(chunk))))
            out = answers(read)
        else:
            errors = strip.correction.errors(chunk, rounded, lambda: strip.values(chunk))
            read, *early = read_state(tuple if strip.run.layout.by_channel else fade)  # a vector finds no registers
            corrected, out = strip.correction.corrected(chunk, errors, lambda: [answers(read)])
            written = self._as_operands(chunk, corrected)
            faded, fades = early or fade()
        state = self._add(chunk, written, out, faded)
        strip.release(chunk)
        if out is not None:
            strip.send_whole(chunk, self.out_ref)
        strip.refill_values(chunk)
        return state, fades

    def _as_operands(self, chunk: Chunk, written: Array) -> _Written:
        layout = chunk.run.layout
        dtype = chunk.run.shared.k.dtype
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
        """Adds what the chunk writes to the state and to its output, which then takes the place of the values."""
        shared = chunk.run.shared
        keys, slot = self.strip.joining_keys(chunk)
        answering, joining = written
        has_units = shared.k.dtype == jnp.float16

        def join(state: Ref) -> None:
            machine().weigh_rows(state, [part.values for part in joining], keys, slot)

        def answer_and_join(sums: tuple[Ref, Ref]) -> None:
            assert answering is not None and shared.scores is not None
            out, state = sums
            machine().multiply(out, answering.values, shared.scores.panel(chunk.stage, 0).T)
            join(state)
            total = answering.restored(machine().ready(out, pending=len(joining)))
            self.strip.replace_values(chunk, total * chunk.factor(Factor.SCORE_UNIT) if has_units else total)

        start = joining[0].scaled(state)
        if answering is None or out is None:
            return joining[0].restored(machine().add_to(start, join))
        out = answering.scaled(out / chunk.factor(Factor.SCORE_UNIT) if has_units else out)
        return joining[0].restored(machine().add_to((out, start), answer_and_join)[1])
