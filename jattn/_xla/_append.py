"""Appending to a paged cache, and its transpose: one scatter each for K and V."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jattn._indexing import dense_but_pages, put, take
from pallas_kernels.keys import PagedKeys
from pallas_kernels.primitive import Target
from pallas_kernels.segments import Segments, with_trusted_offsets


def append(_: Target, keys: PagedKeys, k: Array, v: Array, tokens: Segments) -> tuple[Array, Array]:
    keys, k, v, tokens = dense_but_pages((keys, k, v, tokens))
    index = _index(keys, tokens)
    return put(keys.k, index, k), put(keys.v, index, v)


def extract(_: Target, keys: PagedKeys, tokens: Segments) -> tuple[Any, Any]:
    index, pages = _index(*dense_but_pages((keys, tokens))), (keys.k, keys.v)
    return tuple(put(x, index, jnp.zeros(())) for x in pages), tuple(take(x, index) for x in pages)


def _index(keys: PagedKeys, tokens: Segments) -> Any:
    page, row = keys.destination(with_trusted_offsets(tokens), jnp.arange(tokens.rows)[:, None])
    return keys.index(page, row, jnp.arange(keys.heads))
