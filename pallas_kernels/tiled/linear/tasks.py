"""Deals the requests of a chunked scan, or their spans, out to its blocks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import clamp, divide_up
from pallas_kernels.core.sizes import are_same, least, varies
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import GAPS, Segments
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.summary import Shortcut, Summary
from pallas_kernels.tiled.linear.chunks import CHUNK


class ScanTask(NamedTuple):
    """It scans a request's tokens from `first_token` up to `end`, and owns `rows` rows of the output from there on."""

    request: Array
    sequence: LinearRequest
    first_token: Array
    end: Array
    rows: Array
    has_work: Array


class ScanTasks(NamedTuple):
    """There is a task for each request or gap, or with a `size` for each span of so many tokens.

    Requests of fewer than `shortest` tokens are another kernel's work.
    """

    tokens: Segments
    size: int | None
    shortest: int

    @property
    def total(self) -> int:
        if self.size is None:
            return self.tokens.count + GAPS * self.tokens.is_packed
        return TileSchedule(self.tokens, self.size).tasks

    @property
    def blocks(self) -> int:
        """Most requests of a packed batch may be single steps. Blocks that skip many each cost less than idle ones."""
        return least(self.total, pl.cdiv(self.tokens.rows, CHUNK)) if self.tokens.is_packed else self.total

    def for_each(self, problem: Recurrence, block: Array, serve: Callable[[ScanTask], None]) -> None:
        """Serves the tasks of one of the `blocks`. `problem` has the kernel's refs."""
        shortcut = self._past_single_steps(problem.tokens)
        # With sizes at launch the loop makes the delta rule's scan spill, and with constant ones its absence does.
        if shortcut is None and varies(self.tokens.rows) and are_same(self.blocks, self.total):
            return serve(self._task(problem, block))
        remaining = self.total - block if shortcut is None else jnp.maximum(self.total - shortcut.left_out - block, 0)

        @pl.loop(0, divide_up(remaining, self.blocks))
        def _(turn: Array) -> None:
            number = block + turn * self.blocks
            serve(self._task(problem, number if shortcut is None else shortcut.task(number)))

    def _task(self, problem: Recurrence, number: Array) -> ScanTask:
        if self.size is None:
            request = number - int(self.tokens.is_packed)
            sequence = problem.sequence(request)
            has_work = sequence.length >= self.shortest
            return ScanTask(request, sequence, number * 0, sequence.length, sequence.span, has_work)
        work = TileSchedule(problem.tokens, self.size).locate(number)
        sequence = problem.sequence(work.request)
        end = clamp(sequence.length, work.first_token, work.first_token + self.size)
        rows = jnp.where(work.exists, jnp.minimum(sequence.span - work.first_token, self.size), 0)
        has_work = work.exists & (sequence.length >= self.shortest) & (end > work.first_token)
        return ScanTask(work.request, sequence, work.first_token, end, rows, has_work)

    def _past_single_steps(self, tokens: Segments) -> Shortcut | None:
        """`linear_step` writes all that belongs to a request of one row, so a large batch need not visit those."""
        if tokens.summary is None or self.shortest != 2:
            return None

        def first_task(request: Array) -> Array:
            return request + 1 if self.size is None else TileSchedule(tokens, self.size).first_task(request)

        return Shortcut.of(Summary.read(tokens.summary).longer_than(1, tokens.count), tokens.count, first_task)
