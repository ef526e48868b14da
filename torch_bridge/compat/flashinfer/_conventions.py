"""From FlashInfer's arguments to the programs' keywords. Both entry points use these."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat._common import require_axes, result_type

type Keywords = dict[str, Any]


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
    """`offsets` are those of q, the output, k and v. In elements, they follow their tensor's stride."""
    for_q, for_out, for_k, for_v = offsets
    strides = [1] * 4
    if "k" not in keywords and (for_k is not None or for_v is not None):
        raise ValueError("batch_offsets_k and batch_offsets_v are for ragged k and v, got block_tables")
    if not in_tokens:
        strides[:2] = q.stride(0), q.shape[1] * v_cache.shape[-1]
        if "k" in keywords:
            strides[2:] = keywords["k"].stride(0), v_cache.stride(0)
    for_out = None if for_out is for_q and strides[0] == strides[1] else for_out
    for_v = None if for_v is for_k and strides[2] == strides[3] else for_v
    for name, given, stride in zip(_NAMES, (for_q, for_out, for_k, for_v), strides, strict=True):
        if given is not None:
            if given.dtype == torch.int64 and stride > 1:  # they may not fit in 32 bits
                given, stride = torch.where(given % stride == 0, given // stride, -1), 1
            keywords[name[0]], keywords[name[1]] = given, max(stride, 1)


_NAMES = [(f"batch_offsets_{name}", f"{name}_stride") for name in "qokv"]
