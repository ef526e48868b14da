"""Linear attention for prompts, and for the gradients of q, k and v: a scan over chunks, on the tensor cores.

With f = exp(-decay), and tokens i and j of a chunk of 64:

    within [64, 64] = f ** (i - j) if i >= j, else 0
    out    [64, 64] = scale * ((q @ k.T * within) @ v + f ** (i + 1) * (q @ state))
    state [dim, 64] = f ** 64 * state + k.T @ (f ** (63 - j) * v)

A block owns 64 value columns of one head, and keeps their state, transposed, in float32 accumulators. The chunked form
is that of Lightning Attention-2 (Qin et al., 2024).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.checkpoints import CheckpointWriter
from pallas_kernels.device.fragments import PANEL, SQUARE
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.tiled.linear.chunks import (
    CHUNK,
    Chunks,
    RoundedState,
    RoundedWeights,
    Stream,
    allocate_pipeline,
    issue_outer_products,
    prime,
    refill,
)
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.spans import Span, Spans, span_size, sum_spans
from pallas_kernels.tiled.linear.states import load_state, store_state
from pallas_kernels.tiled.linear.tasks import ScanTask, ScanTasks
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles


class Shared(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline
    state: RoundedState
    out: Tiles


class _Inputs(NamedTuple):
    problem: LinearScan
    spans: Spans | None


def linear_scan(target: Target, problem: LinearScan, results: Any, *, shortest: int) -> tuple[Array, Any]:
    """Serves requests of `shortest` tokens or more, and fills the output rows that no token owns."""
    return linear_scans(target, [problem], [results], shortest=shortest)[0]


def linear_scans(
    target: Target, problems: list[LinearScan], results: list[Any], *, shortest: int
) -> list[tuple[Array, Any]]:
    """Runs scans of the same shapes side by side, so that an operand which they share is read from memory once."""
    problem = problems[0]
    dtype = problem.q.dtype
    key_dim = problem.q.shape[-1]
    size = span_size(target, problem)
    tasks = ScanTasks(problem.tokens, size, shortest)
    grid = tasks.blocks, problem.heads, len(problems), tiles.panels_for(problem.v.shape[-1])

    def body(inputs: list[_Inputs], results: list[tuple[Ref, Ref | None]], shared: Shared) -> None:
        first, head, number, strip = unravel(block_index(), grid)
        for i, (own, refs) in enumerate(zip(inputs, results, strict=True)):
            serve = functools.partial(_serve, own, refs, shared, tasks, first, head, strip)
            pl.when(len(inputs) == 1 or number == i)(serve)

    wide, square = (tiles.tile_bytes(CHUNK, width) for width in (key_dim, PANEL))
    stages = min(2, (tiles.room_for_tiles() - wide - square) // (2 * wide + square))
    shared = Shared(
        q=allocate_pipeline(key_dim, dtype, stages),
        k=allocate_pipeline(key_dim, dtype, stages),
        v=allocate_pipeline(PANEL, dtype, stages),
        state=RoundedState.allocate(key_dim, dtype),
        out=Tiles.allocate(1, CHUNK, PANEL, dtype),
    )
    inputs = [
        _Inputs(own, None if size is None else sum_spans(own, states, size))
        for own, (_, states) in zip(problems, results, strict=True)
    ]
    blocks = math.prod(grid)
    return launch("linear_scan", body, inputs, results, blocks=blocks, scratch=shared, manual_barriers=True)


def _serve(
    inputs: _Inputs,
    results: tuple[Ref, Ref | None],
    shared: Shared,
    tasks: ScanTasks,
    first: Array,
    head: Array,
    strip: Array,
) -> None:
    """Takes one block's tasks, from the `first` on."""
    problem, spans = inputs
    out_ref, states = results
    earlier = problem.earlier_states(states)
    column = strip * PANEL

    def store(slot: Array, state: Array) -> None:
        store_state(problem, states, slot, head, column, state)

    def scan_of(sequence: LinearRequest, first_token: Int, end: Int) -> _Scan:
        chunks = Chunks.of(problem, sequence.start + first_token, jnp.asarray(end - first_token), head)
        return _Scan(chunks, column, shared, out_ref)

    def run(task: ScanTask, first_state: Callable[[], Array]) -> Array:
        def advance(first_token: Int, end: Int, state: Array) -> Array:
            scan = scan_of(task.sequence, first_token, end)
            scan.prime()
            return scan.run(state)

        if problem.checkpoints is not None:
            checkpoints = CheckpointWriter(problem.checkpoints, task.sequence, store)
            return checkpoints.through(task.first_token, task.end, first_state(), advance)
        scan = scan_of(task.sequence, task.first_token, task.end)
        scan.prime()  # first, so that the copies run while the state is loaded
        return scan.run(first_state())

    def whole(task: ScanTask) -> None:
        sequence = task.sequence
        store(sequence.slot, run(task, lambda: load_state(problem, earlier, sequence.source, head, column)))

    def one_span(spans: Spans, task: ScanTask) -> None:
        sequence = task.sequence
        span = Span(spans, problem, task.request, sequence, task.first_token, head, column)
        source = jnp.where(span.turn == 0, sequence.source, -1)
        state = run(task, lambda: span.add_sums(load_state(problem, earlier, source, head, column), span.turn))

        @pl.when(span.turn == 0)  # only the block that has read a pool's slot may overwrite it
        def _() -> None:
            is_cut = span.total > 1
            store(sequence.slot, span.add_sums(jnp.where(is_cut, 0.0, state), is_cut * span.total))

    def serve(task: ScanTask) -> None:
        pl.when(task.has_work)(lambda: whole(task) if spans is None else one_span(spans, task))
        scan_of(task.sequence, task.first_token, task.end).fill_rows(task.rows, task.sequence.filler)

    tasks.for_each(problem, first, serve)
    machine().await_sent()


