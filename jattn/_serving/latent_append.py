"""Appends to the cache of multi-head latent attention."""

import functools
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jattn import _latent_cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import take
from jattn._backends.xla.latent_append import locate
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._latent_cache import LatentCache
from jattn._serving import rotary
from jattn._transforms import autodiff, sharding
from pallas_kernels.core.types import like, shaped_like
from pallas_kernels.problems.appends import NewLatents, Rotated, gradient_types
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.rotation import Rotation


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
    if not cache.rope_dim:
        raise ValueError("a cache with rope_dim=0 has nothing to rotate: write its rows with append_latents")
    axes = requests.token_axes(cu_seqlens is not None)
    q_rope = arguments.activations("q_rope", q_rope, (*axes, "heads", cache.rope_dim), _latent_cache.like(cache))
    arguments.require_heads(q_rope, "the cache", 1, (), "q_rope")
    rows = q_rope.shape[:-2]
    dtype = _latent_cache.like(cache) or ("q_rope", q_rope)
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


def append_latents(
    cache: LatentCache,
    rows: Values,
    page_table: Values,
    kv_lens: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    backend: BackendName | None = None,
) -> LatentCache:
    """Appends whole rows to a latent cache, as they are: latents with no rotary part or a rotated one, or indexer keys.

    Args:
        cache: The cache. Donate it under `jax.jit` to update it in place.
        rows: [batch, length, latent dim + rope dim], or [tokens, latent dim + rope dim] with `cu_seqlens`.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The new cache.
    """
    dispatch.require_known(backend)
    cache = _latent_cache.checked(cache)
    width = cache.kv.shape[-1]
    shape = *requests.token_axes(cu_seqlens is not None), width
    rows = arguments.activations("rows", rows, shape, _latent_cache.like(cache))
    tokens = requests.new_tokens(("rows", rows[..., None, :]), ("cu_seqlens", cu_seqlens), q_lens)
    keys = replace(_latent_cache.latent_keys(cache, page_table, kv_lens, tokens.count), latent_dim=width)
    new = NewLatents(None, rows, None, tokens, None)
    checks.append(keys, new)
    pages, _ = _append(keys, new, backend)
    return LatentCache.tree_unflatten(cache.rope_dim, (pages, cache.scale))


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


@functools.partial(jax.jit, static_argnames="backend")
def _append(keys: LatentKeys, new: NewLatents, backend: BackendName | None) -> tuple[Array, Rotated]:
    if 0 in (new.tokens.rows, new.tokens.count):
        return keys.k, jax.tree.map(jnp.zeros_like, new.result_types())

    def on_device(keys: LatentKeys, new: NewLatents) -> tuple[Array, Rotated]:
        if new.q_rope is None:
            return _write(keys, new, backend)
        no_queries = replace(new, q_rope=new.k_rope[..., None, :], q_latent=None, q_descale=None)
        if not sharding.varies_more(new, (keys, no_queries)):
            return _write(keys, new, backend)
        pages, rotated = _write(keys, no_queries, backend)
        return pages, _write(replace(keys, k=keys.k[:0]), new, backend)[1]._replace(k_rope=rotated.k_rope)

    return sharding.across_devices("latent_append", on_device, (keys, new), (keys.k, new.result_types()))


def _write(keys: LatentKeys, new: NewLatents, backend: BackendName | None) -> tuple[Array, Rotated]:
    types = new.result_types()
    tokens = new.tokens
    q_rope, q_latent = jax.tree.map(requests.flatten_tokens, (new.q_rope, new.q_latent))
    latent, k_rope = jax.tree.map(lambda x: x.reshape(tokens.rows, -1), (new.latent, new.k_rope))
    rotation = new.rotation and replace(new.rotation, cos=new.rotation.cos.reshape(new.rotation.cos.shape[0], -1))
    new = NewLatents(q_rope, latent, k_rope, tokens, rotation, q_latent, new.q_descale)
    used = _latent_cache.addressable(keys)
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
        d_pages, d_q, d_k = (jax.tree.map(jnp.zeros_like, x) if d is None else d for x, d in pairs)
        keys = replace(keys, k=d_pages)
        given = replace(new, q_rope=d_q, k_rope=d_k)
        gradients = autodiff.no_gradients(wanted[1])
        if any(jax.tree.leaves(wanted[1].rotation)):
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
    assert new.rotation is not None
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
