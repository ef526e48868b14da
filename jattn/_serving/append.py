"""The ops that change a paged cache: appending, with or without rotary embedding, and committing a draft's path."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn import _cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._cache import PagedKVCache
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._serving import rotary
from jattn._serving.spread_commit import axes_of_pages, with_moves_between_devices
from jattn._transforms import autodiff, sharding
from pallas_kernels.core.types import like
from pallas_kernels.problems.appends import NewTokens, Paths, row_types
from pallas_kernels.problems.keys import Contents, PagedKeys
from pallas_kernels.problems.trees import Tree


def append_kv(
    cache: PagedKVCache,
    k: Values,
    v: Values,
    page_table: Values | None = None,
    kv_lens: Values | None = None,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    slot_mapping: Values | None = None,
    backend: BackendName | None = None,
) -> PagedKVCache:
    """Writes each request's new keys and values to a paged KV cache as its last ones, quantised if the cache is.

    Args:
        cache: The cache. Donate it under `jax.jit` to update it in place.
        k: [batch, length, KV heads, dim], or [tokens, KV heads, dim] with `cu_seqlens`.
        v: Like k, with the cache's value dim.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        slot_mapping: [tokens] or [batch, length], in place of the four arguments before it. A token goes to row
            slot % page_size of the page slot // page_size, or nowhere if its slot is negative.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The new cache.
    """
    cache = _cache.checked(cache)
    if slot_mapping is not None:
        others = {"page_table": page_table, "kv_lens": kv_lens, "q_lens": q_lens, "cu_seqlens": cu_seqlens}
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"slot_mapping gives each token's place: leave out {' and '.join(given)}")
        return _append_to_slots(cache, k, v, slot_mapping, backend)
    if page_table is None or kv_lens is None:
        raise TypeError("append_kv needs page_table and kv_lens, or else slot_mapping")
    new = _new_tokens(cache, k, v, q_lens, cu_seqlens)
    return _run(cache, _cache.paged_keys(cache, page_table, kv_lens, new.tokens.count), new, backend)[1]


def rotary_append_kv(
    cache: PagedKVCache,
    q: Values,
    k: Values,
    v: Values,
    cos: Values,
    sin: Values,
    page_table: Values,
    kv_lens: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    positions: Values | None = None,
    tree_mask: Values | None = None,
    interleaved: bool = False,
    backend: BackendName | None = None,
) -> tuple[Array, PagedKVCache]:
    """Applies rotary embedding (RoPE) to q and k, and appends k and v to the cache, in one kernel.

    Args:
        cache: The cache. Donate it under `jax.jit` to update it in place.
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with the cache's KV heads.
        v: Like k, with the cache's value dim.
        cos: [positions, pairs], as from `rotary_tables`. The leading 2 * pairs channels turn.
        sin: Like `cos`.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        positions: [batch, length], [length] or [tokens], for RoPE. By default a token stands at its place among its
            request's keys.
        tree_mask: [batch, nodes, nodes], for a tree of draft tokens. A node then stands at its depth after the earlier
            keys.
        interleaved: Whether pair i is the channels (2i, 2i + 1), and not (i, i + pairs).
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The rotated q, and the new cache.
    """
    cache = _cache.checked(cache)
    new = _new_tokens(cache, k, v, q_lens, cu_seqlens)
    q = arguments.activations("q", q, (*new.k.shape[:-2], "heads", new.k.shape[-1]), ("k", new.k))
    arguments.require_heads(q, "the cache", cache.num_kv_heads, ())
    requests.new_tokens(("q", q), ("cu_seqlens", cu_seqlens), q_lens)
    if positions is not None and tree_mask is not None:
        raise ValueError("pass positions or tree_mask, got both")
    keys = _cache.paged_keys(cache, page_table, kv_lens, new.tokens.count)
    tree = requests.tree(tree_mask, new.tokens, continues=True)
    return _run(cache, keys, rotating(new, q, keys, (cos, sin), positions, tree, interleaved), backend)


def rotating(
    new: NewTokens,
    q: Array,
    keys: PagedKeys,
    tables: tuple[Values, Values],
    positions: Values | None,
    tree: Tree | None,
    interleaved: bool,
) -> NewTokens:
    """`positions` take precedence over the tree's depths."""
    rotation = rotary.rotation(q, *tables, positions, interleaved)
    return replace(new, q=q, rotation=replace(rotation, ends=keys.lengths, tree=tree if positions is None else None))


def commit_kv(
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    tree_sizes: Values,
    accepted: Values,
    *,
    backend: BackendName | None = None,
) -> PagedKVCache:
    """Moves the accepted nodes of each request's tree of draft tokens to the start of that tree.

    Args:
        cache: The cache. Donate it under `jax.jit` to update it in place.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including all of its nodes.
        tree_sizes: A number or [batch], the nodes, which are a request's last keys.
        accepted: [batch, steps], the nodes from the root down, up to the first negative entry.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The new cache, in which node accepted[b, i] has the place of node i.
    """
    dispatch.require_known(backend)
    cache = _cache.checked(cache)
    keys = _cache.paged_keys(cache, page_table, kv_lens, "batch")
    count = keys.table.shape[0]
    paths = Paths(requests.paths(accepted, count), arguments.integers("tree_sizes", tree_sizes, (), (count,)))
    checks.commit(keys, paths)
    if 0 in (paths.accepted.size, keys.capacity, cache.num_pages):
        return cache
    return _cache.holding(cache, _commit(keys, paths, backend))


