"""From FlashInfer's arguments to the programs' keywords. Both entry points use these."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat._common import result_type

type Keywords = dict[str, Any]

OFFSETS = [f"batch_offsets_{name}" for name in (*"qokv", "stats")]


def keys(k_cache: Tensor, v_cache: Tensor, block_tables: Tensor | None, lengths: Any, scale: Any) -> Keywords:
    if k_cache is None or v_cache is None:
        raise TypeError("k_cache and v_cache must be tensors, got None")
    if block_tables is None:
        return {"k": k_cache, "v": v_cache, "kv_lens": lengths, "scale": scale}
    return {"cache_k": k_cache, "cache_v": v_cache, "page_table": block_tables, "kv_lens": lengths, "scale": scale}


def add_options(keywords: Keywords, window_left: int | None, sinks: Tensor | None, out: Tensor | None) -> Keywords:
    """Returns the tensors that outputs go into."""
    if window_left is not None and window_left >= 0:
        keywords["window"] = window_left, None
    if sinks is not None:
        keywords["sinks"] = sinks
    if out is None:
        return {}
    if keywords.setdefault("out_dtype", result_type("out", out)) != out.dtype:
        raise ValueError(f"out must have the o_data_type, {keywords['out_dtype']}, got {out.dtype}")
    return {"out": out}


def add_offsets(keywords: Keywords, q: Tensor, v_cache: Tensor, offsets: tuple[Any, ...], in_tokens: bool) -> None:
    """`offsets` are those of q, the output, k, v and the LSE. In elements, they follow their tensor's stride."""
    k = keywords.get("k")
    wide = False
    if k is None and in_tokens and keywords["kv_lens"] is None:
        offsets = *offsets[:3], None, *offsets[4:]  # those of k give the lengths
    elif k is None and (offsets[2] is not None or offsets[3] is not None):
        raise ValueError(
            "batch_offsets_k and batch_offsets_v are for ragged k and v, got block_tables. Beside those, "
            "batch_offsets_k may only stand in for actual_seq_lens_kv, with batch_offsets_units='tokens'"
        )
    for name, given in zip(OFFSETS, offsets):  # noqa: B905
        if given is not None:
            keywords[name] = given
            wide = wide or given.dtype is torch.int64
    if in_tokens or (wide and _count_in_tokens(keywords, q, v_cache)):
        keywords["in_tokens"] = True
        return
    if not q.is_contiguous():
        keywords["q_stride"] = q.stride(0)
    if k is not None and not (k.is_contiguous() and v_cache.is_contiguous()):
        keywords["k_stride"] = k.stride(0)
        keywords["v_stride"] = v_cache.stride(0)


def _count_in_tokens(keywords: Keywords, q: Tensor, v_cache: Tensor) -> bool:
    """Divides the offsets if they may not fit in 32 bits, and says whether it has."""
    k = keywords.get("k", q)
    heads = q.shape[1]
    strides = q.stride(0), heads * v_cache.shape[-1], k.stride(0), keywords.get("v", q).stride(0), heads
    if max(q.shape[0] * max(strides[:2]), k.shape[0] * max(strides[2:4])) < 2**31:
        return False
    for name, stride in zip(OFFSETS, strides, strict=True):
        if name in keywords:
            keywords[name] = torch.where(keywords[name] % stride == 0, keywords[name] // stride, -1)
    return True
