"""Runs the forward scan again without its queries, and records what the forward pass did not keep.

That is the state before each chunk and, for the delta rule, what each token writes.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated.blocks import ScanBlocks
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.layout import Factor
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.gated_backward.inverses import KnownInverses
from pallas_kernels.tiled.gated_backward.records import Record, Recorder, first_entry
from pallas_kernels.tiled.linear.chunks import RoundedWeights
from pallas_kernels.tiled.linear.states import load_state
from pallas_kernels.tiled.linear.tasks import ScanTask, ScanTasks


class History(NamedTuple):
    states: Record
    writes: Record | None  # without it, tokens write their values


def states_scan(target: Target, problem: Recurrence, correction: Correction | None, inverses: Array | None) -> History:
    problem = replace(problem, q=None)
    history = History(Record.of_states(problem), None if correction is None else Record.of_writes(problem))
    blocks = ScanBlocks.of(target, problem, correction, ScanTasks(problem.tokens, None, 1), records=True)
    return blocks.launch("states", _serve, (problem, inverses), history, None if inverses is None else _known)


def _known(inputs: tuple[Recurrence, Ref], _history: History, task: ScanTask) -> KnownInverses:
    problem, inverses = inputs
    return KnownInverses(inverses, first_entry(problem, task))


def _serve(inputs: tuple[Recurrence, Ref | None], history: History, task: ScanTask, strip: Strip) -> None:
    problem, _inverses = inputs
    run = strip.run

    @pl.when(task.has_work)
    def _() -> None:
        recorder = Recorder(strip, first_entry(problem, task))
        strip.prime()
        state = load_state(problem, problem.initial, task.sequence.source, run.head, strip.column)
        lax.fori_loop(0, run.chunks, functools.partial(_step, recorder, history), state)
        machine().await_sent()
        run.finish()


def _step(recorder: Recorder, history: History, number: Array, state: Array) -> Array:
    strip = recorder.strip
    dtype = strip.run.shared.k.dtype
    chunk = strip.enter(number)
    recorder.keep_state(history.states, chunk, state)
    strip.await_solver(chunk)
    if strip.correction is None or history.writes is None:
        written = intrinsics.widened(strip.values(chunk), SQUARE)
    else:
        errors = strip.correction.errors(chunk, RoundedWeights.of(state, dtype), lambda: strip.values(chunk))
        (written,) = strip.correction.corrected(chunk, errors, tuple)
        recorder.stage_writes(history.writes, chunk, written)
    joining = RoundedWeights.of(written * chunk.factor(Factor.JOIN), dtype)
    faded, _ = strip.faded(chunk, state)
    state = joining.add_values(faded, *strip.joining_keys(chunk))
    strip.release(chunk)
    if history.writes is not None:
        recorder.send_writes(history.writes, chunk)
    machine().await_sent(int(history.writes is not None))
    strip.refill_values(chunk)
    return state
