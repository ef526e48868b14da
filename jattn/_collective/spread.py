"""Attention over a paged cache whose pages lie along a mesh axis. Each device attends to its own, and all merge."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jattn import _cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import put, take
from jattn._backends.xla import faults
from jattn._cache import PagedKVCache
from jattn._collective.sequence import axis_size
from jattn._inputs import arguments, checks
from jattn._inputs.arguments import Values
from jattn._masks import reading
from jattn._softmax import keywords, merge, passes
from jattn._softmax.options import Options, Window
from jattn._transforms import sharding
from pallas_kernels.core import jax_private
from pallas_kernels.problems.attention import Attention, Visibility
from pallas_kernels.problems.merge import Parts


def local_page_table(cache: PagedKVCache, page_table: Values, *, axis_name: Hashable) -> Array:
    """Makes the table with which a device appends to its own pages of a cache that is sharded by pages.

    Args:
        cache: This device's pages.
        page_table: [batch, pages per request], which numbers the pages of all devices.
        axis_name: The axis of the surrounding `jax.shard_map`.

    Returns:
        The table in this device's numbers, with -1 for the pages of other devices.
    """
    axis_size(axis_name)
    table = arguments.integers("page_table", page_table, ("batch", "pages per request"))
    return _own_pages(table, _cache.checked(cache).num_pages, axis_name)


@overload
def spread_paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    axis_name: Hashable,
    return_lse: Literal[False] = ...,
    **options: Unpack[keywords.Spread],
) -> Array: ...
@overload
def spread_paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    axis_name: Hashable,
    return_lse: Literal[True],
    **options: Unpack[keywords.Spread],
) -> tuple[Array, Array]: ...
@overload
def spread_paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    axis_name: Hashable,
    return_lse: bool,
    **options: Unpack[keywords.Spread],
) -> Array | tuple[Array, Array]: ...
def spread_paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    axis_name: Hashable,
    causal: bool = True,
    q_lens: Values | None = None,
    split_size: int | None = None,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    sinks: Values | None = None,
    kv_starts: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `paged_attention` on a cache whose pages are sharded along a mesh axis.

    Call it inside `jax.shard_map`. All arguments but the cache are the same on each device, and so are the results.

    Args:
        q: [batch, length, heads, dim].
        cache: This device's pages, which follow those of the device before.
        page_table: [batch, pages per request], which numbers the pages of all devices.
        kv_lens: [batch], the keys of each request, including the new tokens.
        axis_name: The axis of the surrounding `jax.shard_map`.
        causal: Whether a query sees only the keys up to its own position.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        split_size: The keys in each part of a decode (split-KV). With it, a request's bits do not depend on the rest of
            the batch.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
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
        The output, shaped like q with the value dim last. With `return_lse` a pair of it and the float32 LSE, which
        lacks that last axis. A row that sees no key has the output 0 and the LSE -inf.
    """
    options = Options.among(locals(), besides="q cache page_table kv_lens axis_name")
    devices = axis_size(axis_name)
    dispatch.require_known(backend)
    problem = options.paged(q, cache, page_table, kv_lens, ("", None))
    checks.attention(_on_all_pages(problem, devices))
    out, lse = _attend(problem, axis_name, arguments.switch("deterministic", deterministic), backend)
    return (out, lse) if problem.return_lse else out


@functools.partial(jax.jit, static_argnames=("axis_name", "deterministic", "backend"))
def _attend(problem: Attention, axis_name: Hashable, deterministic: bool, backend: BackendName | None) -> Any:
    def on_device(problem: Attention) -> tuple[Array, Array]:
        made = [passes.attend(part, deterministic, backend) for part in _parts(problem, axis_name)]
        own = made[0] if len(made) == 1 else merge.merge_states(*zip(*made, strict=True), backend=backend)
        is_bad = faults.of_attention(_on_all_pages(problem, lax.axis_size(axis_name)))
        own = own[0], faults.spoiled(own[1], is_bad.reshape(problem.q.shape[:2]))  # the merge passes it to the output
        outs, lses = lax.all_gather(own, axis_name, to="invarying" if jax_private.checks_varying_axes() else "varying")
        return merge.merge(Parts(outs, lses, problem.out_dtype, problem.epilogue), backend)

    problem = replace(problem, return_lse=True)
    if 0 in (problem.queries.rows, problem.queries.count):
        return passes.attend(problem, deterministic, backend)
    return sharding.across_devices("attention", on_device, (problem,), problem.result_types()[:2])


