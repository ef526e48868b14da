"""flash_attn's seven public functions, and the private ones that other libraries import from beside them."""

from typing import Any

from torch import Tensor

from pallas_kernels.problems.attention import MAX_ROWS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat.flash_attn import _conventions as conventions
from torch_bridge.compat.flash_attn._forward import FORWARD
from torch_bridge.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on [batch, length, heads, dim]. Returns out, or with `return_attn_probs` (out, softmax_lse, S_dmask)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, {"k": k, "v": v}, None, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [batch, length, 3, heads, dim]."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _parts("qkv", qkv, 3, "batch", "length")
    return _attend(q, {"k": k, "v": v}, None, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v as [batch, length, 2, heads, dim]."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _parts("kv", kv, 2, "batch", "length")
    return _attend(q, {"k": k, "v": v}, None, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on [tokens, heads, dim]. With `block_table`, k and v are [blocks, block size, heads, dim]."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    keys = conventions.packed(k, v, cu_seqlens_q, cu_seqlens_k, block_table)
    return _attend(q, keys, (max_seqlen_q, max_seqlen_k), *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on [tokens, 3, heads, dim]."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _parts("qkv", qkv, 3, "tokens")
    return _attend(q, conventions.packed(k, v, cu_seqlens, cu_seqlens, None), (max_seqlen, max_seqlen), *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v as [tokens, 2, heads, dim]."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _parts("kv", kv, 2, "tokens")
    return _attend(q, conventions.packed(k, v, cu_seqlens_q, cu_seqlens_k, None), (max_seqlen_q, max_seqlen_k), *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v after the `cache_seqlens` cached tokens, in place, and attends to all. It records no gradient."""
    left, right = conventions.window_sides(window_size)
    keywords = conventions.scores(softmax_scale, causal, left, right, softcap, alibi_slopes)
    if return_softmax_lse:
        keywords["return_lse"] = True
    rotary = (rotary_cos, rotary_sin, rotary_interleaved)
    places = (cache_batch_idx, cache_leftpad, block_table)
    made = conventions.with_kvcache(
        q, (k_cache, v_cache), (k, v), rotary, cache_seqlens, places, num_splits, keywords, {}
    )
    return (made["out"], made["softmax_lse"]) if return_softmax_lse else made["out"]


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys that share one maximum in S_dmask, which are all of a row."""
    return MAX_ROWS


def _parts(name: str, fused: Tensor, count: int, *rows: str) -> tuple[Tensor, ...]:
    require_axes(name, fused, *rows, str(count), "heads", "dim")
    if fused.shape[-3] != count:
        raise ValueError(f"{name} must have shape [{', '.join(rows)}, {count}, heads, dim], got {list(fused.shape)}")
    return fused.unbind(-3)


def _attend(
    q: Tensor,
    keywords: conventions.Keywords,
    longest: tuple[int, int] | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    left, right = conventions.window_sides(window_size)
    keywords |= conventions.scores(scale, causal, left, right, softcap, alibi_slopes)
    if dropout_p:
        conventions.draw_dropout(keywords, dropout_p, q)
    if deterministic:
        keywords["deterministic"] = True
    if not return_attn_probs:
        return FORWARD((q,), keywords)["out"]
    made = FORWARD((q,), keywords | {"return_lse": True})
    return made["out"], made["softmax_lse"], conventions.s_dmask(q, keywords, longest) if dropout_p else q.new_empty(0)
