"""A call, flattened into slots, each a tensor or a static value."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

REQUIRED = inspect.Parameter.empty

_INT32 = torch.iinfo(torch.int32)
_NUMBER = "jattn_number"

type Values = dict[str, Any]
type Declarations = dict[str, tuple[str, Any]]
"""Each slot's type in a schema, and its default."""


class Slots(NamedTuple):
    """A call's slots, without those that it leaves out. The first tensor decides the device."""

    tensors: dict[str, Tensor]
    statics: Values

    @property
    def first(self) -> Tensor:
        return next(iter(self.tensors.values()))

    @property
    def need_gradient(self) -> bool:
        return torch.is_grad_enabled() and any([x.requires_grad for x in self.tensors.values()])  # noqa: C419


def listed(name: str, values: Values) -> list[Any]:
    count = sum(key.startswith(f"{name}[") for key in values)
    return [values[f"{name}[{i}]"] for i in range(count)]


def filled(number: Any, device: torch.device) -> Tensor:
    """A number is filled in on the device, which a CUDA graph can capture."""
    if isinstance(number, float):
        return torch.full((), number, dtype=torch.float32, device=device)
    number = max(_INT32.min, min(number, _INT32.max))
    tensor = torch.full((), number, dtype=torch.int32, device=device)
    if not torch.compiler.is_compiling():
        vars(tensor)[_NUMBER] = number
    return tensor


def host_value(tensor: Tensor) -> Any:
    """Returns an array or a number, or None if that would have to be read back from a GPU."""
    if not tensor.is_cpu:
        return vars(tensor).get(_NUMBER)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def from_host(name: str, value: Any, slots: Slots) -> Tensor:
    if isinstance(value, (float, int, np.integer)) and not isinstance(value, bool):
        return filled(value, slots.first.device)
    if isinstance(value, (np.ndarray, np.generic)):
        return torch.from_numpy(np.array(value))
    if not isinstance(value, (list, tuple, range, bool)):
        raise TypeError(f"{name} must be a tensor, a NumPy array, a list or a number, got {type(value).__name__}")
    try:
        tensor = torch.tensor(value, device="cpu")
        return torch.tensor(value, dtype=torch.float32, device="cpu") if tensor.is_floating_point() else tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of equally long lists of numbers: {error}") from error
