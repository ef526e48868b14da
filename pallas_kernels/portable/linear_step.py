"""Linear attention for requests of one token or none: each state passes through registers once.

    state [dim, columns] = rule.step(state, token)
    out [columns]        = scale * q @ state

A block holds one `StateStrip` of one head.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.checkpoints import CheckpointWriter
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable.state_strip import StateStrip
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import NORM_EPSILON, Token, fade_of, safe_decay


def linear_step(problem: Recurrence, results: Any) -> tuple[Array, Array]:
    """Writes the state and the first output row of each request that has at most one token."""
    _, states = results
    strip = StateStrip.of(states, problem.transposed)

    def body(problem: Recurrence, results: tuple[Ref, Ref], _scratch: None) -> None:
        out_ref, states = results
        block, part = split(block_index(), strip.count)
        number, head = split(block, problem.heads)
        sequence = problem.sequence(number)
        first = part * strip.values
        stepping = sequence.length == 1
        row = jnp.where(stepping, sequence.start, -1)

        def store(slot: Array, state: Array) -> None:
            strip.store(states, (slot, head), first, state)

        def query_of(member: Int) -> Array:
            return _key_vector(problem, strip, problem.q, row, problem.query_head(head, member))

        @pl.when(sequence.length <= 1)
        def _() -> None:
            # With no token, an initial state is copied, and a pool's slot is left alone unless it starts from zero.
            slot = sequence.slot if problem.pool is None else sequence.changed_slot
            source = jnp.where(slot >= 0, sequence.source, -1) if problem.checkpoints is None else sequence.source
            checkpoints = CheckpointWriter(problem.checkpoints, sequence, store)
            state = strip.load(problem.earlier_states(states), (source, head), first)
            token = _token(problem, strip, row, head, first)
            first_query = query_of(0)  # now, so that its load does not wait for the state's
            checkpoints.save(0, state)
            fade = jnp.where(stepping, token.fade, 1.0 + sequence.filler)
            state = problem.rule.step(state, token._replace(fade=fade), strip)
            store(slot, state)
            checkpoints.save(1, state)

            def answer(member: Int, query: Array) -> None:
                out = strip.sum_over_keys(state * strip.along_keys(query)) * problem.scale[0]
                index = sequence.start, head * problem.group + member
                strip.store_values(out_ref, index, first, jnp.where(stepping, out, sequence.filler))

            @pl.when(sequence.span > 0)
            def _() -> None:
                answer(0, first_query)
                if problem.group > 1:
                    pl.loop(1, problem.group)(lambda member: answer(member, query_of(member)))

    return launch("linear_step", body, problem, results, blocks=problem.tokens.count * problem.heads * strip.count)


def _key_vector(problem: Recurrence, strip: StateStrip, source: Ref, row: Array, head: Int) -> Array:
    index = row, head, strip.key_channels()
    vector = indexed.gather(source, index, strip.key_layout, runs=strip.transposed).astype(F32)
    return vector * lax.rsqrt((vector * vector).sum() + NORM_EPSILON) if problem.normalize else vector


def _token(problem: Recurrence, strip: StateStrip, row: Array, head: Array, first: Array) -> Token:
    """A negative row gives a key and a value of zeros."""
    rule = problem.rule

    def read(source: Ref, index: tuple[Int, ...]) -> Array:
        if rule.form == "channel":
            return indexed.gather(source, index, strip.key_layout, runs=strip.transposed)
        return indexed.element(source, index)

    index = row, head, strip.value_channels(first)
    value = indexed.gather(problem.v, index, strip.value_layout, runs=not strip.transposed)
    decay = rule.read_decay(read, row, head, strip.key_channels())
    strength = None if rule.strength is None else rule.safe_strength(indexed.element(rule.strength, (row, head)))
    if rule.form == "channel":
        intrinsics.join_warps()  # or ptxas delays the value's loads until the decay has arrived
    key = _key_vector(problem, strip, problem.k, row, problem.key_head(head))
    return Token(key, value.astype(F32), fade_of(safe_decay(decay)), strength)
