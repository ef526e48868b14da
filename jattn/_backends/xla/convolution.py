"""The short causal convolution, as a sum of gathers. JAX differentiates that for the backward pass."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import put, take
from jattn._backends.xla.faults import spoiled
from jattn._backends.xla.linear import bad_rows
from jattn._backends.xla.rows import live_mask
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32
from pallas_kernels.core.views import Strided, dense
from pallas_kernels.problems.convolution import Convolution, Ending
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.survey import PLAIN, surveyed


def convolution(_: Target, problem: Convolution, pool: Any) -> tuple[Array, Any]:
    """`take` and `put` need whole rows, so a pool that is a view is read and written as a whole."""
    out, states = _forward(*surveyed(dense((problem, pool))))
    if isinstance(pool, Strided):
        return out, replace(pool, base=pool.view.write(pool.base, states.reshape(pool.view.shape)))
    return out, states


def first_windows(_: Target, problem: Convolution, pool: Any) -> Array:
    """Returns each request's state in the pool, in float32."""
    problem, pool = surveyed(dense((problem, pool)))
    return _first_states(problem, _requests(problem)[0], pool)


def convolution_gradients(_: Target, problem: Convolution, d_out: Array, d_states: Any) -> dict[str, Any]:
    """With a pool, `problem.initial` has the `first_windows`, and the gradient "states" is the pool's."""
    problem, d_out, d_states = surveyed(dense((problem, d_out, d_states)))
    d_states = jnp.zeros_like(problem.final_type()) if d_states is None else d_states
    sequence, ending = _requests(problem)

    def results(inputs: dict[str, Any], initial: Array) -> tuple[Array, Array]:
        own = replace(problem, **inputs)
        return _outputs(own, initial), _states_after(own, initial, ending.tokens)

    initial: Any = _first_states(problem, sequence, None) if problem.pool is None else problem.initial
    # In the type of x, each tap's share of its gradient would be rounded before their sum.
    learned = {"x": problem.x.astype(F32), "kernel": problem.kernel, "bias": problem.bias}
    _results, pull_back = jax.vjp(results, learned, initial)
    d_final = take(d_states, ending.slot).astype(F32) if d_states.size else jnp.zeros_like(initial)
    gradients, d_initial = pull_back((d_out.astype(F32), d_final))
    d_initial = jnp.where(sequence.source[:, None, None] >= 0, d_initial, 0.0)
    gradients["x"] = spoiled(gradients["x"], bad_rows(problem.tokens, problem.sequence)).astype(problem.x.dtype)
    if problem.initial is None:
        return gradients | {"states": None}
    return gradients | {"states": put(d_states, ending.slot, d_initial) if d_states.size else d_states}


def _forward(problem: Convolution, pool: Any) -> tuple[Array, Array]:
    sequence, ending = _requests(problem)
    initial = _first_states(problem, sequence, pool)
    out = _outputs(problem, initial)
    if pool is not None and not pool.size:
        return out, pool
    final = spoiled(_states_after(problem, initial, ending.tokens), ending.is_bad)
    if problem.pool is None:
        return out, final.astype(problem.final_type().dtype)
    if (checkpoints := problem.pool.checkpoints) is not None:
        at, slots = jax.vmap(lambda number: checkpoints.entry(sequence.entry, number))(jnp.arange(checkpoints.count))
        states = jax.vmap(lambda tokens: _states_after(problem, initial, tokens))(at)
        pool = put(pool, jnp.where(sequence.slot >= 0, slots, -1), states)
    return out, put(pool, ending.slot, final)


def _requests(problem: Convolution, numbers: Array | None = None) -> tuple[LinearRequest, Ending]:
    """Describes those requests of a surveyed call, and by default all."""
    sequence = problem.sequence(jnp.arange(problem.tokens.count, dtype=jnp.int32) if numbers is None else numbers)
    return sequence, jax.vmap(lambda one: problem.ending(one, PLAIN))(sequence)


def _first_states(problem: Convolution, sequence: LinearRequest, pool: Array | None) -> Array:
    """Returns each request's state before the call, in float32."""
    earlier = problem.initial if pool is None else pool
    if earlier is None or not earlier.size:
        return jnp.zeros(problem.final_type().shape, F32)
    return take(earlier, sequence.source).astype(F32)


def _outputs(problem: Convolution, initial: Array) -> Array:
    tokens = problem.tokens
    row = jnp.arange(tokens.rows, dtype=jnp.int32)
    holder = tokens.holder(row)
    with_gaps = _requests(problem, jnp.arange(-1, tokens.count + 1, dtype=jnp.int32))
    sequence, ending = jax.tree.map(lambda x: x[holder + 1], with_gaps)
    token = row - sequence.start
    is_live = token < sequence.length
    depth = token
    if problem.tree is not None:
        mask = live_mask(problem.tree, tokens)
        depths = mask.sum(axis=-1, dtype=jnp.int32) - 1
        depth = take(depths, (sequence.entry, token))
    reach = problem.reach_of(sequence, token, problem.reach(sequence, token))
    total = 0.0 if problem.bias is None else problem.bias.astype(F32)
    for i in range(problem.width):
        place = depth + i - (problem.width - 1)
        node = place
        if problem.tree is not None:
            is_there = take(mask, (sequence.entry, token)) & (depths[sequence.entry] == place[:, None])
            node = is_there.argmax(axis=1)
        counts = is_live if reach is None else is_live & (problem.width - 1 - i <= reach)
        total += problem.kernel[:, i].astype(F32) * _inputs_at(problem, initial, sequence, place, node, counts)
    out = jax.nn.silu(total) if problem.silu else total
    return spoiled(jnp.where(is_live[:, None], out, 0.0), ending.is_bad).astype(problem.x.dtype)


def _states_after(problem: Convolution, initial: Array, counts: Array) -> Array:
    """Returns each request's state after so many of its tokens, or of the nodes that it has accepted."""
    sequence = problem.sequence(jnp.arange(problem.tokens.count, dtype=jnp.int32)[:, None])
    place = counts[:, None] + jnp.arange(1 - problem.width, 0)
    is_path = problem.accepted is not None and not problem.counts_accepted and problem.accepted.size
    node = take(problem.accepted, (sequence.entry, place)) if is_path else place
    reach = problem.reach(sequence, counts[:, None])
    return _inputs_at(problem, initial, sequence, place, node, reach is None or counts[:, None] - place <= reach)


def _inputs_at(
    problem: Convolution, initial: Array, sequence: LinearRequest, place: Array, node: Array, is_live: Array | bool
) -> Array:
    """Returns the inputs at places on the requests' ways: those of the nodes there, or before 0 those of the states."""
    own = take(problem.x.astype(F32), jnp.where(is_live & (place >= 0), sequence.start + node, -1))
    if not initial.size:
        return own
    stored = take(initial, (sequence.entry, jnp.where(is_live, place + problem.width - 1, -1)))
    return jnp.where((place >= 0)[..., None], own, stored)
