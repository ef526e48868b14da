"""Linear attention with gates, for prompts: one fused scan over chunks of 64 tokens, on the tensor cores.

With `spent` the running sum of a chunk's decays, and weights[i, j] = strength[j] * exp(spent[j] - spent[i]) for j <= i:

    written  [64, 64] = v, or what the delta rule makes of it
    out      [64, 64] = scale * (exp(-spent) * q @ state + (q @ k.T * weights) @ written)
    state   [dim, 64] = exp(-spent[-1]) * state + k.T @ (weights[-1] * written)

A block owns 64 or 128 value columns, of one head or of two that share their keys. Its solvers prepare what does not
depend on the state, and its scanners keep the state in registers. The chunked forms are those of Mamba-2 (Dao and Gu,
2024), GLA (Yang et al., 2024) and Gated DeltaNet (Yang et al., 2025).
"""

from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.checkpoints import CheckpointWriter
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated.blocks import ScanBlocks
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.scanner import Scanner
from pallas_kernels.tiled.gated.spans import Spans, span_size, span_states
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.linear.states import load_state, store_state
from pallas_kernels.tiled.linear.tasks import ScanTask, ScanTasks


def gated_scan(
    target: Target, problem: Recurrence, correction: Correction | None, results: Any, *, shortest: int
) -> tuple[Array, Any]:
    """Serves requests of `shortest` tokens or more, and fills the output rows that no token owns."""
    size = span_size(target, problem, recalls=correction is not None)
    _, states = results
    spans = None if size is None else span_states(problem, correction, states, size)
    blocks = ScanBlocks.of(target, problem, correction, ScanTasks(problem.tokens, size, shortest))
    return blocks.launch("scan", _serve, (problem, spans), results)


def _serve(inputs: tuple[Recurrence, Spans | None], results: tuple[Ref, Any], task: ScanTask, strip: Strip) -> None:
    _, spans = inputs
    out_ref, states = results
    pl.when(task.has_work)(lambda: _scan_task(Scanner(strip, out_ref), task, spans, states))
    strip.fill_rows(task, out_ref)


def _scan_task(scanner: Scanner, task: ScanTask, spans: Spans | None, states: Ref | None) -> None:
    strip = scanner.strip
    run = strip.run
    problem = run.problem
    sequence = task.sequence

    def store(slot: Array, state: Array) -> None:
        """The last query head alone may overwrite the slot that all of them start from."""
        slot = slot if problem.group == 1 else choose(run.member < problem.group - 1, -1, slot)
        store_state(problem, states, slot, run.head, strip.column, state)

    def advance(first: Int, end: Int, state: Array) -> Array:
        return scanner.advance(first - task.first_token, end - task.first_token, state)

    strip.prime()
    source = sequence.source if spans is None else choose(spans.cuts(sequence), -1, sequence.source)
    state = load_state(problem, problem.earlier_states(states), source, run.head, strip.column)
    if spans is not None:
        state += spans.first_state(problem, task, run.head, strip.column)
    state = CheckpointWriter(problem.checkpoints, sequence, store).through(task.first_token, task.end, state, advance)
    store(choose(task.end < sequence.length, -1, sequence.slot), state)
    scanner.finish()