@dataclass(frozen=True)
class _Scan:
    """One block's share of one run of tokens."""

    chunks: Chunks
    column: Array
    shared: Shared
    out_ref: Ref

    def prime(self) -> None:
        prime(self._streams())

    def run(self, state: Array) -> Array:
        """A fence costs about as much as a product, so a chunk's output and the new state leave behind one."""
        chunks = self.chunks
        shared = self.shared
        scale = self.chunks.problem.scale[0]
        queries, keys, values = self._streams()
        reverse = chunks.problem.reverse

        def weight(gap: Array) -> Array:
            gap = -gap if reverse else gap
            return jnp.where(gap >= 0, chunks.faded(gap) * scale, 0.0)

        within = intrinsics.by_diagonal(weight, SQUARE)
        carried = chunks.faded(SQUARE.row_numbers() + 1) * scale

        def advance(turn: Array, state: Array) -> Array:
            count = chunks.count(turn)
            first_key = turn * keys.members
            last = queries.members - 1
            key_slot, _ = (stream.cleaned(first_key, count) for stream in (keys, values))
            factor = chunks.faded(count - 1 - SQUARE.row_numbers()) if reverse else carried

            def answer(member: Array) -> None:
                """Forwards, several heads of queries may read one state."""
                step = turn * queries.members + member
                weights, out = self._read(queries.pipeline.wait(step), key_slot, within, factor)
                out = weights.add_values(out, shared.v.tiles, key_slot)
                self._write(out, turn, member, [(queries, step)], None)

            def add(member: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                """In reverse, several heads of keys and values may add to it."""
                refill(first_key + member - 1, keys, values)
                own, _ = (stream.cleaned(first_key + member, count) for stream in (keys, values))
                weights = tiles.row_products(shared.q.tiles, slot, shared.k.tiles, own) * within
                rounded = RoundedWeights.of(weights, shared.q.tiles.dtype)
                return self._add(sums, rounded, values.transposed(own), own, turn)

            if queries.members > 1:
                pl.loop(0, last)(answer)
            slot = queries.pipeline.wait(turn * queries.members + last)
            transposed = values.transposed(key_slot)  # loaded now, so that the first products hide the wait
            weights, out = self._read(slot, key_slot, within, factor)
            sums = self._add((out, state * chunks.faded(count)), weights, transposed, key_slot, turn)
            out, state = lax.fori_loop(1, keys.members, add, sums) if keys.members > 1 else sums
            self._write(out, turn, last, [(x, (turn + 1) * x.members - 1) for x in (queries, keys, values)], state)
            return state

        shared.state.publish(state)
        return lax.fori_loop(0, chunks.total, advance, state)

    def _read(self, slot: Array, key_slot: Array, within: Array, factor: Array) -> tuple[RoundedWeights, Array]:
        """Returns the queries' weights for their own chunk, and what they take from the state."""
        shared = self.shared

        def multiply(scores: Ref, earlier: Ref) -> tuple[RoundedWeights, Array]:
            tiles.issue_row_products(scores, shared.q.tiles, slot, shared.k.tiles, key_slot)
            only = intrinsics.uniform(slot * 0)  # or its descriptors wait in registers between chunks
            tiles.issue_row_products(earlier, shared.q.tiles, slot, shared.state.tiles, only)
            weights = machine().ready(scores, pending=shared.state.tiles.panels) * within
            rounded = RoundedWeights.of(weights, shared.q.tiles.dtype)
            return rounded, shared.state.restored(earlier[...]) * SQUARE.per_row(factor)

        return machine().with_sums(multiply, SQUARE.shape, SQUARE.shape)

    def _add(
        self, sums: tuple[Array, Array], weights: RoundedWeights, transposed: Array, slot: Array, turn: Array
    ) -> tuple[Array, Array]:
        """Adds a chunk's values to its output and to the state."""

        def multiply(sums: tuple[Ref, Ref]) -> None:
            out, state = sums
            tiles.issue_weighted_rows(out, weights.values, self.shared.v.tiles, slot)
            weighted = transposed.astype(F32) * self.chunks.joining(turn)
            issue_outer_products(state, weighted, self.shared.k.tiles, slot, exact=self.chunks.problem.returns_states)

        out, state = sums
        out, state = machine().add_to((weights.scaled(out), self.chunks.scaled(state)), multiply)
        return weights.restored(out), self.chunks.restored(state)

    def fill_rows(self, end: Array, filler: Array) -> None:
        """Writes the output rows between the run's last token and `end`."""

        @pl.loop(self.chunks.length, end, step=CHUNK)
        def _(first_token: Array) -> None:
            rows = SQUARE.full(filler)
            pl.loop(0, self._out_members)(lambda member: self._scatter(rows, first_token, end - first_token, member))

    @property
    def _out_members(self) -> int:
        return self.out_ref.shape[1] // self.chunks.problem.heads

    def _streams(self) -> tuple[Stream, Stream, Stream]:
        chunks = self.chunks
        problem = self.chunks.problem
        shared = self.shared
        members = problem.group // self._out_members
        return (
            Stream(chunks, shared.q, problem.q, self._out_members),
            Stream(chunks, shared.k, problem.k, members),
            Stream(chunks, shared.v, problem.v, members, self.column),
        )

    def _write(
        self, out: Array, turn: Array, member: Int, spent: list[tuple[Stream, Int]], state: Array | None
    ) -> None:
        """Also refills the slots of the steps that are `spent`, and publishes a new state."""
        chunks = self.chunks
        first_token = self.chunks.first_token(turn)
        count = self.chunks.count(turn)
        # The last copy has left the staging tile, and every warp has finished with the slots and the old state.
        machine().await_sent()
        for stream, step in spent:
            stream.fetch(step + stream.pipeline.stages)
        self.shared.out.write(0, out)
        machine().publish() if state is None else self.shared.state.publish(state)

        def by_copy() -> None:
            rows = Window(
                self.out_ref, (pl.ds(chunks.start + first_token, CHUNK), chunks.head * self._out_members + member)
            )
            self.shared.out.store(0, 0, rows, self.column)
            machine().send()

        lax.cond(count == CHUNK, by_copy, lambda: self._scatter(out, first_token, count, member))

    def _scatter(self, out: Array, first_token: Int, count: Array, member: Int) -> None:
        token = SQUARE.row_numbers()
        row = jnp.where(token < count, self.chunks.start + first_token + token, -1)
        indexed.store_rows(self.out_ref, (row, self.chunks.head * self._out_members + member), out, SQUARE, self.column)
