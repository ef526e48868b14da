"""The decode entry point."""

from typing import Any

from torch import Tensor

from torch_bridge.compat._common import require_axes
from torch_bridge.compat._repeating import Call, Views, repeating
from torch_bridge.compat.flashinfer import _conventions as conventions
from torch_bridge.compat.flashinfer._programs import EVEN, PACKED

__all__ = ["cudnn_batch_decode_with_kv_cache"]


@repeating
def cudnn_batch_decode_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float | Tensor,
    workspace_buffer: Tensor | None,
    *,
    max_sequence_kv: int,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    lse: Tensor | None = None,
    q_len_per_req: int = 1,
    window_left: int = -1,
    sinks: Tensor | None = None,
) -> Call:
    """Attends q [batch * q_len_per_req, heads, dim] to keys that are as in the prefill function.

    Returns out, or with `return_lse` (out, LSE), where the LSE is [batch * q_len_per_req, heads] in base 2.
    """
    require_axes("q", q, "batch * q_len_per_req", "heads", "dim")
    if actual_seq_lens_kv is None:
        raise ValueError("actual_seq_lens_kv must be a tensor with an entry for each request, got None")
    if q_len_per_req < 1:
        raise ValueError(f"q_len_per_req must be at least 1, got {q_len_per_req}")
    keywords = conventions.keys(k_cache, v_cache, block_tables, actual_seq_lens_kv, scale)
    into = conventions.add_options(keywords, window_left, sinks, out)
    count = actual_seq_lens_kv.shape[0]
    if return_lse or lse is not None:
        keywords["return_lse"] = True
    if lse is not None:
        into["lse"] = lse
    if batch_offsets_q is None and q.shape[0] != count * q_len_per_req:
        raise ValueError(f"q must have q_len_per_req={q_len_per_req} rows for each of {count} requests, got {len(q)}")
    offsets = batch_offsets_q, batch_offsets_o, batch_offsets_k, batch_offsets_v
    even = block_tables is not None and all(x is None for x in offsets)
    views: Views = {}
    if not even:
        conventions.add_offsets(keywords, q, v_cache, offsets, False)
        keywords |= {"steps": q_len_per_req, "causal": True}
    elif q_len_per_req > 1:
        views = {name: lambda x: x.unflatten(0, (-1, q_len_per_req)) for name in ("q", *into)}
    joined = [name for name in ("out", "lse")[: 2 if return_lse else 1] if views and name not in into]

    def finish(made: dict[str, Tensor]) -> Any:
        for name in joined:
            made[name] = made[name].flatten(0, 1)
        return (made["out"], made["lse"]) if return_lse else made["out"]

    return Call(EVEN if even else PACKED, q, keywords, into, views, finish, workspace_buffer)
