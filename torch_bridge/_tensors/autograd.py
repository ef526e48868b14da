"""What the ops and wrapped functions both need from autograd.

A function that updates a view may return nothing else. So it returns a stand-in, and `Updated` links the tensor to it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_bridge._tensors import private


def refuse_tangents(tensors: Iterable[Tensor]) -> None:
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("torch_bridge has no forward-mode derivative: use backward or torch.autograd.grad")


def require_updatable(name: str, tensor: Tensor) -> None:
    """Raises before an update that autograd would refuse after it, so that the error loses nothing."""
    if not private.autograd_may_update(tensor):
        raise RuntimeError(
            f"autograd cannot record an update of {name} in place: it is a leaf that requires grad or a view of one, "
            "one of several views from one call such as unbind, or was made without grad. Pass a clone, index it "
            "with grad enabled, or call under torch.no_grad()"
        )


def stand_in(tensor: Tensor) -> Tensor:
    """It has the tensor's shape and type, and no memory to speak of."""
    return tensor.new_empty(()).expand(tensor.shape)


class Updated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, _stand_in: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        """With None for a view, autograd would drop the gradient of the rest of its base."""
        return gradient.new_zeros(()).expand(gradient.shape) if context.needs_input_grad[0] else None, gradient
