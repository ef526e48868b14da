"""What `FlopCounterMode` counts for the ops: the products of the mathematics, whichever way a kernel takes.

As for torch's own attention, pairs that a mask hides count too. Ops that only move or scale values count nothing.
"""

import math

from torch import Tensor

from torch_bridge._schema.pages import fused_query_heads, head_dim, row_axis
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import private


def count(slots: Slots, *, backward: bool) -> int:
    tensors = slots.tensors
    if "kernel" in tensors:
        return 2 * tensors["x"].numel() * tensors["kernel"].shape[-1] * (1 + backward)
    if "decay" in tensors:
        return _recurrence(tensors) * (1 + backward)
    if "ends" in tensors:
        keys = tensors["k"].shape[-2] * (tensors["page_table"].shape[-1] if "page_table" in tensors else 1)
        return 2 * tensors["q"].numel() * keys
    is_attention = "cache_kv" if "q_latent" in tensors else "q" if "q" in tensors else "qkv"
    if is_attention not in tensors or "latent" in tensors or ("cos" in tensors and "causal" not in slots.statics):
        return 0
    heads, dim, value_dim = _heads_and_dims(slots)
    per_pair = 3 * dim + 2 * value_dim if backward else dim + value_dim
    return 2 * heads * per_pair * _pairs(slots)


def _recurrence(tensors: dict[str, Tensor]) -> int:
    """Each token writes the state, a query reads it, and so does the key in the delta rule."""
    k = tensors["k"]
    v = tensors["v"]
    products = 1 + ("beta" in tensors)
    reads = tensors["q"].shape[-2] if "q" in tensors else 0
    heads = products * v.shape[-2] + (reads and max(reads, v.shape[-2]))
    return 2 * math.prod(v.shape[:-2]) * heads * k.shape[-1] * v.shape[-1]


def _heads_and_dims(slots: Slots) -> tuple[int, int, int]:
    tensors = slots.tensors
    if "q_latent" in tensors:
        return tensors["q_latent"].shape[-2], tensors["cache_kv"].shape[-1], tensors["q_latent"].shape[-1]
    value_dim = head_dim(tensors["cache_v"] if "cache_v" in tensors else tensors["v"])
    if "q" in tensors:
        return tensors["q"].shape[-2], tensors["q"].shape[-1], value_dim
    return fused_query_heads(slots), head_dim(tensors["cache_k"]), value_dim


def _pairs(slots: Slots) -> int:
    """Lengths are read from the device. Where they have no values, requests count as long as their tensors allow."""
    tensors = slots.tensors
    q = slots.first
    if "indices" in tensors:
        return tensors["indices"].numel()
    offsets_q = tensors.get("cu_seqlens_q", tensors.get("cu_seqlens"))
    if "cache_seqlens" in tensors:  # flash_attn's, which leave out the new keys
        lengths = tensors["cache_seqlens"] + (tensors["k"].shape[1] if "k" in tensors else 0)
    else:
        lengths = tensors.get("kv_lens")
    queries = _lengths(tensors.get("q_lens"), offsets_q)
    keys = _lengths(lengths, tensors.get("cu_seqlens_k"))
    is_packed = offsets_q is not None or (q.ndim == 3 and "qkv" not in tensors)
    if keys is None:
        rows = q.shape[0] if is_packed else q.shape[0] * q.shape[1]
        return (rows if queries is None else int(queries.sum())) * _most_keys(slots)
    if queries is None:
        return int(keys.expand(q.shape[0]).sum()) * (1 if is_packed else q.shape[1])
    return int((queries * keys).sum())


def _lengths(lengths: Tensor | None, offsets: Tensor | None) -> Tensor | None:
    given = offsets if lengths is None else lengths
    if given is None or given.is_meta or private.is_virtual(given):
        return None
    values = given.cpu().long().flatten()
    return (values.diff() if lengths is None else values).clamp(min=0)


def _most_keys(slots: Slots) -> int:
    tensors = slots.tensors
    pages = tensors.get("cache_k", tensors.get("cache_kv"))
    if pages is None:
        return tensors["k"].shape[-3]
    entries = tensors["page_table"].shape[-1] if "page_table" in tensors else 1
    return entries * pages.shape[row_axis(slots)]
