"""The function under all of flash_attn's rotary embedding."""

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns x, which is [batch, length, heads, dim] or packed, or with `conjugate` turns it back.

    Token i stands at `seqlen_offsets` + i.
    """
    offset: int | Tensor | None = seqlen_offsets
    if isinstance(offset, int):
        require_axes("cos", cos, "positions", "rotary_dim / 2")
        if offset < 0 or (cu_seqlens is None and x.ndim == 4 and offset + x.shape[1] > len(cos)):
            raise ValueError(f"seqlen_offsets must keep x within the {len(cos)} rows of cos and sin, got {offset}")
        offset = offset or None
    # The op keeps its input for the backward pass, which must not see the update.
    keeps = inplace and torch.is_grad_enabled() and (x.requires_grad or cos.requires_grad or sin.requires_grad)
    options = {"q_offset": offset, "cu_seqlens": cu_seqlens, "interleaved": interleaved}
    turned = FUNCTIONS["apply_rotary"](x.clone() if keeps else x, cos, -sin if conjugate else sin, **options)
    return x.copy_(turned) if inplace else turned
