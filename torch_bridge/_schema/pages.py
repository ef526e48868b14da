"""Reads a paged cache's sizes from a call's slots."""

import math

import torch
from torch import Tensor

from torch_bridge._schema.slots import Slots


def head_axis(slots: Slots) -> int:
    return 1 if slots.statics.get("layout") == "HND" else 2


def row_axis(slots: Slots) -> int:
    return 3 - head_axis(slots)


def head_dim(pages: Tensor) -> int:
    """An element of uint8 holds two channels of int4."""
    return pages.shape[-1] * (2 if pages.dtype == torch.uint8 else 1)


def fused_query_heads(slots: Slots) -> int:
    """Returns the heads of `qkv` that come before those of k and v."""
    tensors = slots.tensors
    k = tensors["cache_k"]
    width = math.prod(tensors["qkv"].shape[1 if "cu_seqlens" in tensors else 2 :])
    of_keys_and_values = k.shape[head_axis(slots)] * (head_dim(k) + head_dim(tensors["cache_v"]))
    return max(width - of_keys_and_values, 0) // head_dim(k)
