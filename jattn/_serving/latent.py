"""Absorbed multi-head latent attention, on all of a request's keys or on chosen ones."""

import functools
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn import _latent_cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._latent_cache import LatentCache
from jattn._softmax import keywords, passes
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Visibility
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.quantised import FP8, Coding, Descales
from pallas_kernels.problems.scores import Scores


@overload
def mla_attention(
    q_latent: Values,
    q_rope: Values | None,
    cache: LatentCache,
    page_table: Values,
    kv_lens: Values,
    *,
    scale: ArrayLike,
    return_lse: Literal[False] = ...,
    **options: Unpack[keywords.Latent],
) -> Array: ...
@overload
def mla_attention(
    q_latent: Values,
    q_rope: Values | None,
    cache: LatentCache,
    page_table: Values,
    kv_lens: Values,
    *,
    scale: ArrayLike,
    return_lse: Literal[True],
    **options: Unpack[keywords.Latent],
) -> tuple[Array, Array]: ...
@overload
def mla_attention(
    q_latent: Values,
    q_rope: Values | None,
    cache: LatentCache,
    page_table: Values,
    kv_lens: Values,
    *,
    scale: ArrayLike,
    return_lse: bool,
    **options: Unpack[keywords.Latent],
) -> Array | tuple[Array, Array]: ...
def mla_attention(
    q_latent: Values,
    q_rope: Values | None,
    cache: LatentCache,
    page_table: Values,
    kv_lens: Values,
    *,
    scale: ArrayLike,
    causal: bool = True,
    indices: Values | None = None,
    sinks: Values | None = None,
    q_lens: Values | None = None,
    cu_seqlens_q: Values | None = None,
    split_size: int | None = None,
    q_descale: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, Array]:
    """Computes absorbed multi-head latent attention (MLA) on a paged cache of latents.

    A logit is scale * (q_latent . latent + q_rope . rotary key), and the values are the latents.

    Args:
        q_latent: [batch, length, heads, latent dim], or [tokens, heads, latent dim] with `cu_seqlens_q`.
        q_rope: The rotated part of the queries, like `q_latent` with the rope dim. None if that is 0.
        cache: The latents and rotary keys. Append the new tokens first.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        scale: The model's own factor on the logits, which the cache's widths do not give.
        causal: Whether a query sees only the keys up to its own position.
        indices: The keys that each token attends to, among its request's: [batch, length, count] or [tokens, count], as
            from `select_keys`. One that is negative or not visible is left out, and a repeated one counts twice.
        sinks: [heads], a further logit for each head, which takes weight and has no value.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens_q: [batch + 1], for packed queries: request b has the rows cu_seqlens_q[b] to cu_seqlens_q[b + 1].
        split_size: The keys in each part of a decode (split-KV). With it, a request's bits do not depend on the rest of
            the batch.
        q_descale: For fp8 queries, where q = stored * descale: a number, [heads] or [batch, heads].
        deterministic: Whether the gradients must repeat bit for bit, which is slower.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        out_dtype: The output's type, by default that of the queries. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is out / out_scale. int8 needs it.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, shaped like `q_latent`, or with `return_lse` a pair of it and the float32 LSE.
    """
    dispatch.require_known(backend)
    if scale is None:
        raise TypeError("scale must be the model's own, such as 192 ** -0.5 times YaRN's factor, got None")
    cache = _latent_cache.checked(cache)
    axes = requests.token_axes(cu_seqlens_q is not None)
    q = arguments.activations("q_latent", q_latent, (*axes, "heads", cache.latent_dim), None, _latent_cache.TYPES)
    if q.dtype != FP8:
        arguments.activations("q_latent", q, q.shape, _latent_cache.like(cache))
        if q_descale is not None:
            raise ValueError(f"q_descale needs q_latent and q_rope in float8_e4m3fn, got {q.dtype}")
    q_rope = _rotary_part(q_rope, q, cache.rope_dim)
    arguments.require_heads(q, "the cache", 1, (), "q_latent")
    queries = requests.new_tokens(("q_latent", q), ("cu_seqlens_q", cu_seqlens_q), q_lens)
    heads = q.shape[-2]
    keys = _latent_cache.latent_keys(cache, page_table, kv_lens, queries.count)
    dtype = (jnp.bfloat16 if q.dtype == FP8 else q.dtype) if out_dtype is None else out_dtype
    dtype, epilogue = arguments.output(dtype, out_scale, None, None, ())
    sinks = None if sinks is None else arguments.floats("sinks", sinks, (heads,))
    problem = Attention(
        q,
        queries,
        keys,
        Visibility(arguments.switch("causal", causal)),
        Scores(arguments.scalar("scale", scale), sinks=sinks),
        dtype,
        arguments.switch("return_lse", return_lse),
        split_size=None if split_size is None else min(arguments.size("split_size", split_size), MAX_ROWS),
        descales=Descales(arguments.descale("q_descale", q_descale, queries.count, heads, 1), None, None, heads),
        epilogue=epilogue,
        q_rope=q_rope,
        chosen=None if indices is None else _chosen(indices, q, cache),
    )
    checks.attention(problem)
    out, lse = _attend(problem, arguments.switch("deterministic", deterministic), backend)
    return (out, lse) if problem.return_lse else out


def _rotary_part(q_rope: Values | None, q: Array, rope_dim: int) -> Array | None:
    if q_rope is None and rope_dim:
        raise TypeError(f"q_rope must be an array, since the cache has rope_dim={rope_dim}, got None")
    if q_rope is None:
        return None
    array = arguments.activations("q_rope", q_rope, (*q.shape[:-1], rope_dim), ("q_latent", q), _latent_cache.TYPES)
    return array if rope_dim else None


def _chosen(indices: Values, q: Array, cache: LatentCache) -> Any:
    """The backends need an index to address, even where there is none."""
    if cache.num_pages * cache.page_size >= 2**31:
        raise ValueError(f"indices need a cache of under 2**31 rows, got {list(cache.kv.shape)}")
    chosen = arguments.integers("indices", indices, (*q.shape[:-2], "count"))
    return chosen if chosen.shape[-1] else np.full((*chosen.shape[:-1], 1), -1, np.int32)


@functools.partial(jax.jit, static_argnames=("deterministic", "backend"))
def _attend(problem: Attention, deterministic: bool, backend: BackendName | None) -> tuple[Array, Array | None]:
    """The cache's scale becomes a descale, so that its values are dequantised with no rounding."""
    keys = problem.keys
    descales = problem.descales
    assert isinstance(keys, LatentKeys) and descales is not None
    scale = keys.k_coding.map(lambda x: x.reshape(1, 1)).scale
    descales = None if scale is None and descales.q is None else replace(descales, k=scale, v=scale)
    keys = _latent_cache.addressable(replace(keys, k_coding=Coding()))
    return passes.attend(replace(problem, keys=keys, descales=descales), deterministic, backend)
