"""Linear attention: requests, several at once, each in a float32 scan over chunks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._xla._blocks import blocks_at_once, product, put, take, tokens_per_block, with_trusted_offsets
from pallas_kernels.integers import clamp, divide_up
from pallas_kernels.primitive import Target
from pallas_kernels.recurrence import Recurrence

_MOST_TOKENS = 64

type Results = tuple[Array, Array]


def linear(target: Target, problem: Recurrence, pool: Array | None) -> Results:
    problem = with_trusted_offsets(problem)
    states = jnp.zeros(problem.final_type().shape) if pool is None else pool
    count, size = problem.tokens.count, tokens_per_block(problem.tokens, _MOST_TOKENS)
    width = blocks_at_once(target, count, problem.q.shape[1] * (size + states.shape[2]) * (size + states.shape[3]))

    def serve(step: Array, results: Results) -> Results:
        out, states = results
        sequence = jax.vmap(lambda number: problem.sequence(number, len(states)))(step * width + jnp.arange(width))

        def advance(chunk: Array, carry: Results) -> Results:
            token = chunk * size + jnp.arange(size)
            rows = jnp.where(token < sequence.length[:, None], sequence.start[:, None] + token, -1)
            counts = clamp(sequence.length - chunk * size, 0, size)
            answers, state = jax.vmap(lambda *one: _chunk(problem, *one))(rows, counts, carry[1])
            return put(carry[0], rows, answers), state

        earlier = problem.earlier_states(states)
        state = jnp.zeros((width, *states.shape[1:])) if earlier is None else take(earlier, sequence.source)
        out, state = lax.fori_loop(0, divide_up(sequence.length.max(), size), advance, (out, state))
        return out, put(states, jnp.where((sequence.length > 0) | (pool is None), sequence.slot, -1), state)

    return lax.fori_loop(0, -(-count // width), serve, (jnp.zeros(problem.out_type().shape, problem.q.dtype), states))


def _chunk(problem: Recurrence, rows: Array, count: Array, state: Array) -> Results:
    """Advances one request by the first `count` of `rows`."""
    size, decay = len(rows), problem.decay_of(jnp.arange(problem.heads))
    q, k, v = (take(x, rows).astype(jnp.float32) for x in (problem.q, problem.k, problem.v))
    q, token = q.reshape(size, problem.heads, problem.group, -1), jnp.arange(size)

    def faded(distance: Array) -> Array:
        """With a last axis of heads."""
        return jnp.exp(-decay * jnp.maximum(distance, 0).astype(jnp.float32)[..., None])

    gap = token[:, None] - token
    scores = jnp.where(gap[..., None, None] >= 0, product("thgd,shd->tshg", q, k) * faded(gap)[..., None], 0.0)
    out = product("tshg,she->thge", scores, v) + product("thgd,hde->thge", q, state) * faded(token + 1)[..., None, None]
    state = state * faded(count)[:, None, None] + product("shd,she->hde", k, v * faded(count - 1 - token)[..., None])
    return out.reshape(size, -1, v.shape[-1]) * problem.scale[0], state
