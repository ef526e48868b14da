"""Linear attention: requests, several at once, each in a float32 scan over chunks."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import put, sum_by_request, take
from jattn._backends.xla.blocks import blocks_at_once, product, tokens_per_block
from jattn._backends.xla.faults import spoiled
from pallas_kernels.core.integers import clamp, divide_up
from pallas_kernels.core.target import Target
from pallas_kernels.core.views import bases, dense, rebased
from pallas_kernels.problems.recurrence import LinearRequest, Recurrence
from pallas_kernels.problems.states import Move
from pallas_kernels.problems.survey import surveyed

_MOST_TOKENS = 64

type Results = tuple[Array, Any]


def linear(target: Target, problem: Recurrence, pool: Array | None) -> Results:
    problem = surveyed(dense(problem))
    states = jax.tree.map(jnp.zeros_like, problem.final_type()) if pool is None else pool
    count = problem.tokens.count
    size = tokens_per_block(problem.tokens, _MOST_TOKENS)
    shape = problem.heads, problem.k.shape[-1], problem.v.shape[-1]
    width = blocks_at_once(target, count, problem.heads * problem.group * (size + shape[1]) * (size + shape[2]))

    def oriented(state: Array) -> Array:
        return state.mT if problem.transposed else state

    def serve(step: Array, results: Results) -> Results:
        out, states = results
        sequence = jax.vmap(lambda number: problem.sequence(number, states))(step * width + jnp.arange(width))
        chunks = divide_up(sequence.length.max(), size)

        def advance(turn: Array, carry: Results) -> Results:
            first = (chunks - 1 - turn if problem.reverse else turn) * size
            token = first + jnp.arange(size)
            rows = jnp.where(token < sequence.length[:, None], sequence.start[:, None] + token, -1)
            counts = clamp(sequence.length - first, 0, size)
            answers, state = jax.vmap(lambda *one: _chunk(problem, *one))(rows, counts, carry[1])
            return put(carry[0], rows, answers), state

        earlier = problem.earlier_states(states)
        state = jnp.zeros((width, *shape)) if earlier is None else oriented(take(earlier, sequence.source))
        out, state = lax.fori_loop(0, chunks, advance, (out, state))
        slots = sequence.slot if pool is None else sequence.changed_slot
        state = state if problem.reverse else spoiled(state, sequence.is_bad)
        return out, None if states is None else put(states, slots, oriented(state))

    start = jnp.zeros_like(problem.out_type()), states
    made = lax.fori_loop(0, -(-count // width), lambda i, x: bases(serve(i, rebased(start, x))), bases(start))
    out, states = rebased(start, made)
    return spoiled(out, bad_rows(problem, states)), states


def bad_rows(problem: Recurrence, states: Any) -> Array:
    """Marks the rows of the bad requests of a surveyed call."""
    return problem.sequence(problem.tokens.holder(jnp.arange(problem.tokens.rows, dtype=jnp.int32)), states).is_bad


def scan(target: Target, problem: Recurrence) -> Results:
    return linear(target, problem, None)


def decay_gradient(target: Target, problem: Recurrence, d_out: Array, d_final: Array | None) -> Array:
    """Heads do not mix, so one pass in forward mode gives the derivatives of all, and stores no states."""
    problem, d_out, d_final = dense((problem, d_out, d_final))
    wide = replace(problem, q=problem.q.astype(jnp.float32))
    tokens = surveyed(problem.tokens)
    _, (out, final) = jax.jvp(
        lambda decay: scan(target, replace(wide, decay=decay)), (problem.decay,), (jnp.ones_like(problem.decay),)
    )
    row = jnp.arange(tokens.rows)
    token = row - tokens.start(request := tokens.owner(row))
    live = ((token >= 0) & (token < tokens.length(request)))[:, None, None]
    gradient = sum_by_request(
        jnp.where(live, out * d_out, 0.0).reshape(len(row), problem.heads, -1).sum(axis=2), tokens
    )
    if d_final is None:
        return gradient
    moved = (tokens.length(jnp.arange(tokens.count)) > 0)[:, None, None, None]
    return gradient + jnp.where(moved, final * d_final, 0.0).sum(axis=(2, 3))


def move_states(_: Target, problem: Recurrence, move: Move, source: Array, pool: Array | None) -> Array:
    route = move.choose(jnp.arange(problem.tokens.count), _sequences(problem, move))
    states = spoiled(take(source, route.read), route.is_spoiled)
    return states if pool is None else put(pool, route.written, states)


def live_lengths(_: Target, problem: Recurrence, move: Move) -> Array:
    return _sequences(problem, move).length


def _sequences(problem: Recurrence, move: Move) -> LinearRequest:
    return surveyed(dense(problem)).sequence(jnp.arange(problem.tokens.count), move)


def _chunk(problem: Recurrence, rows: Array, count: Array, state: Array) -> Results:
    """Advances one request by the first `count` of `rows`. Of the groups g and m of heads, one has size 1."""
    size = len(rows)
    decay = problem.decay_of(jnp.arange(problem.heads))
    q, k, v = (
        take(x, rows).astype(jnp.float32).reshape(size, problem.heads, -1, x.shape[-1])
        for x in (problem.q, problem.k, problem.v)
    )

    def faded(distance: Array) -> Array:
        """Returns what is left after a distance, with last axes for the heads, their groups and channels."""
        return jnp.exp(-decay * jnp.maximum(distance, 0).astype(jnp.float32)[..., None])[..., None, None]

    token = jnp.arange(size)
    gap = token[:, None] - token
    reading = faded(token + 1) * problem.scale[0]
    joining = faded(count - 1 - token)
    if problem.reverse:
        gap = -gap
        reading, joining = joining, reading
    scores = jnp.where(gap[..., None, None, None] >= 0, product("thgd,shmd->tshgm", q, k) * faded(gap), 0.0)
    out = product("tshgm,shme->thge", scores, v) * problem.scale[0] + product("thgd,hde->thge", q, state) * reading
    return out.reshape(size, -1, v.shape[-1]), state * faded(count) + product("shmd,shme->hde", k, v * joining)
