"""The prefill entry point."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat._common import RESULT_TYPES
from torch_bridge.compat._repeating import Call, Views, repeating
from torch_bridge.compat.flashinfer import _conventions as conventions
from torch_bridge.compat.flashinfer._programs import PACKED

__all__ = ["cudnn_batch_prefill_with_kv_cache"]


@repeating
def cudnn_batch_prefill_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float | Tensor,
    workspace_buffer: Tensor | None,
    *,
    max_token_per_sequence: int,
    max_sequence_kv: int,
    actual_seq_lens_q: Tensor | None = None,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    causal: bool,
    return_lse: bool,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_offsets_q: Any = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    batch_offsets_stats: Tensor | None = None,
    batch_offsets_units: str = "elements",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    backend: str | None = None,
    o_data_type: torch.dtype | None = None,
    lse_base: str = "log2",
    window_left: int | None = None,
    sinks: Tensor | None = None,
) -> Call:
    """Attends from q [tokens, heads, dim] to pages [pages, heads, page_size, dim], or with no table to ragged keys.

    Returns (out, LSE or None). The LSE is [tokens, heads], unless `lse` is [batch, max_token_per_sequence, heads], or
    is absent on the "cubin" backend. Without batch offsets, requests follow each other with no gaps.
    """
    if batch_offsets_units not in ("elements", "tokens"):
        raise ValueError(f"batch_offsets_units must be 'elements' or 'tokens', got {batch_offsets_units!r}")
    if lse_base not in ("log2", "ln"):
        raise ValueError(f"lse_base must be 'log2' or 'ln', got {lse_base!r}")
    if backend not in (None, "cudnn", "cubin"):
        raise ValueError(f"backend must be None, 'cudnn' or 'cubin', got {backend!r}")
    if actual_seq_lens_q is None and batch_offsets_q is None:
        raise ValueError("pass actual_seq_lens_q or batch_offsets_q, got neither")
    keywords = conventions.keys(k_cache, v_cache, block_tables, actual_seq_lens_kv, scale)
    keywords["q_lens"] = actual_seq_lens_q
    keywords["causal"] = causal
    if o_data_type is not None or (out is None and q.dtype is torch.float8_e4m3fn):
        keywords["out_dtype"] = o_data_type or q.dtype
        if keywords["out_dtype"] not in RESULT_TYPES:
            raise TypeError(f"o_data_type must be bfloat16, float16, float32 or float8_e4m3fn, got {o_data_type}")
    if q_scale is not None or k_scale is not None or v_scale is not None:
        keywords |= {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    offsets = batch_offsets_q, batch_offsets_o, batch_offsets_k, batch_offsets_v, batch_offsets_stats
    conventions.add_offsets(keywords, q, v_cache, offsets, batch_offsets_units == "tokens")
    into = conventions.add_options(keywords, window_left, sinks, out)
    if lse is not None or return_lse:
        keywords |= {"return_lse": True, "natural": True} if lse_base == "ln" else {"return_lse": True}
        if lse is not None:
            into["lse"] = lse
        if backend == "cubin" if lse is None else lse.ndim != 2:
            keywords["rows"] = int(max_token_per_sequence)
    views: Views = {}
    shape = None
    if "rows" in keywords and batch_offsets_stats is not None:  # they place the rows, anywhere in the padded shape
        count = batch_offsets_q.shape[0] - 1 if actual_seq_lens_q is None else actual_seq_lens_q.shape[0]
        shape = (count, keywords["rows"], q.shape[1])
        keywords["rows"] *= count
        if lse is not None:
            if lse.shape != shape or not lse.is_contiguous():
                raise ValueError(f"lse must be contiguous, and {list(shape)} or [tokens, heads], got {list(lse.shape)}")
            views["lse"] = lambda x: x.flatten(0, 1)
            shape = None

    def finish(made: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        return made["out"], None if not return_lse else made["lse"] if shape is None else made["lse"].view(shape)

    return Call(PACKED, q, keywords, into, views, finish, workspace_buffer)