def _append_to_slots(
    cache: PagedKVCache, k: Values, v: Values, slot_mapping: Values, backend: BackendName | None
) -> PagedKVCache:
    dispatch.require_known(backend)
    k, v = _keys_and_values(cache, k, v, packed=arguments.as_array("k", k).ndim != 4)
    slots = arguments.integers("slot_mapping", slot_mapping, k.shape[:-2])
    keys = _cache.slot_keys(cache, slots.reshape(slots.size))
    k, v = (x.reshape(slots.size, 1, *x.shape[-2:]) for x in (k, v))
    new = _new_tokens(cache, k, v, None, None)
    checks.append_to_slots(keys)
    return _cache.holding(cache, extend(keys, new, backend)[0])


def _keys_and_values(cache: PagedKVCache, k: Values, v: Values, *, packed: bool) -> tuple[Array, Array]:
    dims = _cache.dims(cache)
    k = arguments.activations("k", k, (*requests.token_axes(packed), cache.num_kv_heads, dims[0]), _cache.like(cache))
    return k, arguments.activations("v", v, (*k.shape[:-1], dims[1]), _cache.like(cache) or ("k", k))


def _new_tokens(cache: PagedKVCache, k: Values, v: Values, q_lens: Values | None, offsets: Values | None) -> NewTokens:
    k, v = _keys_and_values(cache, k, v, packed=offsets is not None)
    return NewTokens(k, v, requests.new_tokens(("k", k), ("cu_seqlens", offsets), q_lens))


def _run(cache: PagedKVCache, keys: PagedKeys, new: NewTokens, backend: BackendName | None) -> tuple[Any, PagedKVCache]:
    dispatch.require_known(backend)
    checks.append(keys, new)
    contents, q = extend(keys, new, backend)
    return q, _cache.holding(cache, contents)


def extend(keys: PagedKeys, new: NewTokens, backend: BackendName | None) -> tuple[Contents, Array | None]:
    if 0 in (new.tokens.rows, new.tokens.count, keys.capacity, keys.k.shape[0]):
        return keys.contents, None if new.rotation is None else rotary.rotate(new.rotation, new.q, new.tokens, backend)
    return _append(keys, new, backend)


@functools.partial(jax.jit, static_argnames="backend")
def _append(keys: PagedKeys, new: NewTokens, backend: BackendName | None) -> tuple[Contents, Array | None]:
    def on_device(keys: PagedKeys, new: NewTokens) -> tuple[Contents, Array | None]:
        if new.rotation is None or not sharding.varies_more(new.q, (keys, replace(new, q=None))):
            return _write(keys, new, backend)
        return _write(keys, replace(new, q=new.k), backend)[0], rotary.rotate(new.rotation, new.q, new.tokens, backend)

    return sharding.across_devices("append", on_device, (keys, new), (keys.contents, new.q))


def _write(keys: PagedKeys, new: NewTokens, backend: BackendName | None) -> tuple[Contents, Array | None]:
    run = functools.partial(dispatch.run, backend=backend)
    types = (like(keys.k), like(keys.v))
    quantised = keys.is_quantised

    def write(operands: tuple[PagedKeys, NewTokens]) -> tuple[Contents, Array | None]:
        return run("append", operands, (operands[0].contents, jax.tree.map(like, operands[1].q)))

    def save(operands: tuple[PagedKeys, NewTokens]) -> Any:
        """Keeping the old pages would cost a copy of them."""
        keys, new = operands
        return write(operands), (keys.emptied(), replace(new, v=None, k=new.rotation and new.k))

    def pull_back(kept: tuple[PagedKeys, NewTokens], cotangents: Any, wanted: Any) -> Any:
        if quantised:
            autodiff.refuse("a quantised cache")
        d_contents, d_q = cotangents
        new = kept[1]
        d_k, d_v = (jnp.zeros_like(x) if d is None else d for x, d in zip(types, d_contents, strict=False))
        keys = replace(kept[0], k=d_k, v=d_v)
        gradients = autodiff.no_gradients(wanted[1])
        (d_k, d_v), rows = run("extract", (keys, new.tokens), ((d_k, d_v), row_types(keys, new.tokens)))
        gradients = replace(gradients, k=rows[0], v=rows[1])
        if new.rotation is not None:
            pairs = [(new.k, rows[0]), (new.q, jnp.zeros_like(new.q) if d_q is None else d_q)]
            (k, q), rotation = rotary.pull_back(run, new.rotation, new.tokens, pairs, wanted[1].rotation)
            gradients = replace(gradients, k=k, q=q, rotation=rotation)
        return replace(autodiff.no_gradients(keys), k=d_k, v=d_v), gradients

    k, v, q = jax.tree.map(requests.flatten_tokens, (new.k, new.v, new.q))
    contents, q = autodiff.differentiable((keys, replace(new, k=k, v=v, q=q)), write, pull_back, save)
    return contents, None if q is None else q.reshape(new.q.shape)


@functools.partial(jax.jit, static_argnames="backend")
def _commit(keys: PagedKeys, paths: Paths, backend: BackendName | None) -> Contents:
    def move(operands: tuple[PagedKeys, Paths]) -> Contents:
        return dispatch.run("commit", operands, operands[0].contents, backend=backend)

    def on_device(*operands: Any) -> Contents:
        everywhere = functools.partial(with_moves_between_devices, move, axes_of_pages(*operands))
        return autodiff.without_gradient("commit_kv", operands, everywhere)

    return sharding.across_devices("commit", on_device, (keys, paths), keys.contents)
