"""The weights of softmax attention as a whole matrix, for looking at. No pass builds it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import dense_but_pages
from jattn._backends.xla.attention import prepared
from jattn._backends.xla.query_tile import QueryTile
from pallas_kernels.core.target import Target
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.scores import finite
from pallas_kernels.problems.survey import surveyed


def signed_weights(_: Target, problem: Attention, *, rows: int, columns: int, dtype: jnp.dtype) -> Array:
    """Returns exp(logit - its row's largest), negative where dropped, as [requests, heads, rows, columns].

    Columns count from a request's `kv_starts`. A dropped weight never rounds to -0, which would compare as kept.
    """
    problem = prepared(surveyed(dense_but_pages(problem)))
    token = jnp.arange(rows)
    least = 2.0**-24 if dtype == jnp.float16 else jnp.finfo(dtype).tiny

    def of_request(number: Array) -> Array:
        request = problem.request(number)
        tile = QueryTile(problem, replace(request, left=None), token, token < request.length, columns)
        keys = tile.keys(jnp.int32(0), tile.q)
        visible = keys.visible & (keys.pairs.key >= request.first_key(keys.pairs.token))
        visible &= keys.pairs.token < request.length
        logits = jnp.where(visible, problem.scores.logits(keys.products, keys.pairs), -jnp.inf)
        weights = jnp.exp(logits - finite(logits.max(axis=-1, keepdims=True)))
        if (dropout := problem.scores.dropout) is not None:
            weights = jnp.where(dropout.keeps(keys.pairs) | ~visible, weights, -jnp.maximum(weights, least))
        return tile.flatten(weights).swapaxes(0, 1).astype(dtype)

    return lax.map(of_request, jnp.arange(problem.queries.count))
