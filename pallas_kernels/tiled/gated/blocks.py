"""Deals the requests, heads and value columns of a gated scan out to its blocks, and launches those."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.target import Target
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.device.launch import block_index
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.layout import Layout, Shared, heads_per_block
from pallas_kernels.tiled.gated.roles import launch_roles
from pallas_kernels.tiled.gated.run import Run
from pallas_kernels.tiled.gated.solver import Solver
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.linear.tasks import ScanTask, ScanTasks
from pallas_kernels.tiled.memory.tiles import panels_for

type ScanStrip = Callable[[Any, Any, ScanTask, Strip], None]
"""A scanner's work on one task, given the kernel's inputs and results. It must scan only if the task has work."""

type Correct = Callable[[Any, Any, ScanTask], Correction]
"""Returns a task's own correction, for one that needs the kernel's inputs or results."""


class ScanBlocks(NamedTuple):
    layout: Layout
    correction: Correction | None
    tasks: ScanTasks
    grid: tuple[int, int, int]  # blocks of tasks, of heads and of value columns

    @classmethod
    def of(
        cls, target: Target, problem: Recurrence, correction: Correction | None, tasks: ScanTasks, **options: bool
    ) -> "ScanBlocks":
        """The `options` are those of `Layout.of`."""
        tokens = problem.tokens
        recalls = correction is not None
        heads = heads_per_block(problem, recalls=recalls)
        strips = panels_for(problem.v.shape[-1])
        runs = max(tokens.count, 1 if tasks.size is None else pl.cdiv(tokens.rows, tasks.size)) * problem.heads
        if runs * strips > target.multiprocessors:
            layout = Layout.of(problem, recalls=recalls, scanners=min(heads * strips, 2), heads=heads, **options)
        else:
            layout = Layout.of(problem, recalls=recalls, scanners=1, heads=1, **options)
        grid = tasks.blocks, problem.heads // layout.heads, pl.cdiv(strips, layout.strips)
        return cls(layout, correction, tasks, grid)

    def launch(
        self, name: str, scan_strip: ScanStrip, inputs: tuple[Any, ...], results: Any, correct: Correct | None = None
    ) -> Any:
        """The first of the `inputs` is the call."""
        layout = self.layout

        def correction(inputs: Any, results: Any, task: ScanTask) -> Correction | None:
            return self.correction if correct is None else correct(inputs, results, task)

        def solve(inputs: Any, results: Any, shared: Shared, number: Array) -> None:
            def serve(task: ScanTask, run: Run) -> None:
                pl.when(task.has_work)(Solver(run, correction(inputs, results, task), number).solve)

            self._for_each_run(inputs[0], shared, serve)

        def scan(inputs: Any, results: Any, shared: Shared, number: Array) -> None:
            strip = unravel(block_index(), self.grid)[2] * layout.strips + (number if layout.heads == 1 else 0)

            def serve(task: ScanTask, run: Run) -> None:
                own = Strip(run.beside(number), correction(inputs, results, task), number, strip * PANEL)
                scan_strip(inputs, results, task, own)

            self._for_each_run(inputs[0], shared, serve)

        return launch_roles(name, layout, self.correction, (scan, solve), inputs, results, blocks=math.prod(self.grid))

    def _for_each_run(self, problem: Recurrence, shared: Shared, serve: Callable[[ScanTask, Run], None]) -> None:
        """Each query head of a group scans the state again."""
        layout = self.layout
        block, heads, _ = unravel(block_index(), self.grid)

        def serve_task(task: ScanTask) -> None:
            # Otherwise each of its numbers would hold a register through the loop over chunks.
            task = jax.tree.map(lambda x: intrinsics.uniform(x) if x.dtype == jnp.int32 else x, task)
            start = task.sequence.start + task.first_token
            run = Run(problem, layout, shared, start, task.end - task.first_token, heads * layout.heads)
            if not layout.answers or problem.group == 1:
                serve(task, run)
            else:
                pl.loop(0, problem.group)(lambda member: serve(task, run._replace(member=member)))

        self.tasks.for_each(problem, block, serve_task)
