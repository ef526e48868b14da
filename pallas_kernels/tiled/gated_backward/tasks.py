"""The tasks of `chunk_gradients`, as all warpgroups of a block see them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide_up, split, unravel
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.device.launch import block_index
from pallas_kernels.device.machine import Window
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated_backward.layout import ChunkLayout, Gate, Shared
from pallas_kernels.tiled.gated_backward.records import Record, chunk_schedule
from pallas_kernels.tiled.gated_backward.states_scan import History
from pallas_kernels.tiled.linear.chunks import CHUNK, tokens_in_chunk


class Inputs(NamedTuple):
    problem: Recurrence
    d_out: Ref
    d_v: Ref | None  # for the delta rule
    history: History
    d_states: Record


class Gradients(NamedTuple):
    """If keys are cut into slices, sums over their columns have an entry for each, and what needs a join is float32."""

    q: Ref
    k: Ref
    decay: Ref  # [rows, heads * slices], or [rows, heads, key dim]
    strength: Ref | None  # [rows, heads * slices]


class Task(NamedTuple):
    inputs: Inputs
    layout: ChunkLayout
    shared: Shared
    entry: Array  # among the records
    start: Array  # its first row
    tokens: Array
    owned: Array  # rows, of which those past the tokens are only filled
    filler: Array
    key_head: Array
    slice: Array
    turn: Array  # among the block's tasks that have tokens

    def key_column(self, consumer: Int) -> Any:
        """Returns the first of a consumer's columns of q and k."""
        return (consumer + (self.slice * self.layout.consumers if self.layout.slices > 1 else 0)) * PANEL

    def rows(self, numbers: Array) -> Array:
        """Returns the rows of the tokens with those numbers, and -1 past the last."""
        return jnp.where(numbers < self.tokens, numbers + self.start, -1)

    def window(self, source: Ref, head: Int) -> Window:
        """Returns 64 rows, which may go on into the next request."""
        return Window(source, (pl.ds(self.start, CHUNK), head))


class Head(NamedTuple):
    """One of the heads of v that share a task's keys."""

    task: Task
    place: Int

    @property
    def number(self) -> Array:
        return self.task.key_head * self.task.layout.heads + self.place

    @property
    def turn(self) -> Array:
        return self.task.turn * self.task.layout.heads + self.place

    @property
    def gate_slot(self) -> Array:
        return split(self.turn, self.task.layout.gate_stages)[1]

    @property
    def gate_column(self) -> Array:
        """Its column in the gradients that have one number for each token."""
        return self.number * self.task.layout.slices + self.task.slice

    def gate(self, which: Gate) -> Ref:
        return self.task.shared.gates.at[self.gate_slot, int(which)]

    def step(self, strip: Int) -> Array:
        """Returns the step of the pipeline that brings a strip."""
        return self.turn * self.task.layout.strips + strip


def task_grid(problem: Recurrence, layout: ChunkLayout) -> tuple[int, int, int]:
    return chunk_schedule(problem.tokens).tasks, problem.k.shape[-2], layout.slices


def for_each_task[Carry](
    inputs: Inputs,
    layout: ChunkLayout,
    shared: Shared,
    blocks: int,
    serve: Callable[[Task, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Neighbouring blocks take the heads of one chunk, which lie side by side in memory."""
    problem = inputs.problem
    grid = task_grid(problem, layout)
    locate = chunk_schedule(problem.tokens).locator()

    def take(round_: Array, before: tuple[Array, Carry]) -> tuple[Array, Carry]:
        turn, carry = before
        entry, key_head, own_slice = unravel(block_index() + round_ * blocks, grid)
        work = locate(entry)
        sequence = problem.sequence(work.request)
        start = sequence.start + work.first_token
        tokens = tokens_in_chunk(problem, jnp.where(work.exists, jnp.maximum(sequence.length - work.first_token, 0), 0))
        owned = tokens_in_chunk(problem, jnp.where(work.exists, sequence.span - work.first_token, 0))
        if not problem.tokens.is_regular:
            start, tokens, owned = map(intrinsics.uniform, (start, tokens, owned))
        task = Task(inputs, layout, shared, entry, start, tokens, owned, sequence.filler, key_head, own_slice, turn)
        return turn + jnp.minimum(tokens, 1), serve(task, carry)

    entries, heads, slices = grid
    rounds = divide_up(entries * heads * slices - block_index(), blocks)
    return lax.fori_loop(0, rounds, take, (jnp.int32(0), carry))[1]
