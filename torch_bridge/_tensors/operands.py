"""How a tensor reaches a program: as it lies, as a view of a compact base, or as a copy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from pallas_kernels.core.views import View
from torch_bridge._tensors import memory

GPU_ALIGNMENT = 256  # bytes, which Mosaic compiles for
_CPU_ALIGNMENT = 64  # XLA copies an array that lacks it

FLOATS = torch.bfloat16, torch.float16, torch.float32
QUANTISED = torch.float8_e4m3fn, torch.int8, torch.uint8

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

    @property
    def lead(self) -> int:
        """The bytes from the start of the base to the tensor's."""
        return 0 if self.view is None else self.view.shift * self.dtype.itemsize

    def base_of(self, tensor: Tensor) -> Tensor:
        if self.view is None:
            return tensor.detach().view(-1).view(self.shape)  # XLA would read the stride of a unit axis as a layout
        return tensor.detach().as_strided(self.view.base, self.view.strides, tensor.storage_offset() - self.view.shift)


class Entry(NamedTuple):
    """The way in which the tensors of one `signature` enter a program."""

    operand: Operand
    copy: Callable[[Tensor], Tensor] | None = None
    copied_because: str | None = None


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """Everything about a real tensor that `enter` looks at."""
    if tensor.is_contiguous():
        return (
            tensor.shape,
            tensor.dtype,
            tensor.device,
            tensor.is_neg(),
            tensor.data_ptr() % GPU_ALIGNMENT and place(tensor),
        )
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_neg(), place(tensor)


def place(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.stride(),
        tensor.storage_offset(),
        tensor.untyped_storage().nbytes(),
        tensor.data_ptr() % GPU_ALIGNMENT,
    )


def enter(
    name: str,
    tensor: Tensor,
    device: torch.device,
    accepts: Callable[[View], bool] = lambda _: True,
    dtype: torch.dtype | None = None,
    *,
    in_pieces: bool = True,
) -> Entry:
    """Plans for a program on `device` that wants `dtype`, and can address the views that it `accepts`.

    See `View.of` for `in_pieces`.
    """
    memory.require_memory(name, tensor)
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
    offset = tensor.storage_offset()
    size = tensor.element_size()
    alignment = GPU_ALIGNMENT if tensor.is_cuda else _CPU_ALIGNMENT

    def aligned(start: int) -> bool:
        return (tensor.data_ptr() + (start - offset) * size) % alignment == 0

    if tensor.numel() == 0 or (tensor.is_contiguous() and aligned(offset)):
        return Entry(compact)
    room = tensor.untyped_storage().nbytes() // size
    view = View.of(tensor.shape, tensor.stride(), offset, room, aligned, in_pieces=in_pieces)
    if view is not None and accepts(view):
        return Entry(compact._replace(view=view))
    if tensor.is_contiguous():
        return copy(f"its memory does not start at a multiple of {alignment} bytes")
    return copy(f"its strides are {tensor.stride()} and its offset {offset}, for shape {list(tensor.shape)}")


def require_no_copy(name: str, entry: Entry, rule: str) -> None:
    if entry.copied_because:
        raise ValueError(f"{name} would be copied, {rule}: {entry.copied_because}")


def require_distinct_elements(name: str, tensor: Tensor) -> None:
    """Raises if a tensor that is to be updated in place has elements that share memory."""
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
        pinned = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True)  # so the host does not wait
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def require_dtype(name: str, tensor: Tensor, types: tuple[torch.dtype, ...]) -> None:
    """JAX would round float64 without a word."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in types:
        *names, last = (str(dtype).removeprefix("torch.") for dtype in types)
        raise TypeError(f"{name} must be {', '.join(names)} or {last}, got {tensor.dtype}")


def output_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the output's type for queries of that type, if the call names none."""
    return torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype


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
