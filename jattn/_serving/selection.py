"""The indexer of sparse attention, which chooses each token's keys."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._latent_cache import LatentCache
from jattn._transforms import sharding
from pallas_kernels.core.sizes import varies
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.keys import ContiguousKeys, Keys, LatentKeys
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.selection import NO_RESULT, Selection


def select_keys(
    q: Values,
    k: Values,
    weights: Values,
    count: int,
    *,
    ends: Values,
    starts: Values = 0,
    page_table: Values | None = None,
    cu_seqlens_q: Values | None = None,
    backend: BackendName | None = None,
) -> Array:
    """Chooses the best keys for each token, as the indexer of sparse attention does. It has no gradient.

    Key s scores the sum over heads h of weights[t, h] * relu(q[t, h] . k[s]). The lower index wins a tie.

    Args:
        q: [tokens, heads, dim] or [batch, length, heads, dim].
        k: [keys, dim] or [batch, keys, dim] beside those. With a `page_table` it is [pages, page_size, dim], such as
            the `kv` of a `LatentCache`.
        weights: Like `q` without its last axis.
        count: How many keys a token gets.
        ends: A number, [tokens] or [batch, length], where an axis of 1 broadcasts. A token chooses among the keys
            before that one, so for causality it is the token's position plus 1.
        starts: Like `ends`, the first key that a token may choose.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        cu_seqlens_q: [batch + 1], for packed queries on pages: request b has the rows cu_seqlens_q[b] to cu_seqlens_q[b
            + 1].
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        int32 [tokens, count] or [batch, length, count]: each token's keys in ascending order, and then -1 if it has
        fewer. They count as `ends` does. A token with a bad range or a score of NaN gets 2**31 - 1 throughout.
    """
    dispatch.require_known(backend)
    q = arguments.as_array("q", q)
    if cu_seqlens_q is not None and page_table is None:
        raise ValueError("cu_seqlens_q needs a page_table: on packed keys, starts and ends keep the requests apart")
    is_flat = q.ndim == 3 if page_table is None else cu_seqlens_q is not None
    q = arguments.activations("q", q, (*requests.token_axes(is_flat), "heads", "dim"))
    arguments.require_heads(q, "k", 1, q.shape[-1:])
    rows = q.shape[:-2]
    queries = requests.segments(("q", q), ("cu_seqlens_q", cu_seqlens_q), ("", None))
    queries = replace(queries, count=1) if is_flat and page_table is None else queries
    problem = Selection(
        q,
        arguments.floats_as_given("weights", weights, q.shape[:-1]),
        None if isinstance(starts, int) and starts == 0 else _for_each_token("starts", starts, rows),
        _for_each_token("ends", ends, rows),
        queries,
        _keys(k, q, page_table, queries.count),
        arguments.size("count", count),
    )
    checks.selection(problem)
    return _select(problem, backend)


def _for_each_token(name: str, value: Values, rows: tuple[int, ...]) -> Any:
    """In a batch, a single axis could be meant for its requests or for its tokens."""
    shapes = [rows, ()] if len(rows) == 1 else [rows, (1, rows[1]), (rows[0], 1), (1, 1), ()]
    array = arguments.integers(name, value, *dict.fromkeys(shapes))
    return (np if isinstance(array, np.ndarray) and not varies(*rows) else jnp).broadcast_to(array, rows)


def _keys(k: Values, q: Array, page_table: Values | None, count: int) -> Keys:
    dim = q.shape[-1]
    if isinstance(k, LatentCache):
        raise TypeError("k must be an array: pass the cache's kv, and its page_table")
    keys: Keys
    if page_table is None:
        array = arguments.activations("k", k, (*q.shape[:-3], "keys", dim), ("q", q))
        keys = ContiguousKeys(array[..., None, :], None, Segments(None, None, count, math.prod(array.shape[:-1])))
    else:
        array = arguments.activations("k", k, ("pages", "page_size", dim), ("q", q))
        table = arguments.integers("page_table", page_table, (count, "pages per request"))
        keys = LatentKeys(array, None, table, None, False, latent_dim=dim)
    if keys.capacity > MAX_ROWS or (page_table is None and math.prod(array.shape[:-1]) > MAX_ROWS):
        raise ValueError(f"k may have 2**29 keys, got {list(array.shape)} with room for {keys.capacity} in a request")
    return keys


@functools.partial(jax.jit, static_argnames="backend")
def _select(problem: Selection, backend: BackendName | None) -> Array:
    problem = lax.stop_gradient(problem)
    type_ = problem.result_type()
    if 0 in (problem.queries.rows, problem.queries.count, problem.keys.capacity, problem.keys.k.shape[0]):
        return jnp.broadcast_to(jnp.where(problem.ends[..., None] > 0, NO_RESULT, -1), type_.shape).astype(jnp.int32)

    def on_device(problem: Selection) -> Array:
        flat = _flattened(problem)
        indices = dispatch.run("select_keys", (flat,), flat.result_type(), backend=backend)
        return indices.reshape(problem.result_type().shape)

    return sharding.across_devices("select_keys", on_device, (problem,), type_)


def _flattened(problem: Selection) -> Selection:
    keys = problem.keys
    if isinstance(keys, ContiguousKeys):
        keys = replace(keys, k=requests.flatten_tokens(keys.k))
    q = requests.flatten_tokens(problem.q)
    starts, ends = jax.tree.map(lambda x: x.reshape(q.shape[0]), (problem.starts, problem.ends))
    return replace(problem, q=q, weights=problem.weights.reshape(q.shape[:-1]), starts=starts, ends=ends, keys=keys)
