"""FlashAttention-3's public functions. An LSE has heads before tokens, and -inf for a row that sees no key."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat.flash_attn_3._call import Call, Optional, no_schedule, refuse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Optional = None,
    q_descale: Optional = None,
    k_descale: Optional = None,
    v_descale: Optional = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on [batch, length, heads, dim]. Returns out, or with `return_attn_probs` (out, softmax_lse)."""
    call = Call(
        q=q,
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    out, lse = call.on_keys(k, v)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Optional = None,
    k_descale: Optional = None,
    v_descale: Optional = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [batch, length, 3, heads, dim], or with `num_heads_q` on all heads along one axis."""
    if num_heads_q is None or qkv.ndim == 5:
        require_axes("qkv", qkv, "batch", "length", "3", "heads", "dim")
        q, k, v = qkv.unbind(2)
    else:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    scores = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *scores, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Optional = None,
    seqused_k: Optional = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Optional = None,
    q_descale: Optional = None,
    k_descale: Optional = None,
    v_descale: Optional = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [tokens, heads, dim]."""
    call = Call(
        q=q,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        seqused_q=seqused_q,
        descales=(q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    out, lse = call.on_keys(k, v, cu_seqlens_k, seqused_k)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Optional = None,
    v: Optional = None,
    qv: Optional = None,
    rotary_cos: Optional = None,
    rotary_sin: Optional = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Optional = None,
    cache_leftpad: Optional = None,
    page_table: Optional = None,
    cu_seqlens_q: Optional = None,
    cu_seqlens_k_new: Optional = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Optional = None,
    q_descale: Optional = None,
    k_descale: Optional = None,
    v_descale: Optional = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Optional = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v after the `cache_seqlens` cached tokens, and attends to all. It records no gradient."""
    refuse("beside new k and v", cu_seqlens_k_new=None if k is None else cu_seqlens_k_new)
    call = Call(
        q=q,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        descales=(q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        return_lse=return_softmax_lse,
    )
    rotary = rotary_cos, rotary_sin, rotary_interleaved
    places = cache_batch_idx, cache_leftpad, page_table
    out, lse = call.with_kvcache((k_cache, v_cache), (k, v), rotary, rotary_seqlens, cache_seqlens, places)
    return (out, lse) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Optional = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [splits, batch, length, heads, dim] by the LSEs [splits, batch, length, heads]."""
    return FUNCTIONS["merge_states"](out_partial, lse_partial, out=out, out_dtype=out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Optional = None,
    cu_seqlens_k_new: Optional = None,
    cache_leftpad: Optional = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Returns an empty tensor, which the other functions take and do not read."""
    return no_schedule(cache_seqlens)
