"""The tables of rotary embedding, as tensors."""

from typing import Any

import torch
from torch import Tensor

from jattn._serving.rotary import host_tables


def rotary_tables(
    length: int,
    rotary_dim: int,
    *,
    base: float | None = None,
    frequencies: Any = None,
    magnitude: float = 1.0,
    yarn: Any = None,
    device: Any = None,
) -> tuple[Tensor, Tensor]:
    """`jattn.rotary_tables` as tensors."""
    if isinstance(frequencies, Tensor):
        frequencies = frequencies.double().numpy(force=True)
    cos, sin = (
        torch.as_tensor(x, device=device) for x in host_tables(length, rotary_dim, base, frequencies, magnitude, yarn)
    )
    return cos, sin
