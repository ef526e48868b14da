"""Softmax attention: tiles of queries, several at once, each in a loop over the key tiles that it sees."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._xla._blocks import blocks_at_once, careful_product, put, take, tokens_per_block, with_trusted_offsets
from pallas_kernels.integers import divide_up
from pallas_kernels.primitive import Target
from pallas_kernels.problem import Attention
from pallas_kernels.schedule import TileSchedule
from pallas_kernels.score import finite, join, reciprocal

_MOST_QUERIES, _MOST_KEYS = 128, 256

type Results = tuple[Array, Array]


def attention(target: Target, problem: Attention) -> tuple[Array, Array | None]:
    problem = with_trusted_offsets(problem)
    schedule = TileSchedule(problem.queries, tokens_per_block(problem.queries, _MOST_QUERIES))
    keys = max(1, min(_MOST_KEYS, problem.keys.capacity))
    per_key = schedule.tokens * problem.heads + problem.keys.heads * (problem.q.shape[-1] + problem.value_dim)
    width = blocks_at_once(target, schedule.tasks, keys * per_key)

    def advance(step: Array, results: Results) -> Results:
        blocks = step * width + jnp.arange(width)
        rows, out, lse = jax.vmap(lambda block: _query_tile(problem, schedule, block, keys))(blocks)
        return put(results[0], rows, out), put(results[1], rows, lse)

    shape = problem.result_types()[0].shape
    results = jnp.zeros(shape, problem.out_dtype), jnp.full(shape[:-1], -jnp.inf, jnp.float32)
    out, lse = lax.fori_loop(0, -(-schedule.tasks // width), advance, results)
    return out, lse if problem.return_lse else None


def _query_tile(problem: Attention, schedule: TileSchedule, block: Array, size: int) -> tuple[Array, Array, Array]:
    """Returns the rows that one tile fills, with -1 for none, and their outputs and LSEs."""
    work, keys, scores = schedule.locate(block), problem.keys, problem.scores
    request, token = problem.request(work.request), work.first_token + jnp.arange(schedule.tokens)
    live = work.exists & (token < request.length)
    rows = jnp.where(live, request.start + token, -1)
    shape = schedule.tokens, keys.heads, problem.group
    q, head = take(problem.q, rows).reshape(*shape, -1), jnp.arange(problem.heads).reshape(shape[1:])
    slope, by_token = scores.slope(request.index, head[..., None]), token[:, None, None, None]
    first = request.first_key(work.first_token)
    end = jnp.where(live[0], request.end_key(jnp.minimum(token[-1], request.length - 1)), 0)

    def absorb(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, old_peak, total), key = carry, first + step * size + jnp.arange(size)
        page, row = keys.find(request.index, key)
        index = keys.index(page, jnp.where(key < end, row, -1), slice(None))
        distance = (request.position + by_token - key).astype(jnp.float32)
        products = careful_product("thgd,khd->thgk", q, take(keys.k, index), right_axis=-1)
        logits = scores.logits(products, slope, distance)
        logits = jnp.where((key >= request.first_key(by_token)) & (key < request.end_key(by_token)), logits, -jnp.inf)
        peak = jnp.maximum(old_peak, logits.max(axis=-1))
        weights, rescale = jnp.exp(logits - finite(peak)[..., None]), jnp.exp(old_peak - finite(peak))
        weighted = careful_product("thgk,khd->thgd", weights.astype(q.dtype), take(keys.v, index), right_axis=0)
        return out * rescale[..., None] + weighted, peak, total * rescale + weights.sum(axis=-1)

    nothing = jnp.zeros((*shape, problem.value_dim)), jnp.full(shape, -jnp.inf), jnp.zeros(shape)
    out, peak, total = lax.fori_loop(0, divide_up(jnp.maximum(end - first, 0), size), absorb, nothing)
    lse, factor = finite(peak) + jnp.log(total), reciprocal(total)
    if scores.sinks is not None:
        lse, share = join(lse, scores.sinks[head])
        factor *= share
    out = jnp.where(factor[..., None] == 0, 0.0, out * factor[..., None])
    return rows, out.reshape(schedule.tokens, problem.heads, -1), lse.reshape(schedule.tokens, -1)
