"""Tensors that a caller gives to receive outputs. A direct launch writes them itself where it can."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import operands


def signature(name: str, tensor: Any) -> tuple[Any, ...]:
    """Returns all that `require_fit` and `lies_as_a_result` look at, but for the way in which the tensor lies."""
    _require_tensor(name, tensor)
    return name, tensor.requires_grad, tensor.dtype, tensor.device, tensor.is_neg()


def require_fit(name: str, tensor: Any, shape: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> None:
    _require_tensor(name, tensor)
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        given = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype}{list(shape)} on {device}, got {given}")
    if not tensor.is_contiguous() and not torch.compiler.is_compiling():
        operands.require_distinct_elements(name, tensor)


def require_no_gradient(op: str, out: Any, slots: Slots) -> None:
    _require_tensor("out", out)
    if slots.need_gradient or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{op}() with out= records no gradient, but an argument requires one: leave out out=, or call it under "
            "torch.no_grad()"
        )


def lies_as_a_result(tensor: Tensor) -> bool:
    aligned = tensor.data_ptr() % operands.GPU_ALIGNMENT == 0
    return aligned and tensor.is_contiguous() and not tensor.is_neg() and not tensor.requires_grad


def deliver(result: Tensor, tensor: Tensor) -> Tensor:
    if result is tensor:
        torch.autograd.graph.increment_version(tensor)
    else:
        (tensor.detach() if tensor.requires_grad else tensor).copy_(result)
    return tensor


def _require_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or None, got {type(tensor).__name__}")
