"""The short causal convolution, as a sum of gathers. `outputs` and `states_after` are differentiable."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import put, take
from jattn._backends.xla.faults import spoiled
from jattn._backends.xla.rows import live_mask
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32
from pallas_kernels.core.views import dense
from pallas_kernels.problems.convolution import Convolution, Ending
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.survey import PLAIN, surveyed


def convolution(_: Target, problem: Convolution, pool: Any) -> tuple[Array, Array]:
    problem, pool = surveyed(dense((problem, pool)))
    sequence, ending = requests_of(problem)
    initial = first_states(problem, sequence, pool)
    out = outputs(problem, initial)
    final = spoiled(states_after(problem, initial, ending.tokens), ending.is_bad)
    if problem.pool is None:
        return out, final.astype(problem.final_type().dtype)
    if (checkpoints := problem.pool.checkpoints) is not None:
        at, slots = jax.vmap(lambda number: checkpoints.entry(sequence.entry, number))(jnp.arange(checkpoints.count))
        states = jax.vmap(lambda tokens: states_after(problem, initial, tokens))(at)
        pool = put(pool, jnp.where(sequence.slot >= 0, slots, -1), states)
    return out, put(pool, ending.slot, final)


def requests_of(problem: Convolution, numbers: Array | None = None) -> tuple[LinearRequest, Ending]:
    """Describes those requests of a surveyed call, and by default all."""
    sequence = problem.sequence(jnp.arange(problem.tokens.count, dtype=jnp.int32) if numbers is None else numbers)
    return sequence, jax.vmap(lambda one: problem.ending(one, PLAIN))(sequence)


def first_states(problem: Convolution, sequence: LinearRequest, pool: Array | None) -> Array:
    """Returns each request's state before the call, in float32."""
    earlier = problem.initial if pool is None else pool
    if earlier is None or not earlier.size:
        return jnp.zeros(problem.final_type().shape, F32)
    return take(earlier, sequence.source).astype(F32)


def outputs(problem: Convolution, initial: Array) -> Array:
    tokens = problem.tokens
    row = jnp.arange(tokens.rows, dtype=jnp.int32)
    holder = tokens.holder(row)
    with_gaps = requests_of(problem, jnp.arange(-1, tokens.count + 1, dtype=jnp.int32))
    sequence, ending = jax.tree.map(lambda x: x[holder + 1], with_gaps)
    token = row - sequence.start
    is_live = token < sequence.length
    depth = token
    if problem.tree is not None:
        mask = live_mask(problem.tree, tokens)
        depths = mask.sum(axis=-1, dtype=jnp.int32) - 1
        depth = take(depths, (sequence.entry, token))
    total = 0.0 if problem.bias is None else problem.bias.astype(F32)
    for i in range(problem.width):
        place = depth + i - (problem.width - 1)
        node = place
        if problem.tree is not None:
            is_there = take(mask, (sequence.entry, token)) & (depths[sequence.entry] == place[:, None])
            node = is_there.argmax(axis=1)
        total += problem.kernel[:, i].astype(F32) * _inputs_at(problem, initial, sequence, place, node, is_live)
    out = jax.nn.silu(total) if problem.silu else total
    return spoiled(jnp.where(is_live[:, None], out, 0.0), ending.is_bad).astype(problem.x.dtype)


def states_after(problem: Convolution, initial: Array, counts: Array) -> Array:
    """Returns each request's state after so many of its tokens, or of the nodes that it has accepted."""
    sequence = problem.sequence(jnp.arange(problem.tokens.count, dtype=jnp.int32)[:, None])
    place = counts[:, None] + jnp.arange(1 - problem.width, 0)
    is_path = problem.accepted is not None and not problem.counts_accepted and problem.accepted.size
    node = take(problem.accepted, (sequence.entry, place)) if is_path else place
    return _inputs_at(problem, initial, sequence, place, node, True)


def _inputs_at(
    problem: Convolution, initial: Array, sequence: LinearRequest, place: Array, node: Array, is_live: Array | bool
) -> Array:
    """Returns the inputs at places on the requests' ways: those of the nodes there, or before 0 those of the states."""
    own = take(problem.x.astype(F32), jnp.where(is_live & (place >= 0), sequence.start + node, -1))
    if not initial.size:
        return own
    stored = take(initial, (sequence.entry, jnp.where(is_live, place + problem.width - 1, -1)))
    return jnp.where((place >= 0)[..., None], own, stored)
