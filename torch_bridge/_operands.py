"""How a tensor reaches a program: as it lies, as a view of a compact base, or as a copy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from pallas_kernels.strided import View

ALIGNMENT = 16
"""In bytes. TMA and XLA's kernels both need it."""

FLOATS = torch.bfloat16, torch.float16, torch.float32

_INT32 = torch.iinfo(torch.int32)


class Operand(NamedTuple):
    """All that a program knows about a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    view: View | None = None

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def base_type(self) -> jax.ShapeDtypeStruct:
        return self.type if self.view is None else jax.ShapeDtypeStruct(self.view.base, self.dtype)


class Entry(NamedTuple):
    """How the tensors of one `signature` enter."""

    operand: Operand
    to_base: Callable[[Tensor], Tensor] | None = None  # None for a tensor that is its own base
    copied_because: str | None = None


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """Everything that `enter` looks at. It is computed at every call."""
    plain = tensor.shape, tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT, tensor.is_neg(), tensor.is_conj()
    if tensor.is_contiguous():
        return plain
    return plain, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


def enter(
    name: str,
    tensor: Tensor,
    device: torch.device,
    accepts: Callable[[View], bool] = lambda _: True,
    dtype: torch.dtype | None = None,
) -> Entry:
    """Plans for a program on `device` that wants `dtype`, and can address the views that it `accepts`."""
    dtype = dtype or tensor.dtype
    compact = Operand(tuple(tensor.shape), jax_dtype(name, dtype))

    def copy(reason: str) -> Entry:
        return Entry(compact, functools.partial(copied, device=device, dtype=dtype), reason if tensor.numel() else None)

    if tensor.device != device:
        return copy(f"it is on {tensor.device}, and the call runs on {device}")
    if tensor.dtype != dtype:
        return copy(f"it is {tensor.dtype}, and must become {dtype}")
    if tensor.is_neg() or tensor.is_conj():
        return copy("it is negated or conjugated lazily")
    if tensor.numel() == 0:
        return Entry(compact)
    entry, offset = Entry(compact), tensor.storage_offset()
    if not tensor.is_contiguous():
        room = tensor.untyped_storage().nbytes() // tensor.element_size()
        found = View.of(tensor.shape, tensor.stride(), offset, room, ALIGNMENT // tensor.element_size())
        if found is None or not accepts(found[0]):
            return copy(f"its strides are {tensor.stride()} and its offset {offset}, for shape {list(tensor.shape)}")
        view, offset = found
        layout = view.base, torch.empty(view.base, device="meta").stride(), offset
        entry = Entry(compact._replace(view=view), lambda tensor: tensor.detach().as_strided(*layout))
    if (tensor.data_ptr() - (tensor.storage_offset() - offset) * tensor.element_size()) % ALIGNMENT:
        return copy(f"its memory does not start at a multiple of {ALIGNMENT} bytes")
    return entry


def require_no_copy(name: str, entry: Entry, rule: str) -> None:
    if entry.copied_because:
        raise ValueError(f"{name} would be copied, {rule}: {entry.copied_because}")


def require_distinct_elements(name: str, tensor: Tensor) -> None:
    """For a tensor that is to be updated in place."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach and tensor.numel():
            raise ValueError(f"{name} is updated in place, so its elements must not share memory: clone it")
        reach += (size - 1) * stride


def copied(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Integers saturate: wrapped, a bad index could become a valid one."""
    tensor = tensor.detach()
    if dtype == torch.int32 and tensor.dtype in (torch.int64, torch.uint32, torch.uint64):
        wide = tensor.to(torch.int64)
        wide = torch.where(wide < 0, _INT32.max, wide) if tensor.dtype == torch.uint64 else wide
        tensor = wide.clamp(_INT32.min, _INT32.max)
    if tensor.is_cpu and device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture values on the host: pass lists and arrays as CUDA tensors")
        staged = torch.empty(tensor.shape, dtype=dtype, pin_memory=True).copy_(tensor)  # so the host does not wait
        return staged.to(device, non_blocking=True)
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def float_type(name: str, tensor: Tensor) -> jax.ShapeDtypeStruct:
    """JAX would round float64 without a word."""
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {tensor.dtype}")
    return jax.ShapeDtypeStruct(tuple(map(int, tensor.shape)), jax_dtype(name, tensor.dtype))


def jax_dtype(name: str, dtype: torch.dtype) -> np.dtype[Any]:
    word = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, word) or np.dtype(getattr(jnp, word)).name in ("int4", "uint4", "int2", "uint2"):
        raise TypeError(f"{name} is {dtype}, which cannot pass between torch and JAX")
    return np.dtype(getattr(jnp, word))


def torch_dtype(name: str, dtype: Any) -> torch.dtype:
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{name} is {dtype}, which torch does not have")
    jax_dtype(name, found)
    return found
