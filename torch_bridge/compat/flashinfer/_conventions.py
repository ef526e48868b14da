"""From FlashInfer's arguments to the programs' keywords. Both entry points use these."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat._common import require_axes, result_type

type Keywords = dict[str, Any]

OFFSETS = [f"batch_offsets_{name}" for name in (*"qokv", "stats")]


def keys(k_cache: Tensor, v_cache: Tensor, block_tables: Tensor | None) -> Keywords:
    if block_tables is None:
        require_axes("without block_tables, k_cache", k_cache, "tokens", "heads", "dim")
        require_axes("without block_tables, v_cache", v_cache, "tokens", "heads", "dim")
        return {"k": k_cache, "v": v_cache}
    require_axes("with block_tables, v_cache", v_cache, "pages", "heads", "page_size", "dim")
    return {"cache_k": k_cache, "cache_v": v_cache, "page_table": block_tables}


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
    k, wide = keywords.get("k"), False
    if k is None and (offsets[2] is not None or offsets[3] is not None):
        raise ValueError("batch_offsets_k and batch_offsets_v are for ragged k and v, got block_tables")
    for name, given in zip(OFFSETS, offsets):  # noqa: B905
        if given is not None:
            keywords[name], wide = given, wide or given.dtype is torch.int64
    if wide and not in_tokens:
        _count_in_tokens(keywords, q, v_cache)
    if wide or in_tokens:
        keywords["in_tokens"] = True
        return
    for name, x in (("q_stride", q),) if k is None else (("q_stride", q), ("k_stride", k), ("v_stride", v_cache)):
        if not x.is_contiguous():
            keywords[name] = x.stride(0)


def _count_in_tokens(keywords: Keywords, q: Tensor, v_cache: Tensor) -> None:
    """For offsets that may not fit in 32 bits."""
    k, heads = keywords.get("k", v_cache), q.shape[1]
    strides = q.stride(0), heads * v_cache.shape[-1], k.stride(0), v_cache.stride(0), heads
    for name, stride in zip(OFFSETS, strides, strict=True):
        if name in keywords:
            keywords[name] = torch.where(keywords[name] % stride == 0, keywords[name] // stride, -1)
