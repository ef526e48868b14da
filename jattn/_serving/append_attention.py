"""A whole serving step in one call: from a fused projection, through the cache, to the output."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn import _cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._cache import PagedKVCache
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._serving import append
from jattn._softmax import keywords, passes
from jattn._softmax.options import Options, Window
from jattn._transforms import autodiff, sharding
from pallas_kernels.core.types import like
from pallas_kernels.core.views import Strided, View
from pallas_kernels.problems.appends import NewTokens
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import Contents

type Served = tuple[Array, Array | None, Contents]


@overload
def append_attention(
    qkv: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[keywords.AppendAttention],
) -> tuple[Array, PagedKVCache]: ...
@overload
def append_attention(
    qkv: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: Literal[True],
    **options: Unpack[keywords.AppendAttention],
) -> tuple[Array, Array, PagedKVCache]: ...
@overload
def append_attention(
    qkv: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: bool,
    **options: Unpack[keywords.AppendAttention],
) -> tuple[Array, PagedKVCache] | tuple[Array, Array, PagedKVCache]: ...
def append_attention(
    qkv: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    cos: Values | None = None,
    sin: Values | None = None,
    positions: Values | None = None,
    interleaved: bool = False,
    causal: bool = True,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    tree_mask: Values | None = None,
    split_size: int | None = None,
    shared_prefix_len: Values | None = None,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: Values | None = None,
    sinks: Values | None = None,
    kv_starts: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, PagedKVCache] | tuple[Array, Array, PagedKVCache]:
    """Runs a whole serving step on a fused projection: `rotary_append_kv` or `append_kv`, and `paged_attention`.

    Args:
        qkv: [batch, length, all heads, dim], or [tokens, all heads, dim] with `cu_seqlens`, with the heads of q, then
            of k, then of v. Its last two axes may be one.
        cache: The cache. Donate it under `jax.jit` to update it in place.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        cos: [positions, pairs], as from `rotary_tables`. The leading 2 * pairs channels turn. Without it nothing is
            rotated.
        sin: Like `cos`.
        positions: [batch, length], [length] or [tokens], for RoPE. By default a token stands at its place among its
            request's keys.
        interleaved: Whether pair i is the channels (2i, 2i + 1), and not (i, i + pairs).
        causal: Whether a query sees only the keys up to its own position.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        tree_mask: [batch, nodes, nodes], for a tree of draft tokens at the end of each request: true at [b, i, j] if
            node j is i or an ancestor of i.
        split_size: The keys in each part of a decode (split-KV). With it, a request's bits do not depend on the rest of
            the batch.
        shared_prefix_len: The number of leading keys that all requests share. Their whole pages are read once, from the
            table's first row that is not idle.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
        alibi_slopes: [heads] or [batch, heads]. ALiBi: a logit loses slope * the distance from query to key.
        sinks: [heads]. Attention sinks: one more logit for each head, whose value is zero.
        kv_starts: [batch], each request's first visible key, as after left padding.
        deterministic: Whether the gradients must repeat bit for bit, which is slower.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        out_dtype: The output's type, by default that of the queries. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is (out + out_shift) * out_smooth / out_scale. int8 needs it.
        out_shift: [heads, value dim], for a quantised output.
        out_smooth: [heads, value dim], for a quantised output.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        (output, new cache), or with `return_lse` (output, LSE, new cache).
    """
    options = Options.among(locals(), besides="qkv cache page_table kv_lens cos sin positions interleaved cu_seqlens")
    cache = _cache.checked(cache)
    dispatch.require_known(backend)
    qkv = _fused(qkv, cache, packed=cu_seqlens is not None)
    q, k, v = split(qkv, cache.num_kv_heads, _cache.dims(cache))
    problem = options.paged(q, cache, page_table, kv_lens, ("cu_seqlens", cu_seqlens))
    keys = _for_appending(problem)
    new = NewTokens(k, v, problem.queries)
    if cos is not None and sin is not None:
        new = append.rotating(new, q, keys, (cos, sin), positions, problem.visibility.tree, interleaved)
    elif any(x is not None for x in (cos, sin, positions)) or arguments.switch("interleaved", interleaved):
        raise ValueError("cos and sin go together, and positions and interleaved need them")
    checks.append_and_attention(keys, new, problem)
    operands = qkv, replace(new, q=None, k=None, v=None), replace(problem, q=None)
    out, lse, contents = _serve(operands, arguments.switch("deterministic", deterministic), backend)
    cache = _cache.holding(cache, contents)
    return (out, lse, cache) if problem.return_lse else (out, cache)


def split(flat: Any, heads: int, dims: tuple[int, int]) -> list[Any]:
    """Returns q, k and v of an array or tensor whose last axis has all three, given the heads and dims of k and v."""
    width = flat.shape[-1]
    edges = itertools.pairwise((0, width - heads * sum(dims), width - heads * dims[1], width))
    return [
        flat[..., first:end].reshape(*flat.shape[:-1], (end - first) // dim, dim)
        for (first, end), dim in zip(edges, (dims[0], *dims), strict=True)
    ]


def _fused(qkv: Values, cache: PagedKVCache, *, packed: bool) -> Array:
    """Checks qkv, and returns it with the heads and their channels on one axis."""
    axes = requests.token_axes(packed)
    heads = cache.num_kv_heads
    dim, value_dim = _cache.dims(cache)
    qkv = arguments.activations("qkv", qkv, ("...",), _cache.like(cache))
    arguments.require_shape("qkv", qkv, *[(*axes, "heads", dim)] * (dim == value_dim), (*axes, "channels"))
    width = math.prod(qkv.shape[len(axes) :])
    if (own := width - heads * (dim + value_dim)) <= 0 or own % (heads * dim):
        raise ValueError(
            f"qkv must hold a positive multiple of {heads} query heads of dim {dim}, and then the cache's {heads} "
            f"heads of k and of v, got {list(qkv.shape)}"
        )
    return sharding.fitting("fused", qkv).reshape(*qkv.shape[: len(axes)], width)


def _for_appending(problem: Any) -> Any:
    return replace(problem.keys, shared=None)


@functools.partial(jax.jit, static_argnames=("deterministic", "backend"))
def _serve(operands: tuple[Array, NewTokens, Attention], deterministic: bool, backend: BackendName | None) -> Served:
    """XLA copies a slice that a kernel reads. So unless there is a gradient to take, the kernels get views."""

    def in_steps(qkv: Array, new: NewTokens, problem: Attention) -> Served:
        q, k, v = split(qkv, problem.keys.heads, problem.keys.dims)
        keys = _for_appending(problem)
        contents, turned = append.extend(keys, replace(new, q=new.rotation and q, k=k, v=v), backend)
        problem = _after(problem, q if turned is None else turned, contents)
        out, lse = passes.attend(problem, deterministic, backend)
        return out, lse, contents

    def on_views(qkv: Array, new: NewTokens, problem: Attention) -> Served:
        q, k, v = _views(qkv, problem.keys.heads, problem.keys.dims[0])
        keys = _for_appending(problem)
        run = functools.partial(dispatch.run, backend=backend)
        new = replace(new, q=new.rotation and q, k=k, v=v)
        contents, turned = run("append", (keys, new), (keys.contents, jax.tree.map(like, new.q)))
        problem = _after(problem, q if turned is None else turned, contents)
        results = run("attention", (problem,), problem.result_types())[:2]
        return *jax.tree.map(lambda x: x.reshape(*qkv.shape[:-1], *x.shape[1:]), results), contents

    qkv, new, problem = operands
    keys = problem.keys
    empty = 0 in (qkv.size, new.tokens.count, keys.capacity, keys.k.shape[0])
    if empty or keys.dims[0] != keys.dims[1] or sharding.has_explicit_axes(operands):
        return in_steps(*operands)
    return autodiff.with_derivative_of(in_steps, on_views, operands)


def _after(problem: Any, q: Any, contents: Contents) -> Attention:
    return replace(problem, q=q, keys=problem.keys.holding(contents))


def _views(qkv: Array, heads: int, dim: int) -> list[Any]:
    base = qkv.reshape(-1, qkv.shape[-1] // dim, dim)
    rows, total, _ = base.shape
    edges = itertools.pairwise((0, total - 2 * heads, total - heads, total))
    return [Strided.whole(base, View((rows, b - a, dim), (0, 1, 2), base.shape, (0, a, 0))) for a, b in edges]
