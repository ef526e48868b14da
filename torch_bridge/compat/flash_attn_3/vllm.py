"""vLLM's fork of FlashAttention, `vllm.vllm_flash_attn`, as its versions 2 and 3."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat.flash_attn_3._call import Call, Optional, no_schedule, refuse

FA2_AVAILABLE = True
FA3_AVAILABLE = True
FA4_AVAILABLE = False


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version must be 2, 3 or 4, got {fa_version}")
    return "jattn stands in for FlashAttention-2 and 3 only" if fa_version == 4 else None


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def compile_flash_attn_varlen_func_from_specs(**specs: Any) -> None:
    raise NotImplementedError("only FlashAttention-4 compiles from specs: warm jattn up with torch_bridge.precompile")


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Optional = None,
    seqused_k: Optional = None,
    q_v: Optional = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = None,
    softcap: float = 0.0,
    alibi_slopes: Optional = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Optional = None,
    return_softmax_lse: bool = False,
    out: Optional = None,
    scheduler_metadata: Optional = None,
    q_descale: Optional = None,
    k_descale: Optional = None,
    v_descale: Optional = None,
    num_splits: int = 0,
    output_scale: Optional = None,
    fa_version: int = 2,
    s_aux: Optional = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Optional = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Optional = None,
    gather_kv_indices: Optional = None,
    gather_kv_valid_length: Optional = None,
) -> Any:
    """Attends on [tokens, heads, dim]. With `block_table`, k and v are [blocks, block size, heads, dim].

    Returns out, or with `return_softmax_lse` (out, softmax_lse).
    """
    if (reason := fa_version_unsupported_reason(fa_version)) is not None:
        raise NotImplementedError(reason)
    of_version_4 = "from FlashAttention-4"
    refuse(of_version_4, output_scale=output_scale, dynamic_causal=dynamic_causal, aux_tensors=aux_tensors)
    refuse(of_version_4, mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors)
    refuse(of_version_4, gather_kv_indices=gather_kv_indices, gather_kv_valid_length=gather_kv_valid_length)
    refuse("above 1", cp_world_size=cp_world_size > 1)
    refuse("from vLLM", dropout_p=dropout_p)
    call = Call(
        q=q,
        qv=q_v,
        cu_seqlens_q=cu_seqlens_q,
        descales=(q_descale, k_descale, v_descale),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        num_splits=num_splits,
        deterministic=deterministic,
        return_lse=return_softmax_lse,
        out=out,
        version=fa_version,
    )
    if block_table is None:
        out, lse = call.on_keys(k, v, cu_seqlens_k, seqused_k)
    elif seqused_k is None:
        raise ValueError("block_table needs seqused_k, the keys of each request")
    else:
        out, lse = call.on_pages(k, v, block_table, seqused_k)
    return (out, lse) if return_softmax_lse else out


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
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Returns an empty tensor, which the other functions take and do not read."""
    return no_schedule(cache_seqlens)
