"""`torch.nn.functional.scaled_dot_product_attention` on jattn."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_groups

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attends on [batch..., heads, length, dim], where the leading axes broadcast.

    A boolean `attn_mask` is true where a key is visible, and a floating one is added to the logits. `is_causal` lines
    the first query up with the first key. Dropout applies whenever `dropout_p` is above 0. A row with no key is zero.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.is_nested or x.ndim < 2:
            got = "a nested tensor" if getattr(x, "is_nested", False) else getattr(x, "shape", type(x).__name__)
            raise TypeError(f"{name} must be a tensor of shape [batch..., heads, length, dim], got {got}")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    require_groups(heads, kv_heads, enable_gqa or kv_heads == 1)

    def rows_first(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, -1, -1).flatten(0, -4).transpose(1, 2)

    options: dict[str, Any] = {"scale": scale, "dropout_rate": dropout_p} if dropout_p else {"scale": scale}
    if isinstance(attn_mask, CausalBias):
        options["causal"] = True
        is_causal = is_causal or attn_mask.variant == CausalVariant.UPPER_LEFT
    elif attn_mask is not None:
        options["mask" if _is_boolean(attn_mask) else "bias"] = _with_one_batch_axis(attn_mask, batch)
    if is_causal:
        options |= {"causal": True} if q.shape[-2] == k.shape[-2] else {"causal": True, "q_offset": 0}
    out = FUNCTIONS["attention"](rows_first(q, heads), rows_first(k, kv_heads), rows_first(v, kv_heads), **options)
    out = out.transpose(1, 2).unflatten(0, batch)
    return out[(0,) * (out.ndim - rank)]


def _is_boolean(mask: Tensor) -> bool:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must hold booleans, or floats to add to the logits, got {mask.dtype}")
    return mask.dtype == torch.bool


def _with_one_batch_axis(mask: Tensor, batch: torch.Size) -> Tensor:
    mask = mask[(None,) * max(len(batch) + 3 - mask.ndim, 0)]
    is_shared = all([size == 1 for size in mask.shape[:-3]])  # noqa: C419
    return (mask if is_shared or len(batch) == 1 else mask.expand(*batch, -1, -1, -1)).flatten(0, -4)
