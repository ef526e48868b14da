"""Carries the state's gradient from a request's last chunk to its first, behind the forward scan's own solvers.

    d_written [64, 64] = d_state @ k.T * JOIN + d_out @ scores
    d_v       [64, 64] = d_written, or for the delta rule d_written @ inverse
    d_state  [64, dim] = d_state * fade + (d_out * ANSWER) @ q - (d_v * RECALL) @ k

Tiles are transposed as in the forward scanner, and the last term is the delta rule's alone. Nothing here depends on the
states. The scan gives the gradients of v and of the initial state, and records the gradient after each chunk.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.integers import choose
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated.blocks import ScanBlocks
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.layout import Factor
from pallas_kernels.tiled.gated.run import Chunk, by_rows, panels_of, products
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.gated_backward.inverses import KeptInverses
from pallas_kernels.tiled.gated_backward.records import Record, Recorder, first_entry
from pallas_kernels.tiled.linear.chunks import RoundedWeights
from pallas_kernels.tiled.linear.states import load_state, store_state
from pallas_kernels.tiled.linear.tasks import ScanTask, ScanTasks
from pallas_kernels.tiled.memory import tiles


class Reversed(NamedTuple):
    d_v: Ref
    d_initial: Ref | None
    d_states: Record | None
    inverses: Ref | None


def reverse_scan(
    target: Target,
    problem: Recurrence,
    correction: Correction | None,
    d_out: Ref,
    d_final: Ref | None,
    results: Reversed,
) -> Reversed:
    """`results` has the types of those that are wanted. A request without tokens passes its state's gradient on."""
    problem = replace(problem, v=d_out, initial=d_final)
    options = {"reverse": True, "records": results.d_states is not None}
    blocks = ScanBlocks.of(target, problem, correction, ScanTasks(problem.tokens, None, 0), **options)
    return blocks.launch("reverse", _serve, (problem,), results, None if results.inverses is None else _kept)


def _kept(inputs: tuple[Recurrence], results: Reversed, task: ScanTask) -> KeptInverses:
    return KeptInverses(results.inverses, first_entry(*inputs, task))


def _serve(inputs: tuple[Recurrence], results: Reversed, task: ScanTask, strip: Strip) -> None:
    (problem,) = inputs
    run = strip.run
    recorder = Recorder(strip, first_entry(problem, task))

    def stretch(turn: Array, d_state: Array) -> Array:
        """The short chunk comes first here, and must be stored before its tile is filled again."""
        end = choose(turn == 0, jnp.minimum(run.chunks, 1), run.chunks)
        d_state = lax.fori_loop(turn, end, functools.partial(_step, recorder, results), d_state)
        strip.send_short(Chunk(run, intrinsics.uniform(end - 1)), results.d_v)
        return d_state

    strip.prime()
    d_state = load_state(problem, problem.initial, task.sequence.source, run.head, strip.column)
    d_state = lax.fori_loop(0, jnp.minimum(run.chunks, 2), stretch, d_state)
    store_state(problem, results.d_initial, task.sequence.slot, run.head, strip.column, d_state)
    run.finish()
    strip.fill_rows(task, results.d_v)


def _step(recorder: Recorder, results: Reversed, number: Array, d_state: Array) -> Array:
    strip = recorder.strip
    shared = strip.run.shared
    chunk = strip.enter(number)
    rounded = RoundedWeights.of(d_state, shared.k.dtype)
    if results.d_states is not None:
        recorder.keep_state(results.d_states, chunk, d_state)
    strip.await_solver(chunk)
    joined, d_out, d_state, _ = products(
        by_rows(rounded.values, panels_of(*strip.joining_keys(chunk))),
        meanwhile=lambda: (strip.values(chunk), *strip.faded(chunk, d_state)),
    )
    d_v, d_state = _add_answers(chunk, d_out, rounded.restored(joined) * chunk.factor(Factor.JOIN), d_state)
    if strip.correction is not None:
        d_v = strip.correction.pulled_back(chunk, d_v)
        recalling = RoundedWeights.of(-d_v * chunk.factor(Factor.RECALL), shared.k.dtype)
        strip.replace_values(chunk, d_v)
        d_state = recalling.add_values(d_state, shared.k, chunk.key_slot)
    else:
        strip.replace_values(chunk, d_v)
    strip.release(chunk)
    strip.send_whole(chunk, results.d_v)
    strip.refill_values(chunk)
    return d_state


def _add_answers(chunk: Chunk, d_out: Array, d_written: Array, d_state: Array) -> tuple[Array, Array]:
    """Adds the shares of the chunk's own output to the gradients of what it writes and of the state before it."""
    shared = chunk.run.shared
    dtype = shared.k.dtype
    wide = intrinsics.widened(d_out, SQUARE)
    answering = RoundedWeights.of(wide * chunk.factor(Factor.ANSWER), dtype)
    scored = RoundedWeights(d_out, None)
    if dtype == jnp.float16:
        scored = RoundedWeights.of(wide * chunk.factor(Factor.SCORE_UNIT), dtype)

    def add(sums: tuple[Ref, Ref]) -> None:
        assert shared.q is not None and shared.scores is not None
        d_written, d_state = sums
        machine().multiply(d_written, scored.values, shared.scores.panel(chunk.stage, 0))
        tiles.issue_weighted_rows(d_state, answering.values, shared.q, chunk.key_slot)

    starts = scored.scaled(d_written), answering.scaled(d_state)
    d_written, d_state = machine().add_to(starts, add)
    return scored.restored(d_written), answering.restored(d_state)
