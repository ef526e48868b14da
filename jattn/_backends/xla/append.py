"""Changing a paged cache: appending to it, the transpose of that, and moving an accepted path."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import dense_but_pages, put, take
from jattn._backends.xla.rows import rotated
from pallas_kernels.core.target import Target
from pallas_kernels.problems.appends import NewTokens, Paths, arriving
from pallas_kernels.problems.keys import Contents, PagedKeys
from pallas_kernels.problems.quantised import INT4_PAIRS, RANGES, Coding, pack_int4
from pallas_kernels.problems.segments import Segments, Token
from pallas_kernels.problems.survey import PLAIN, surveyed
from pallas_kernels.problems.trees import Path


def append(_: Target, keys: PagedKeys, new: NewTokens) -> tuple[Contents, Array | None]:
    keys, new = dense_but_pages((keys, new))
    k = new.k
    q = None
    index = _index(keys, new.tokens)
    if new.rotation is not None:
        k = rotated(new.rotation, new.k, new.tokens)
        q = rotated(new.rotation, new.q, new.tokens).astype(new.q.dtype)
    k = jnp.where(keys.excess(_each_token(new.tokens))[..., None] > 0, jnp.nan, k)
    k, k_coding = _encoded(k, keys.k_coding, keys.k.dtype)
    v, v_coding = _encoded(new.v, keys.v_coding, keys.v.dtype)
    return jax.tree.map(lambda old, rows: put(old, index, rows), keys.contents, Contents(k, v, k_coding, v_coding)), q


def extract(_: Target, keys: PagedKeys, tokens: Segments) -> tuple[Any, Any]:
    index = _index(*dense_but_pages((keys, tokens)))
    pages = (keys.k, keys.v)
    return tuple(put(x, index, jnp.zeros(())) for x in pages), tuple(take(x, index) for x in pages)


def commit(_: Target, keys: PagedKeys, paths: Paths) -> Contents:
    keys, paths = dense_but_pages((keys, paths))
    source, destination = moves(keys, paths)
    is_found = source[0] < keys.k.shape[0]

    def moved(array: Array) -> Array:
        rows = take(array, source)
        return put(array, destination, arriving(rows, is_found if rows.ndim == 3 else is_found[..., None]))

    return jax.tree.map(moved, keys.contents)


def moves(keys: PagedKeys, paths: Paths) -> list[Any]:
    """Returns the indices of the sources and of the destinations, over [requests, steps, heads]."""
    request, step, head = jnp.ix_(*map(jnp.arange, (*paths.accepted.shape, keys.heads)))
    each = jax.vmap(lambda request: paths.follow(request, PLAIN))(request.ravel())
    path = Path(each.length[request], each.is_bad[request])
    return [keys.index(*place, head) for place in paths.move(keys, request, step, path)]


def _each_token(tokens: Segments) -> Token:
    return surveyed(tokens).token(jnp.arange(tokens.rows)[:, None])


def _index(keys: PagedKeys, tokens: Segments) -> Any:
    page, row = keys.destination(_each_token(tokens))
    return keys.index(page, row, jnp.arange(keys.heads))


def _encoded(rows: Array, coding: Coding, dtype: Any) -> tuple[Array, Coding | None]:
    """Returns what to store, and the rows' own coding if the cache keeps one for each."""
    if dtype not in RANGES:
        return rows, None
    rows = rows.astype(jnp.float32)
    own = None
    if coding.per_token:
        own = Coding.covering(rows.min(axis=-1), rows.max(axis=-1), dtype, with_zero=coding.zero is not None)
    stored = (coding.map(lambda x: x.reshape(len(x), -1)) if own is None else own.map(lambda x: x[..., None])).encode(
        rows, dtype
    )
    return pack_int4(stored[..., ::2], stored[..., 1::2]) if dtype == INT4_PAIRS else stored, own
