"""Makes sure that a tensor's values lie at its address, before anything reads them there."""

import torch
from torch import Tensor

from torch_bridge._tensors import private

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def real(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor, or one with its values if that is known to be the same."""
    tensor = private.resolved(tensor)
    if private.is_virtual(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__} that has no memory of its own, as under torch.vmap or in a DTensor: "
            "pass a plain tensor, such as the one from to_local(), or use torch_bridge's own ops"
        )
    require_memory(name, tensor)
    return tensor


def require_memory(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}")
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} has no memory: its storage was freed, as FSDP does between the uses of a parameter")


def require_not_traced(what: str) -> None:
    if private.is_traced():
        raise RuntimeError(
            f"{what} cannot be recorded by torch.jit.trace, make_fx or torch.export, which would keep one result as a "
            "constant: use torch.compile, which calls it between its graphs, or torch_bridge's own ops"
        )


def write_changes(target: Tensor, before: Tensor, after: Tensor) -> None:
    """Updates a tensor on the host from a copy. Other threads may have written its other elements meanwhile."""
    target, before, after = (_bits(x.detach().cpu()) for x in (target, before, after))
    changed = (before != after).nonzero(as_tuple=True)
    target[changed] = after[changed]


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return torch.atleast_1d(tensor.view(_BITS[tensor.itemsize]))
