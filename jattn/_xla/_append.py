"""Appending to a paged cache: one scatter each for K and V."""

import jax.numpy as jnp
from jax import Array

from jattn._xla._blocks import put, with_trusted_offsets
from pallas_kernels.keys import PagedKeys
from pallas_kernels.primitive import Target
from pallas_kernels.segments import Segments


def append(_: Target, keys: PagedKeys, k: Array, v: Array, tokens: Segments) -> tuple[Array, Array]:
    page, row = keys.destination(with_trusted_offsets(tokens), jnp.arange(tokens.rows)[:, None])
    index = keys.index(page, row, jnp.arange(keys.heads))
    return put(keys.k, index, k), put(keys.v, index, v)
