"""The program behind `flash_attn_with_kvcache`. A cache without a block table has one page for each request."""

from typing import Any

import numpy as np
from jax import Array

import jattn
from jattn._backends import tables
from jattn._inputs import arguments, checks
from jattn._inputs.checks.numbers import Host, everywhere
from pallas_kernels.core.integers import choose, clamp
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.table import Table
from torch_bridge._schema import descriptions, roles
from torch_bridge._schema.descriptions import TensorAxes
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots
from torch_bridge.compat._common import program
from torch_bridge.compat.flash_attn import _lse
from torch_bridge.compat.flash_attn._forward import lse_axes, split_size


def _with_kvcache(
    q: Array,
    cache_k: Array,
    cache_v: Array,
    cache_seqlens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    cache_batch_idx: Array | None = None,
    page_table: Array | None = None,
    q_lens: Array | None = None,
    new_lens: Array | None = None,
    kv_starts: Array | None = None,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    num_splits: int = 0,
    version: int = 2,
    return_lse: bool = False,
    out_dtype: Any = None,
) -> dict[str, Array]:
    """Only bucketing gives `q_lens`, and `new_lens` if k is not as long as q."""
    cache = jattn.PagedKVCache(cache_k, cache_v)
    count, length = q.shape[:2]
    before = arguments.integers("cache_seqlens", cache_seqlens, (), (count,))
    if k is not None:
        arguments.require_shape("k", k, (count, "length", "heads", "dim"))
    if cache_batch_idx is not None:
        page_table = arguments.integers("cache_batch_idx", cache_batch_idx, (count,)).reshape(count, 1)
    room = cache.page_size * (1 if page_table is None else page_table.shape[-1])
    checks.require(_leaves_room, before, room - (0 if k is None else k.shape[1]))
    if page_table is not None:
        page_table = arguments.integers("block_table", page_table, (count, "blocks per request"))
        name = "block_table" if cache_batch_idx is None else "cache_batch_idx"
        checks.require(_has_pages, name, page_table, before, 0 if k is None else k.shape[1], cache_k.shape[:2])
    alike = k is not None and new_lens is None and k.shape[1] == length
    new_lens = q_lens if alike else new_lens
    in_order = causal or any(side is not None for side in window)

    def earlier(before: Any, request: Array) -> Array:
        return clamp(before[request if before.shape[0] > 1 else 0], 0, MAX_ROWS)

    def total(before: Any, new_lens: Any, request: Array) -> Array:
        new = 0 if k is None else k.shape[1] if new_lens is None else new_lens[request]
        return choose(before[request if before.shape[0] > 1 else request * 0] < 0, -1, earlier(before, request) + new)

    all_at_first = cos is not None and not in_order and length > 1
    table, kv_lens, positions = tables.computed(
        Table((count, 1), lambda request, _: request) if page_table is None else page_table,
        before if k is None and before.shape[0] == count else Table((count,), total, (before, new_lens)),
        Table((count, length), lambda x, request, _: earlier(x, request), (before,)) if all_at_first else None,
    )
    rotary: dict[str, Any] = {"cos": cos, "sin": sin, "interleaved": interleaved}
    if k is not None and v is not None:
        if cos is not None and alike and not all_at_first:
            q, cache = jattn.rotary_append_kv(
                cache, q, k, v, page_table=table, kv_lens=kv_lens, q_lens=q_lens, **rotary
            )
        else:
            if cos is not None:
                offset = None if all_at_first else cache_seqlens
                q = jattn.apply_rotary(q, positions=positions, q_offset=offset, q_lens=q_lens, **rotary)
                k = jattn.apply_rotary(k, q_offset=cache_seqlens, q_lens=new_lens, **rotary)
            cache = jattn.append_kv(cache, k, v, table, kv_lens, q_lens=new_lens)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    options |= {"alibi_slopes": alibi_slopes, "kv_starts": kv_starts, "q_lens": q_lens, "out_dtype": out_dtype}
    options |= {"split_size": split_size(num_splits, cache, table), "return_lse": return_lse, "sinks": sinks}
    results = jattn.paged_attention(q, cache, table, kv_lens, **options)
    made = {"out": results[0], "softmax_lse": _lse.to_flash(results[1], version)} if return_lse else {"out": results}
    return made | {"cache_k": cache.k, "cache_v": cache.v}


def _leaves_room(before: Host, room: int) -> None:
    rule = f"must be in [0, {room}], which leaves room for k"
    everywhere("cache_seqlens", before, (before >= 0) & (before <= room), rule)


def _has_pages(name: str, table: Host, before: Host, new: int, shape: tuple[int, int]) -> None:
    pages, page_size = shape
    is_used = np.arange(table.shape[1]) * page_size < before[:, None] + new
    everywhere(name, table, (table < pages) | ~is_used, f"must be below the {pages} rows of k_cache")


def _axes(slots: Slots) -> TensorAxes:
    tensors = slots.tensors
    indices = dict.fromkeys(("cache_seqlens", "cache_batch_idx", "new_lens"), "batch")
    axes = descriptions.softmax(slots, descriptions.PAGES | indices, {})
    results = {"out": axes.results["out"]} | ({"softmax_lse": lse_axes(axes)} if "lse" in axes.results else {})
    alike = "k" not in tensors or ("new_lens" not in tensors and tensors["k"].shape[1] == tensors["q"].shape[1])
    new = dict.fromkeys("kv", "batch queries _ _" if alike else "batch keys _ _")
    return TensorAxes(axes.inputs | new, results, {}, axes.counts | ({} if alike else {"new_lens": "keys"}))


_ROLES: dict[str, Role] = {"cache_seqlens": roles.Indices(), "new_lens": roles.Indices()}
_ROLES |= {"cache_batch_idx": roles.Indices(padding=-1), "num_splits": roles.Size(), "version": roles.Size()}
_OUTPUTS = "out", "softmax_lse"

READ = program("flash_read_cache", _with_kvcache, _axes, _OUTPUTS, _ROLES)
APPEND = program("flash_append", _with_kvcache, _axes, _OUTPUTS, _ROLES, updates=("cache_k", "cache_v"))
