"""Lightning attention, whose decays follow from the head and the layer."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat.fla._options import Extras
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_lightning_attn", "fused_recurrent_lightning_attn"]


def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None."""
    Extras(kwargs, "chunk_size")
    return Scan(q, k, v, _decay(q, layer_idx, num_layers), scale, initial_state, cu_seqlens).run(output_final_state)


def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns the output, and the final state or None."""
    scan = Scan(q, k, v, _decay(q, layer_idx, num_layers), scale, initial_state, cu_seqlens)
    return scan.run(output_final_state, reverse=reverse, out=out)


def _decay(q: Tensor, layer: int, layers: int) -> Tensor:
    heads = q.shape[-2]
    return torch.arange(heads, dtype=torch.float32, device=q.device) * (8 / heads * (1 - layer / layers))
