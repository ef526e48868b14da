"""A serving step on a cache and one on a pool, with the types of their inputs, for offline builds."""

import jax.numpy as jnp

import jattn
from tests.support.offline import FLOATS, INTS, array


def serve(cache, q, k, table, lengths, offsets, **options):
    cache = jattn.append_kv(cache, k, k, table, lengths, cu_seqlens=offsets)
    return jattn.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets, **options), cache


def serving_inputs(page_size=16, dim=128, dtype=jnp.bfloat16, layout="NHD"):
    page = (page_size, 2) if layout == "NHD" else (2, page_size)
    cache = jattn.PagedKVCache(*[array(2**17 // page_size, *page, dim, dtype=dtype)] * 2, layout=layout)
    return cache, array(100, 6, dim, dtype=dtype), array(100, 2, dim, dtype=dtype), INTS(5, 99), INTS(5), INTS(6)


def recur(pool, x, slots, offsets):
    return jattn.segmented_linear_attention(x, x, x, 0.1, pool, slots, cu_seqlens=offsets)


def linear_inputs(dim=64, dtype=jnp.bfloat16):
    return FLOATS(4096, 2, dim, dim), array(100, 2, dim, dtype=dtype), INTS(5), INTS(6)
