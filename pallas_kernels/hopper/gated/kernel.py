"""Linear attention with gates, for prompts: one fused scan over chunks of 64 tokens, on the tensor cores.

With `spent` the running sum of a chunk's decays, and weights[i, j] = strength[j] * exp(spent[j] - spent[i]) for j <= i:

    written  [64, 64] = v, or what the delta rule makes of it
    out      [64, 64] = scale * (exp(-spent) * q @ state + (q @ k.T * weights) @ written)
    state   [dim, 64] = exp(-spent[-1]) * state + k.T @ (weights[-1] * written)

A block owns 64 or 128 value columns, of one head or of two that share their keys. Its solvers prepare what does not
depend on the state, and its scanners keep the state in registers. The chunked forms are those of Mamba-2 (Dao and Gu,
2024), GLA (Yang et al., 2024) and Gated DeltaNet (Yang et al., 2025).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.checkpoints import CheckpointWriter
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.device.launch import block_index
from pallas_kernels.hopper.gated.correction import Correction
from pallas_kernels.hopper.gated.layout import Layout, Shared, heads_per_block
from pallas_kernels.hopper.gated.roles import launch_roles
from pallas_kernels.hopper.gated.run import Run
from pallas_kernels.hopper.gated.scanner import Scanner
from pallas_kernels.hopper.gated.solver import Solver
from pallas_kernels.hopper.gated.spans import Spans, span_size, span_states
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE
from pallas_kernels.hopper.linear.states import load_state, store_state
from pallas_kernels.hopper.linear.tasks import ScanTask, ScanTasks
from pallas_kernels.hopper.memory.tiles import panels_for
from pallas_kernels.problems.recurrence import Recurrence

type Inputs = tuple[Recurrence, Spans | None]


def gated_scan(
    target: Target, problem: Recurrence, correction: Correction | None, results: Any, *, shortest: int
) -> tuple[Array, Any]:
    """Serves requests of `shortest` tokens or more, and fills the output rows that no token owns."""
    tokens = problem.tokens
    recalls = correction is not None
    heads = heads_per_block(problem, recalls=recalls)
    size = span_size(target, problem, recalls=recalls)
    strips = panels_for(problem.v.shape[-1])
    runs = max(tokens.count, 1 if size is None else pl.cdiv(tokens.rows, size)) * problem.heads
    if runs * strips > target.multiprocessors:
        layout = Layout.of(problem, recalls=recalls, scanners=min(heads * strips, 2), heads=heads)
    else:
        layout = Layout.of(problem, recalls=recalls, scanners=1)
    strips_per_block = layout.scanners // layout.heads
    tasks = ScanTasks(tokens, size, shortest)
    grid = tasks.blocks, problem.heads // layout.heads, pl.cdiv(strips, strips_per_block)

    def for_each_run(problem: Recurrence, shared: Shared, serve: Callable[[ScanTask, Run], None]) -> None:
        """Each query head of a group scans the state again."""
        block, heads, _ = unravel(block_index(), grid)

        def serve_task(task: ScanTask) -> None:
            # Otherwise each of its numbers would hold a register through the loop over chunks.
            task = jax.tree.map(lambda x: intrinsics.uniform(x) if x.dtype == jnp.int32 else x, task)
            start = task.sequence.start + task.first_token
            run = Run(problem, layout, shared, start, task.end - task.first_token, heads * layout.heads)
            if problem.group == 1:
                serve(task, run)
            else:
                pl.loop(0, problem.group)(lambda member: serve(task, run._replace(member=member)))

        tasks.for_each(problem, block, serve_task)

    def solve(inputs: Inputs, _results: Any, shared: Shared, number: Array) -> None:
        for_each_run(inputs[0], shared, lambda task, run: pl.when(task.has_work)(Solver(run, correction, number).solve))

    def scan(inputs: Inputs, results: tuple[Ref, Ref | None], shared: Shared, number: Array) -> None:
        problem, spans = inputs
        out_ref, states = results
        strip = unravel(block_index(), grid)[2] * strips_per_block + (number if layout.heads == 1 else 0)

        def serve(task: ScanTask, run: Run) -> None:
            scanner = Scanner(run.beside(number), correction, number, strip * PANEL, out_ref)
            pl.when(task.has_work)(lambda: _scan_task(scanner, task, spans, states))
            _fill_rows(scanner, task)

        for_each_run(problem, shared, serve)

    _, states = results
    spans = None if size is None else span_states(problem, correction, states, size)
    return launch_roles("scan", layout, correction, (scan, solve), (problem, spans), results, blocks=math.prod(grid))


def _scan_task(scanner: Scanner, task: ScanTask, spans: Spans | None, states: Ref | None) -> None:
    run = scanner.run
    problem = run.problem
    sequence = task.sequence

    def store(slot: Array, state: Array) -> None:
        """The last query head alone may overwrite the slot that all of them start from."""
        slot = slot if problem.group == 1 else choose(run.member < problem.group - 1, -1, slot)
        store_state(problem, states, slot, run.head, scanner.column, state)

    def advance(first: Int, end: Int, state: Array) -> Array:
        return scanner.advance(first - task.first_token, end - task.first_token, state)

    scanner.prime()
    source = sequence.source if spans is None else choose(spans.cuts(sequence), -1, sequence.source)
    state = load_state(problem, problem.earlier_states(states), source, run.head, scanner.column)
    if spans is not None:
        state += spans.first_state(problem, task, run.head, scanner.column)
    state = CheckpointWriter(problem.checkpoints, sequence, store).through(task.first_token, task.end, state, advance)
    store(choose(task.end < sequence.length, -1, sequence.slot), state)
    scanner.finish()


def _fill_rows(scanner: Scanner, task: ScanTask) -> None:
    """Writes the task's output rows that come after its last token."""
    run = scanner.run

    @pl.loop(run.length, task.rows, step=CHUNK)
    def _(first: Array) -> None:
        token = SQUARE.row_numbers() + first
        scanner.store_rows(jnp.where(token < task.rows, run.start + token, -1), SQUARE.full(task.sequence.filler))
