"""Cuts long sequences into spans, so that a few of them fill the chip.

The kernel here computes what each span adds to the state, in chunks of 64 tokens and strips of 64 value columns:

    sum [64, dim] = sum over the span's tokens j of exp(-decay * (tokens after j)) * outer(v[j], k[j])

A scan of any span then starts from the faded sums of those before it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import clamp, divide, divide_up, unravel
from pallas_kernels.core.sizes import least
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.tiled.linear.chunks import (
    CHUNK,
    Chunks,
    Stream,
    add_outer_products,
    allocate_pipeline,
    prime,
    refill,
)
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.states import load_state, state_tile
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import panels_for

_BLOCKS_PER_MULTIPROCESSOR = 2
_FEWEST_SPANS = 3  # the first kernel adds half again to the work
_MOST_SPANS = 32  # each block sums all spans before its own
_FEWEST_TOKENS = 4 * CHUNK


def span_size(target: Target, problem: LinearScan) -> int | None:
    """Returns the tokens in a span, or None if whole sequences do as well."""
    tokens = problem.tokens
    blocks = problem.heads * panels_for(problem.v.shape[-1])
    spans = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // (blocks * (1 if tokens.is_packed else tokens.count))
    spans = least(spans, _MOST_SPANS, tokens.longest // _FEWEST_TOKENS)
    return pl.cdiv(tokens.longest, spans * CHUNK) * CHUNK if spans >= _FEWEST_SPANS else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spans:
    """The sum that each span of a sequence longer than `size` adds. The first visited includes the initial state."""

    sums: Ref  # [spans, heads, value columns, key columns]
    size: int = field(metadata={"static": True})

    def schedule(self, problem: LinearScan) -> TileSchedule:
        return TileSchedule(problem.tokens, self.size, skip=self.size)


class Span(NamedTuple):
    """One block's span of one sequence."""

    spans: Spans
    problem: LinearScan
    request: Array
    sequence: LinearRequest
    first_token: Array
    head: Array
    column: Array

    @property
    def total(self) -> Array:
        return divide_up(self.sequence.length, self.spans.size)

    @property
    def turn(self) -> Array:
        """The number of spans that the scan visits before this one."""
        return self._reversed(divide(self.first_token, self.spans.size))

    def chunks(self, first_token: Array | None = None) -> Chunks:
        first = self.first_token if first_token is None else first_token
        length = clamp(self.sequence.length - first, 0, self.spans.size)
        return Chunks.of(self.problem, self.sequence.start + first, length, self.head)

    def place(self, turn: Int) -> tuple[Any, ...]:
        first = self.spans.schedule(self.problem).first_task(self.request)
        return first + turn, self.head, state_tile(self.problem).row_numbers() + self.column

    def add_sums(self, state: Array, count: Int) -> Array:
        """Advances a state through the first `count` spans."""

        def add(turn: Array, state: Array) -> Array:
            chunks = self.chunks(self._reversed(turn) * self.spans.size)
            added = indexed.load_rows(self.spans.sums, self.place(turn), state_tile(self.problem))
            return state * chunks.faded(chunks.length) + added

        return lax.fori_loop(0, count, add, state)

    def _reversed(self, number: Array) -> Array:
        return self.total - 1 - number if self.problem.reverse else number


def sum_spans(problem: LinearScan, states: Any, size: int) -> Spans:
    """`states` is the pool, or else what the call returns."""
    strips = panels_for(problem.v.shape[-1])
    tile = state_tile(problem)
    dtype = problem.k.dtype
    shape = Spans(None, size).schedule(problem).tasks, problem.heads, strips
    members = problem.group if problem.reverse else 1

    def body(inputs: tuple[LinearScan, Ref | None], spans: Spans, pipelines: tuple[Pipeline, Pipeline]) -> None:
        problem, pool = inputs
        key_pipeline, value_pipeline = pipelines
        task, head, strip = unravel(block_index(), shape)
        work = spans.schedule(problem).locate(task)
        sequence = problem.sequence(work.request)
        span = Span(spans, problem, work.request, sequence, work.first_token, head, strip * PANEL)
        chunks = span.chunks()
        keys = Stream(chunks, key_pipeline, problem.k, members)
        values = Stream(chunks, value_pipeline, problem.v, members, span.column)

        def advance(step: Array, state: Array) -> Array:
            turn, member = unravel(step, (0, members))
            for stream in (keys, values):
                stream.cleaned(step, chunks.count(turn))
            slot = keys.pipeline.slot(step)
            fade = chunks.faded(jnp.where(member == 0, chunks.count(turn), 0))
            weighted = values.transposed(slot).astype(F32) * chunks.joining(turn)
            state = chunks.scaled(state * fade)
            state = add_outer_products(state, weighted, keys.pipeline.tiles, slot, exact=problem.returns_states)
            state = chunks.restored(state)
            refill(step, keys, values)
            return state

        @pl.when(work.exists & (span.total > 1) & (chunks.length > 0))
        def _() -> None:
            prime((keys, values))
            source = jnp.where(span.turn == 0, sequence.source, -1)
            state = load_state(problem, problem.earlier_states(pool), source, head, span.column)
            state = lax.fori_loop(0, chunks.total * members, advance, state)
            indexed.store_rows(spans.sums, span.place(span.turn), state, tile)

    spans = Spans(jax.ShapeDtypeStruct((*shape[:2], strips * PANEL, tile.columns), F32), size)
    inputs = problem, None if problem.pool is None else states
    pipelines = allocate_pipeline(tile.columns, dtype), allocate_pipeline(PANEL, dtype)
    blocks = math.prod(shape)
    return launch("sum_spans", body, inputs, spans, blocks=blocks, scratch=pipelines, manual_barriers=True)
