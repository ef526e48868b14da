"""Tensors that a caller gives to receive outputs. A direct launch writes them itself where it can."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge import _operands


def require_fit(name: str, tensor: Any, shape: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or None, got {type(tensor).__name__}")
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        given = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype}{list(shape)} on {device}, got {given}")
    if not tensor.is_contiguous() and not torch.compiler.is_compiling():
        _operands.require_distinct_elements(name, tensor)


def deliver(made: dict[str, Tensor], into: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in into.items():
        if made[name] is tensor:
            torch.autograd.graph.increment_version(tensor)
        else:
            (tensor.detach() if tensor.requires_grad else tensor).copy_(made[name])
            made[name] = tensor
    return made
