"""Chooses keys: one tile of queries after another, each with a row of scores that grows by tiles of keys."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import dense_but_pages, put, take
from jattn._backends.xla import faults
from jattn._backends.xla.blocks import blocks_at_once, product, tokens_per_block
from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.target import Target
from pallas_kernels.problems.schedule import TileSchedule, Work
from pallas_kernels.problems.selection import NO_RESULT, Selection, as_ordered_integers
from pallas_kernels.problems.survey import surveyed

_MOST_QUERIES = 64
_MOST_KEYS = 512


def select_keys(target: Target, problem: Selection) -> Array:
    problem = surveyed(dense_but_pages(problem))
    schedule = TileSchedule(problem.queries, tokens_per_block(problem.queries, _MOST_QUERIES))
    _, heads, dim = problem.q.shape
    size = min(_MOST_KEYS, problem.keys.capacity)
    elements = size * (schedule.tokens * heads + dim) + schedule.tokens * problem.keys.capacity
    width = blocks_at_once(target, schedule.tasks, elements)

    def advance(round_: Array, indices: Array) -> Array:
        blocks = round_ * width + jnp.arange(width)
        return put(indices, *jax.vmap(lambda x: _select(problem, schedule.locate(x), schedule.tokens, size))(blocks))

    indices = lax.fori_loop(0, -(-schedule.tasks // width), advance, jnp.full_like(problem.result_type(), -1))
    return jnp.where(jnp.asarray(faults.of_segments(problem.queries))[..., None], NO_RESULT, indices)


def _select(problem: Selection, work: Work, tokens: int, size: int) -> tuple[Array, Array]:
    """Returns the rows that one tile fills, and their indices."""
    queries = problem.queries
    keys = problem.keys
    token = work.first_token + jnp.arange(tokens)
    is_live = work.exists & (token < queries.length(work.request))
    rows = jnp.where(is_live, queries.start(work.request) + token, -1)
    first, end, is_bad = jax.vmap(problem.key_range)(jnp.maximum(rows, 0))
    end = jnp.where(is_live, end, 0)
    q = take(problem.q, rows)
    weights = take(problem.weights, rows).astype(jnp.float32)
    request = queries.nearest(work.request)

    def score(tile: Array, scores: Array) -> Array:
        key = tile * size + jnp.arange(size)
        k = take(keys.k, keys.index(*keys.find(request, key), 0))
        own = (jnp.maximum(product("thd,kd->thk", q, k), 0.0) * weights[..., None]).sum(axis=1)
        return lax.dynamic_update_slice(scores, problem.spoiled(own, request, key), (0, tile * size))

    key = jnp.arange(max(keys.capacity + -keys.capacity % size, problem.count))
    first_tile = jnp.where(first < end, first, keys.capacity).min() // size
    scores = lax.fori_loop(first_tile, divide_up(end.max(), size), score, jnp.zeros((tokens, len(key))))
    is_candidate = (key >= first[:, None]) & (key < end[:, None])
    _, best = lax.top_k(jnp.where(is_candidate, as_ordered_integers(scores), -(2**31)), problem.count)
    is_kept = jnp.arange(problem.count) < (end - first)[:, None]
    in_order = jnp.where(is_kept, jnp.sort(jnp.where(is_kept, best, NO_RESULT)), -1)
    is_bad |= (is_candidate & jnp.isnan(scores)).any(axis=1)
    return rows, jnp.where(is_bad[:, None], NO_RESULT, in_order)