def _on_all_pages(problem: Any, devices: int) -> Attention:
    """Returns the call as its table describes it, with a stand-in for the pages of all devices."""
    pages = problem.keys.k
    all_pages = jax.ShapeDtypeStruct((devices * len(pages), *pages.shape[1:]), pages.dtype)
    return replace(problem, keys=replace(problem.keys, k=all_pages))


def _own_pages(table: Any, pages: int, axis_name: Hashable) -> Array:
    first = lax.axis_index(axis_name) * pages
    return jnp.where((table >= first) & (table < first + pages), table - first, -1)


def _parts(problem: Any, axis_name: Hashable) -> list[Attention]:
    """Calls that between them cover this device's visible keys.

    Most keys are seen by all of a request's queries, so their places do not matter, and their pages can close ranks.
    Only the few at the edge of a causal mask or a window need to stay in place.
    """
    keys = replace(problem.keys, table=_own_pages(problem.keys.table, len(problem.keys.k), axis_name))
    problem = replace(problem, keys=keys, out_dtype=jnp.dtype(jnp.float32), epilogue=None)
    request = problem.request(_requests(problem))
    uneven = problem.queries.longest - 1
    first, end = jnp.broadcast_arrays(*request.live_keys())
    end = jnp.maximum(first, end)
    edges = []
    if uneven and request.left is not None:
        edges.append(_edge(problem, first, first := jnp.minimum(first + uneven, end)))
    if uneven and request.right is not None:
        edges.append(_edge(problem, inner := jnp.maximum(end - uneven, first), end))
        end = inner
    middle = _closed_up(problem, first, end)
    if (sinks := problem.scores.sinks) is not None:
        sinks = jnp.where(lax.axis_index(axis_name) == 0, sinks, -jnp.inf)
    return [replace(middle, scores=replace(middle.scores, sinks=sinks)), *edges]


def _requests(problem: Attention) -> Array:
    return jnp.arange(problem.queries.count, dtype=jnp.int32)[:, None]


def _closed_up(problem: Any, first: Array, end: Array) -> Attention:
    """Only the first page can lack its early keys, and only the last its late ones."""
    table = problem.keys.table
    size = problem.keys.page_size
    starts = jnp.arange(table.shape[1], dtype=jnp.int32)[None] * size
    low, high = (jnp.clip(x - starts, 0, size) for x in (first, end))
    used = (table >= 0) & (low < high)
    place = _requests(problem), jnp.where(used, used.cumsum(axis=1, dtype=jnp.int32) - 1, -1)
    first, end = (jnp.where(used, x, 0).sum(axis=1, dtype=jnp.int32) for x in (low, high))
    return _on_keys(problem, put(jnp.full_like(table, -1), place, table), first, end, None)


def _edge(problem: Any, first: Array, end: Array) -> Attention:
    """On the pages around fewer keys than there are queries, with a mask."""
    size = problem.keys.page_size
    tokens = problem.queries.longest
    entry = first // size + jnp.arange((tokens - 3) // size + 2, dtype=jnp.int32)[None]
    table = take(problem.keys.table + 1, (_requests(problem), entry)) - 1
    base = entry[:, :1] * size
    key = base[..., None] + jnp.arange(table.shape[1] * size, dtype=jnp.int32)[None, None]
    request = problem.request(_requests(problem)[..., None])
    token = jnp.arange(tokens, dtype=jnp.int32)[None, :, None]
    mask = (key >= request.first_key(token)) & (key < request.end_key(token)) & (table >= 0).repeat(size, 1)[:, None]
    return _on_keys(problem, table, (first - base)[:, 0], (end - base)[:, 0], mask[:, None])


def _on_keys(problem: Any, table: Array, first: Array, end: Array, mask: Array | None) -> Attention:
    return replace(
        problem,
        keys=replace(problem.keys, table=table, lengths=end, has_holes=mask is not None),
        visibility=Visibility(False, kv_starts=first, masks=() if mask is None else (reading.of_array(mask),)),
        scores=replace(problem.scores, sinks=None),
    )
