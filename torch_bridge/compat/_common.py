"""What the drop-ins share."""

from collections.abc import Callable
from typing import Any

import torch
from jax import Array
from torch import Tensor

from pallas_kernels.core.integers import choose
from pallas_kernels.problems.table import Table
from torch_bridge._ops.functions import Caller
from torch_bridge._schema import roles
from torch_bridge._schema.descriptions import Op, TensorAxes
from torch_bridge._schema.parameters import ROLES
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import operands

RESULT_TYPES = roles.Heads.types


class Pages(roles.Pool):
    """K or V of a cache, as a tensor of its own."""

    types = roles.Heads.types


class Lengths(roles.Reshaped, roles.Indices):
    """The program drops their axes of size 1."""


_ROLES = ROLES | {"cache_k": Pages(), "cache_v": Pages(), "q_lens": Lengths(), "kv_lens": Lengths()}


def program(
    name: str,
    function: Callable[..., dict[str, Any]],
    axes: Callable[[Slots], TensorAxes],
    outputs: tuple[str, ...],
    roles: dict[str, Role],
    **more: tuple[str, ...],
) -> Caller:
    return Caller(Op(function, axes, outputs, roles=_ROLES | roles, internal=name, **more))


def result_type(name: str, buffer: Tensor) -> torch.dtype:
    operands.require_dtype(name, buffer, RESULT_TYPES)
    return buffer.dtype


def require_axes(name: str, tensor: Any, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(tensor.shape)}")


def require_groups(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if heads != kv_heads and not enable_gqa:
        raise ValueError(
            f"query has {heads} heads and key {kv_heads}: pass enable_gqa=True for grouped-query attention"
        )


def vector(name: str, array: Any) -> Any:
    """Drops the axes of size 1 after the first."""
    if array is not None and array.ndim and array.size != array.shape[0]:
        raise ValueError(f"{name} must have one entry for each index of its first axis, got {list(array.shape)}")
    return None if array is None else array.reshape(array.shape[:1])


def differences(offsets: Array) -> Table:
    """Offsets that are padded at their end give lengths of 0."""

    def entry(offsets: Any, i: Array) -> Array:
        return choose(offsets[i + 1] <= 0, 0, offsets[i + 1] - offsets[i])

    return Table((offsets.shape[0] - 1,), entry, (offsets,))
