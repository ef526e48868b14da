"""Multi-head latent attention: appending to its cache, and absorbed attention over that."""

import functools
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn import _latent_cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import take
from jattn._backends.xla.latent_append import locate
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._latent_cache import LatentCache
from jattn._serving import rotary
from jattn._softmax import keywords, passes
from jattn._transforms import autodiff, sharding
from pallas_kernels.core.types import like, shaped_like
from pallas_kernels.problems.appends import NewLatents, Rotated, gradient_types
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Visibility
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.quantised import FP8, Coding, Descales
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.scores import Scores


class _Keywords(TypedDict, total=False):
    q_lens: Values | None
    cu_seqlens: Values | None
    positions: Values | None
    q_descale: Values | None
    backend: BackendName | None


@overload
def mla_append(
    cache: LatentCache,
    q_rope: Values,
    latent: Values,
    k_rope: Values,
    cos: Values,
    sin: Values | None,
    page_table: Values,
    kv_lens: Values,
    *,
    q_latent: None = ...,
    **options: Unpack[_Keywords],
) -> tuple[Array, Array, LatentCache]: ...
@overload
def mla_append(
    cache: LatentCache,
    q_rope: Values,
    latent: Values,
    k_rope: Values,
    cos: Values,
    sin: Values | None,
    page_table: Values,
    kv_lens: Values,
    *,
    q_latent: Values,
    **options: Unpack[_Keywords],
) -> tuple[Array, Array, Array, LatentCache]: ...
def mla_append(
    cache: LatentCache,
    q_rope: Values,
    latent: Values,
    k_rope: Values,
    cos: Values,
    sin: Values | None,
    page_table: Values,
    kv_lens: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    positions: Values | None = None,
    q_descale: Values | None = None,
    q_latent: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array, LatentCache] | tuple[Array, Array, Array, LatentCache]:
    """Rotates the rotary parts of multi-head latent attention (MLA), and appends to its cache, in one kernel.

    Args:
        cache: The cache. Donate it under `jax.jit` to update it in place.
        q_rope: [batch, length, heads, rope dim], or [tokens, heads, rope dim] with `cu_seqlens`. Interleaved pairs go
            in, and two halves come out.
        latent: The new latents, like `q_rope` without its heads and with the latent dim.
        k_rope: The new rotary keys, like `q_rope` without its heads.
        cos: [positions, rope dim / 2] as from `rotary_tables`, or TensorRT-LLM's table [positions, rope dim, 2].
        sin: Like `cos`, or None beside TensorRT-LLM's table.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        positions: [batch, length], [length] or [tokens], for RoPE. By default a token stands at its place among its
            request's keys.
        q_descale: A number, [heads] or [batch, heads]. With it, the queries come back in fp8, as q / q_descale.
        q_latent: The rest of the queries, to be quantised too. It needs `q_descale`.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        (rotated q_rope, rotated k_rope, new cache), after the quantised `q_latent` if that is given.
    """
    dispatch.require_known(backend)
    cache = _latent_cache.checked(cache)
    axes = requests.token_axes(cu_seqlens is not None)
    q_rope = arguments.activations("q_rope", q_rope, (*axes, "heads", cache.rope_dim), _like(cache))
    arguments.require_heads(q_rope, "the cache", 1, (), "q_rope")
    rows = q_rope.shape[:-2]
    dtype = _like(cache) or ("q_rope", q_rope)
    latent = arguments.activations("latent", latent, (*rows, cache.latent_dim), dtype)
    k_rope = arguments.activations("k_rope", k_rope, (*rows, cache.rope_dim), dtype)
    if q_latent is not None:
        if q_descale is None:
            raise ValueError("q_latent is only quantised here, and needs q_descale")
        q_latent = arguments.activations("q_latent", q_latent, (*q_rope.shape[:-1], cache.latent_dim), dtype)
    tokens = requests.new_tokens(("q_rope", q_rope), ("cu_seqlens", cu_seqlens), q_lens)
    keys = _latent_cache.latent_keys(cache, page_table, kv_lens, tokens.count)
    rotation = Rotation(*_tables(cos, sin, cache.rope_dim), True, rotary.places(q_rope, positions), ends=keys.lengths)
    descale = arguments.descale("q_descale", q_descale, tokens.count, q_rope.shape[-2], 1, positive=True)
    new = NewLatents(q_rope, latent, k_rope, tokens, rotation, q_latent, descale)
    checks.append(keys, new)
    pages, rotated = _append(keys, new, backend)
    cache = LatentCache.tree_unflatten(cache.rope_dim, (pages, cache.scale))
    if rotated.q_latent is None:
        return rotated.q_rope, rotated.k_rope, cache
    return rotated.q_latent, rotated.q_rope, rotated.k_rope, cache


