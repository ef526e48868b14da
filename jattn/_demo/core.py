"""Softmax attention, merges and lightning attention, with their gradients."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jattn
from jattn._demo.case import (
    DTYPE,
    PAGE,
    Case,
    Sizes,
    forward_case,
    gradient_case,
    last_head,
    last_rows,
    normals,
    softmax_reference,
)

_DECAY = 0.01


def _linear_reference(q: Any, k: Any, v: Any) -> Any:
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    return np.where(age >= 0, q @ k.T * np.exp(-_DECAY * abs(age)), 0) @ v / np.sqrt(q.shape[-1])


def _inputs(sizes: Sizes) -> list[Any]:
    counts = sizes.heads, sizes.heads // 4, sizes.heads // 4
    return normals(*((sizes.batch, sizes.length, count, sizes.dim) for count in counts))


def _halves(q: Any, k: Any, v: Any, *, backend: Any) -> tuple[Any, ...]:
    """The outputs and the LSEs of causal attention over each half of the keys."""
    parts = [
        jattn.attention(q, k[:, keys], v[:, keys], causal=True, q_offset=-keys.start, return_lse=True, backend=backend)
        for keys in (slice(0, k.shape[1] // 2), slice(k.shape[1] // 2, None))
    ]
    return tuple(zip(*parts, strict=True))


def cases(sizes: Sizes) -> Iterator[Case]:
    batch, length, heads, dim, backend = sizes
    q, k, v = _inputs(sizes)
    last_q, last_k, last_v = last_head(q, k, v)
    softmax = softmax_reference(last_q, last_k, last_v)
    size = f"{batch} x {length} tokens"
    steps = f"{batch} x 1 token"

    def case(name: str, size: str, arguments: tuple[Any, ...], expected: Any, **options: Any) -> Case:
        op = functools.partial(getattr(jattn, name), backend=backend, **options)
        return forward_case(name, size, op, arguments, expected)

    yield case("attention", size, (q, k, v), softmax, causal=True)
    offsets = jnp.array([0, length // 3, (batch - 1) * length, batch * length])
    packed = *(x.reshape(-1, *x.shape[2:]) for x in (q, k, v)), offsets, offsets
    yield case("varlen_attention", f"{batch * length} tokens in 3", packed, softmax, causal=True)

    table = jnp.asarray(np.random.default_rng(0).permutation(batch * length // PAGE).reshape(batch, -1))
    pages = (table, jnp.full(batch, length))
    empty = jattn.PagedKVCache.empty(table.size, PAGE, heads // 4, dim, DTYPE)
    cache = jattn.append_kv(empty, k, v, *pages, backend=backend)
    yield Case(
        "append_kv",
        size,
        lambda *xs: (None, jattn.append_kv(*xs, backend=backend)),
        empty,
        (k, v, *pages),
        lambda _, cache: cache.v[table[-1, -1], :, -1],
        last_v[-PAGE:],
    )
    yield case("paged_attention", size, (q, cache, *pages), softmax)
    yield case("paged_attention", steps, (q[:, -1:], cache, *pages), softmax[-1:])

    stored = (jattn.PagedKVCache.empty(table.size, PAGE, heads // 4, dim, jnp.float8_e4m3fn), k, v, *pages)
    rounded = softmax_reference(last_q, *(x.astype(jnp.float8_e4m3fn).astype(float) for x in (last_k, last_v)))
    decode = q[:, -1:], jattn.append_kv(*stored, backend=backend), *pages
    yield case("paged_attention", f"{steps}, fp8 cache", decode, rounded[-1:])

    yield case("merge_states", f"2 x {size}", _halves(q, k, v, backend=backend), softmax)

    linear = _linear_reference(last_q, last_k, last_v)
    yield case("linear_attention", size, (q, k, v, _DECAY), linear)
    _, pool = jattn.linear_attention(q, k, v, _DECAY, q_lens=[length - 1] * batch, backend=backend)

    def step(pool: Any, q: Any, k: Any, v: Any, slots: Any) -> tuple[Any, Any]:
        return jattn.segmented_linear_attention(q, k, v, _DECAY, pool, slots, backend=backend)

    arguments = *(x[:, -1:] for x in (q, k, v)), jnp.arange(batch)
    yield Case("segmented_linear_attention", steps, step, pool, arguments, lambda x, _: last_rows(x, 1), linear[-1:])


def gradient_cases(sizes: Sizes) -> Iterator[Case]:
    batch, length, _, dim, backend = sizes
    qkv = _inputs(sizes)
    table = np.arange(batch * length // PAGE).reshape(batch, -1)
    lengths = np.full(batch, length)

    def packed(*xs: Any) -> Any:
        offsets = np.arange(batch + 1) * length
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in xs)
        return jattn.varlen_attention(q, k, v, offsets, offsets, causal=True, deterministic=True, backend=backend)

    def paged(q: Any, k: Any, v: Any) -> Any:
        empty = jattn.PagedKVCache.empty(table.size, PAGE, k.shape[2], dim, DTYPE)
        cache = jattn.append_kv(empty, k, v, table, lengths, backend=backend)
        return jattn.paged_attention(q, cache, table, lengths, backend=backend)

    def merged(*xs: Any) -> Any:
        outs, lses = _halves(*xs, backend=backend)
        return jattn.merge_states(outs, lses, backend=backend)[0]

    def linear(q: Any, k: Any, v: Any) -> Any:
        return jattn.linear_attention(q, k, v, _DECAY, backend=backend)[0]

    def pooled(q: Any, k: Any, v: Any) -> Any:
        pool = jnp.zeros((batch, k.shape[2], dim, dim))
        return jattn.segmented_linear_attention(q, k, v, _DECAY, pool, np.arange(batch), backend=backend)[0]

    dense = functools.partial(jattn.attention, causal=True, backend=backend)
    yield gradient_case("attention", dense, qkv, softmax_reference)
    yield gradient_case("varlen_attention", packed, qkv, softmax_reference)
    yield gradient_case("append_kv, paged_attention", paged, qkv, softmax_reference)
    yield gradient_case("attention, merge_states", merged, qkv, softmax_reference)
    yield gradient_case("linear_attention", linear, qkv, _linear_reference)
    yield gradient_case("segmented_linear_attention", pooled, qkv, _linear_reference)
