"""The gradient of the decay, by a scan that carries the state and its `moment`: each term times its age.

    d_decay = -(scale * sum over tokens t of q[t] @ moment[t] . d_out[t]) - sum(moment[last] * d_final)

Getting it from the gradients of q and k would subtract large sums that rounding has already touched. The result is
bilinear in key and value columns, so a block owns one square of [64, 64] of one head's state, for chunks of 64 tokens.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, SQUARE, STRIP, Fragment, add_strips
from pallas_kernels.device.launch import block_index, launch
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
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.alignment import aligned
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import panels_for


class Shared(NamedTuple):
    q: Pipeline
    d_out: Pipeline
    k: Pipeline
    v: Pipeline


def decay_gradient(problem: LinearScan, d_out: Array, d_final: Array | None) -> Array:
    """Returns [requests, heads], for a call without a pool."""
    d_out = aligned(d_out)
    grid = problem.tokens.count, problem.heads, panels_for(problem.k.shape[-1]), panels_for(problem.v.shape[-1])

    def body(inputs: tuple[LinearScan, Ref, Ref | None], shares: Ref, pipelines: Shared) -> None:
        problem, d_out, d_final = inputs
        request, head, *panels = unravel(block_index(), grid)
        sequence = problem.sequence(request)
        key_column, column = (panel * PANEL for panel in panels)
        chunks = Chunks.of(problem, sequence.start, sequence.length, head)
        streams = (
            Stream(chunks, pipelines.q, problem.q, problem.group, key_column),
            Stream(chunks, pipelines.d_out, d_out, problem.group, column),
            Stream(chunks, pipelines.k, problem.k, 1, key_column),
            Stream(chunks, pipelines.v, problem.v, 1, column),
        )

        def load(states: Ref | None) -> Array:
            element = problem.oriented(SQUARE.plus_columns(key_column), SQUARE.per_row(SQUARE.row_numbers() + column))
            index = jnp.where(sequence.length > 0, request, -1), head, *element
            return SQUARE.full(0.0) if states is None else indexed.gather(states, index, SQUARE.layout)

        prime(streams)
        total, moment = _scan(chunks, load(problem.initial), *streams)
        total = add_strips(total * problem.scale[0], moment * load(d_final)).sum(axis=1)
        indexed.scatter(shares, (block_index(), SQUARE.row_numbers()), total * -CHUNK, SQUARE.row_layout)

    blocks = math.prod(grid)
    pipelines = Shared(*(allocate_pipeline(PANEL, problem.q.dtype) for _ in Shared._fields))
    inputs = (problem, d_out, d_final)
    result = jax.ShapeDtypeStruct((blocks, SQUARE.rows), F32)
    shares = launch("decay_gradient", body, inputs, result, blocks=blocks, scratch=pipelines, manual_barriers=True)
    return shares.reshape(*grid[:2], -1).sum(axis=2)


def _scan(chunks: Chunks, state: Array, q: Stream, d_out: Stream, k: Stream, v: Stream) -> tuple[Array, Array]:
    """Returns the outputs' share and the final moment. Ages count in chunks, so that float16 operands stay in range."""
    gap = jnp.maximum(SQUARE.minus_columns(SQUARE.row_numbers()), 0)
    within = chunks.faded(gap) * gap * (1 / CHUNK)

    def advance(turn: Array, carry: tuple[Array, Array, Array]) -> Any:
        total, state, moment = carry
        count = chunks.count(turn)
        key_slot, _ = (stream.cleaned(turn, count) for stream in (k, v))

        def answer(member: Int, total: Array) -> Array:
            step = turn * q.members + member
            slot, _ = (stream.cleaned(step, count) for stream in (q, d_out))
            scores = tiles.row_products(q.pipeline.tiles, slot, k.pipeline.tiles, key_slot) * within
            total = add_strips(
                total, scores * tiles.row_products(d_out.pipeline.tiles, slot, v.pipeline.tiles, key_slot)
            )
            age = -SQUARE.minus_columns(jnp.int32(-1))
            weighted = d_out.transposed(slot).astype(F32) * chunks.faded(age)
            for values, earlier in ((weighted, moment), (weighted * (age * (1 / CHUNK)), state)):
                products = add_outer_products(SQUARE.full(0.0), values, q.pipeline.tiles, slot)
                total = add_strips(total, products * earlier)
            refill(step, q, d_out)
            return total

        total = lax.fori_loop(0, q.members, answer, total)
        weighted = v.transposed(key_slot).astype(F32) * chunks.joining(turn)
        fade = chunks.faded(count)
        aged = weighted * (SQUARE.minus_columns(count - 1) * (1 / CHUNK))
        moment = (moment + state * (count.astype(F32) / CHUNK)) * fade
        moment = add_outer_products(moment, aged, k.pipeline.tiles, key_slot)
        state = add_outer_products(state * fade, weighted, k.pipeline.tiles, key_slot)
        refill(turn, k, v)
        return total, state, moment

    start = Fragment(SQUARE.rows, STRIP).full(0.0), state, SQUARE.full(0.0)
    total, _, moment = lax.fori_loop(0, chunks.total, advance, start)
    return total, moment
