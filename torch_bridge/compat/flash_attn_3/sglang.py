"""SGLang's fork of FlashAttention-3, `sgl_fa3`, which adds `sinks` and `out`."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat.flash_attn_3._call import Call, Optional, no_schedule, refuse


def is_fa3_supported(device: Any = None) -> bool:
    return True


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
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Optional = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Optional = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    ver: int = 3,
    out: Optional = None,
) -> Any:
    """Returns out, or with `return_softmax_lse` (out, softmax_lse)."""
    refuse("", only_qv=only_qv, score_mod=score_mod, aux_tensors=aux_tensors)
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
        sinks=sinks,
        num_splits=num_splits,
        return_lse=return_softmax_lse,
        out=out,
    )
    rotary = rotary_cos, rotary_sin, rotary_interleaved
    places = cache_batch_idx, cache_leftpad, page_table
    out, lse = call.with_kvcache((k_cache, v_cache), (k, v), rotary, rotary_seqlens, cache_seqlens, places)
    return (out, lse) if return_softmax_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Optional = None,
    seqused_k: Optional = None,
    page_table: Optional = None,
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
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Optional = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    ver: int = 3,
    out: Optional = None,
) -> Any:
    """Returns out, or with `return_softmax_lse` (out, softmax_lse)."""
    refuse("", only_qv=only_qv, score_mod=score_mod, aux_tensors=aux_tensors)
    refuse("here: use flash_attn_with_kvcache", page_table=page_table)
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
        sinks=sinks,
        return_lse=return_softmax_lse,
        out=out,
    )
    out, lse = call.on_keys(k, v, cu_seqlens_k, seqused_k)
    return (out, lse) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads: int,
    num_heads_k: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Optional = None,
    cu_seqlens_k: Optional = None,
    cu_seqlens_k_new: Optional = None,
    seqused_q: Optional = None,
    leftpad_k: Optional = None,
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