@overload
def mla_attention(
    q_latent: Values,
    q_rope: Values,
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
    q_rope: Values,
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
    q_rope: Values,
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
    q_rope: Values,
    cache: LatentCache,
    page_table: Values,
    kv_lens: Values,
    *,
    scale: ArrayLike,
    causal: bool = True,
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
        q_rope: The rotated part of the queries, like `q_latent` with the rope dim.
        cache: The latents and rotary keys. Append the new tokens first.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        scale: The model's own factor on the logits, which the cache's widths do not give.
        causal: Whether a query sees only the keys up to its own position.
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
        arguments.activations("q_latent", q, q.shape, _like(cache))
        if q_descale is not None:
            raise ValueError(f"q_descale needs q_latent and q_rope in float8_e4m3fn, got {q.dtype}")
    q_rope = arguments.activations(
        "q_rope", q_rope, (*q.shape[:-1], cache.rope_dim), ("q_latent", q), _latent_cache.TYPES
    )
    arguments.require_heads(q, "the cache", 1, (), "q_latent")
    queries = requests.new_tokens(("q_latent", q), ("cu_seqlens_q", cu_seqlens_q), q_lens)
    heads = q.shape[-2]
    keys = _latent_cache.latent_keys(cache, page_table, kv_lens, queries.count)
    dtype = (jnp.bfloat16 if q.dtype == FP8 else q.dtype) if out_dtype is None else out_dtype
    dtype, epilogue = arguments.output(dtype, out_scale, None, None, ())
    problem = Attention(
        q,
        queries,
        keys,
        Visibility(arguments.switch("causal", causal)),
        Scores(arguments.scalar("scale", scale)),
        dtype,
        arguments.switch("return_lse", return_lse),
        split_size=None if split_size is None else min(arguments.size("split_size", split_size), MAX_ROWS),
        descales=Descales(arguments.descale("q_descale", q_descale, queries.count, heads, 1), None, None, heads),
        epilogue=epilogue,
        q_rope=q_rope,
    )
    checks.attention(problem)
    out, lse = _attend(problem, arguments.switch("deterministic", deterministic), backend)
    return (out, lse) if problem.return_lse else out


def _like(cache: LatentCache) -> tuple[str, Array] | None:
    return None if cache.kv.dtype == FP8 else ("the cache", cache.kv)


def _tables(cos: Values, sin: Values | None, rope_dim: int) -> tuple[Array, Array | None]:
    table = arguments.activations("cos", cos, ("positions", "..."))
    if sin is not None and table.ndim == 3:
        raise ValueError("sin must be None beside TensorRT-LLM's table, which holds both")
    if sin is None and table.ndim == 2:
        raise TypeError(
            f"sin must be an array, unless cos is TensorRT-LLM's table [positions, {rope_dim}, 2], got None"
        )
    arguments.require_shape("cos", table, ("positions", rope_dim, 2) if sin is None else ("positions", rope_dim // 2))
    if not table.shape[0]:
        raise ValueError(f"cos must have at least one row, got {list(table.shape)}")
    return table, None if sin is None else arguments.activations("sin", sin, table.shape)


@functools.partial(jax.jit, static_argnames=("deterministic", "backend"))
def _attend(problem: Attention, deterministic: bool, backend: BackendName | None) -> tuple[Array, Array | None]:
    """The cache's scale becomes a descale, so that its values are dequantised with no rounding."""
    keys = problem.keys
    descales = problem.descales
    assert isinstance(keys, LatentKeys) and descales is not None
    scale = keys.k_coding.map(lambda x: x.reshape(1, 1)).scale
    descales = None if scale is None and descales.q is None else replace(descales, k=scale, v=scale)
    keys = _addressable(replace(keys, k_coding=Coding()))
    return passes.attend(replace(problem, keys=keys, descales=descales), deterministic, backend)


def _addressable(keys: LatentKeys) -> LatentKeys:
    """The backends need a page and a table to address, even where there is no key."""
    if keys.capacity and keys.k.shape[0]:
        return keys
    pages = jnp.zeros((1, *keys.k.shape[1:]), keys.k.dtype)
    table = jnp.full((keys.table.shape[0], 1), -1, jnp.int32)
    return replace(keys, k=pages, table=table)


@functools.partial(jax.jit, static_argnames="backend")
def _append(keys: LatentKeys, new: NewLatents, backend: BackendName | None) -> tuple[Array, Rotated]:
    if 0 in (new.tokens.rows, new.tokens.count):
        return keys.k, jax.tree.map(jnp.zeros_like, new.result_types())

    def on_device(keys: LatentKeys, new: NewLatents) -> tuple[Array, Rotated]:
        no_queries = replace(new, q_rope=new.k_rope[..., None, :], q_latent=None, q_descale=None)
        if not sharding.varies_more(new, (keys, no_queries)):
            return _write(keys, new, backend)
        pages, rotated = _write(keys, no_queries, backend)
        return pages, _write(replace(keys, k=keys.k[:0]), new, backend)[1]._replace(k_rope=rotated.k_rope)

    return sharding.across_devices("latent_append", on_device, (keys, new), (keys.k, new.result_types()))


def _write(keys: LatentKeys, new: NewLatents, backend: BackendName | None) -> tuple[Array, Rotated]:
    types = new.result_types()
    tokens = new.tokens
    table = new.rotation.cos
    q_rope, q_latent = jax.tree.map(requests.flatten_tokens, (new.q_rope, new.q_latent))
    latent, k_rope = (x.reshape(tokens.rows, -1) for x in (new.latent, new.k_rope))
    rotation = replace(new.rotation, cos=table.reshape(table.shape[0], -1))
    new = NewLatents(q_rope, latent, k_rope, tokens, rotation, q_latent, new.q_descale)
    used = _addressable(keys)
    pages, rotated = _differentiable_append(used, new, backend)
    return pages if used is keys else keys.k, shaped_like(rotated, types)


def _differentiable_append(keys: LatentKeys, new: NewLatents, backend: BackendName | None) -> tuple[Array, Rotated]:
    run = functools.partial(dispatch.run, backend=backend)
    page_type = like(keys.k)

    def write(operands: tuple[LatentKeys, NewLatents]) -> tuple[Array, Rotated]:
        return run("latent_append", operands, (operands[0].k, operands[1].result_types()))

    def save(operands: tuple[LatentKeys, NewLatents]) -> Any:
        """Keeping the old pages would cost a copy of them."""
        return write(operands), (operands[0].emptied(), replace(operands[1], latent=None))

    def pull_back(kept: tuple[LatentKeys, NewLatents], cotangents: Any, wanted: Any) -> Any:
        keys, new = kept
        d_pages, d_rotated = cotangents
        pairs = (page_type, d_pages), (new.q_rope, d_rotated.q_rope), (new.k_rope, d_rotated.k_rope)
        d_pages, d_q, d_k = (jnp.zeros_like(x) if d is None else d for x, d in pairs)
        keys = replace(keys, k=d_pages)
        given = replace(new, q_rope=d_q, k_rope=d_k)
        gradients = autodiff.no_gradients(wanted[1])
        if wanted[1].rotation.cos or wanted[1].rotation.sin:
            gradients = replace(gradients, rotation=_table_gradients(keys, new, given))
        d_pages, (d_q, d_latent, d_k) = run("latent_extract", (keys, given), (d_pages, gradient_types(keys, given)))
        return replace(autodiff.no_gradients(keys), k=d_pages), replace(
            gradients, q_rope=d_q, latent=d_latent, k_rope=d_k
        )

    if keys.is_quantised or new.q_descale is not None:
        return autodiff.without_gradient("a quantised cache" if keys.is_quantised else "q_descale", (keys, new), write)
    return autodiff.differentiable((keys, new), write, pull_back, save)


def _table_gradients(keys: LatentKeys, new: NewLatents, cotangents: NewLatents) -> Rotation:
    """The key counts as one more head. `keys` holds the cotangent of the pages."""
    position, place = locate(keys, new)
    table = new.rotation.cos
    d_k = cotangents.k_rope.astype(jnp.float32) + take(keys.k, place)[:, keys.latent_dim :].astype(jnp.float32)

    def shares(x: Array, d_x: Array) -> list[Array]:
        x = x.astype(jnp.float32)
        d_x = d_x.astype(jnp.float32)
        return rotary.table_gradients((x[..., ::2], x[..., 1::2]), jnp.split(d_x, 2, axis=-1), position, table.shape[0])

    cos, sin = map(jnp.add, shares(new.q_rope, cotangents.q_rope), shares(new.k_rope[:, None], d_k[:, None]))
    empty = autodiff.no_gradients(new.rotation)
    if new.rotation.sin is not None:
        return replace(empty, cos=cos.astype(table.dtype), sin=sin.astype(new.rotation.sin.dtype))
    read = jnp.stack([cos, sin], axis=-1).reshape(table.shape[0], -1).astype(table.dtype)
    return replace(empty, cos=jnp.concatenate([read, jnp.zeros_like(read)], axis=1))
