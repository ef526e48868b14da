"""Lends memory between torch and JAX, and keeps it alive until both have finished with it."""

import collections
import ctypes
import functools
import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.experimental import buffer_callback
from torch import Tensor
from torch.utils import dlpack

from torch_bridge._tensors import memory, operands, private, settings
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.driver import driver_of

_LEGACY_STREAM = 1  # how DLPack names the default stream
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32, torch.complex128: torch.complex64}

_capsule_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_still_read: collections.deque[tuple[list[Any], Tensor]] = collections.deque()
"""XLA's memory that torch has dropped, with events that say when its streams have finished with it."""
_releasing = threading.Lock()


@keeping_context
def to_jax(tensor: Tensor) -> Array:
    """Shares a tensor's memory with JAX, ordered after the work on the current stream. Autograd ends here.

    Args:
        tensor: Do not change it while the array is in use. One that is not compact, or that needs a narrower type, is
            copied.

    Returns:
        The array.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_jax takes a torch.Tensor, got {type(tensor).__name__}")
    memory.require_not_traced("to_jax")
    tensor = memory.real("the tensor", tensor)
    side = side_of(tensor.device)
    wide = jax.config.values["jax_enable_x64"]
    if tensor.dtype == torch.uint64 and not wide:
        raise TypeError("to_jax needs jax_enable_x64 for a uint64 tensor")
    dtype = tensor.dtype if wide else _NARROWED.get(tensor.dtype, tensor.dtype)
    entry = operands.enter("the tensor", tensor, tensor.device, _is_transpose, dtype)
    if settings.current.strict:
        operands.require_no_copy("the tensor", entry, "which strict mode refuses")
    if tensor.numel() == 0:
        return jnp.zeros_like(entry.operand.type, device=side.jax_device)
    lent = tensor.detach() if entry.copy is None else entry.copy(tensor)
    if dtype == torch.int32 != tensor.dtype and tensor.is_cpu and not torch.equal(lent, tensor):
        raise OverflowError("the tensor holds int64 values that int32 cannot: set jax_enable_x64")
    if tensor.is_cuda:
        side.follow_torch()
        lent.record_stream(side.compute_stream)  # XLA lets go of an operand once its readers are queued
    return side.borrow(entry.operand.base_of(lent) if entry.operand.view is None else lent)


@keeping_context
def to_torch(array: Array) -> Tensor:
    """Shares an array's memory with torch.

    Args:
        array: An array on one device, outside of `jax.jit` and `jax.grad`.

    Returns:
        A tensor that the current stream may use at once. Clone it before changing it.
    """
    if not isinstance(array, Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"to_torch takes a jax.Array outside of jit and grad, got {type(array).__name__}")
    if len(array.devices()) != 1:
        raise ValueError(f"to_torch takes an array on one device, got one on {len(array.devices())}")
    dtype = operands.torch_dtype("the array", array.dtype)
    (device,) = array.devices()
    side = side_of(torch.device("cpu") if device.platform == "cpu" else torch.device("cuda", device.local_hardware_id))
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device=side.device)
    return side.adopt(side.wait_for(array))


def _is_transpose(view: Any) -> bool:
    return None not in view.axes and sorted(view.shape) == sorted(view.base)


def address(capsule: Any) -> int:
    return _capsule_contents(capsule, b"dltensor")[0]


def _release_what_was_read() -> None:
    if _still_read and not torch.cuda.is_current_stream_capturing():
        with _releasing:
            while _still_read and all(event.query() for event in _still_read[0][0]):
                _still_read.popleft()


class Side:
    """One device, as both libraries see it."""

    @keeping_context
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"tensors must be on the CPU or a CUDA GPU, got {device}")
        try:
            known = jax.local_devices(backend=device.type)
        except RuntimeError as error:
            advice = "install jattn[cuda13], and leave it in JAX_PLATFORMS" if device.type == "cuda" else "see below"
            raise RuntimeError(f"JAX cannot use {device}: {advice}") from error
        found = [one for one in known if device.type == "cpu" or one.local_hardware_id == device.index]
        if not found:
            raise RuntimeError(
                f"JAX cannot use {device}: it sees only {known}. List every GPU that this process uses in "
                "JAX_CUDA_VISIBLE_DEVICES"
            )
        self.device = device
        self.jax_device = found[0]
        self._ready_stream: Any = None
        self.sharding = jax.sharding.make_single_device_sharding(self.jax_device)
        if device.type == "cuda":
            self._ready_stream = self.jax_device.get_stream_for_external_ready_events()
            self._driver = driver_of(device.index)

    @functools.cached_property
    def compute_stream(self) -> Any:
        """The stream of XLA's kernels. Only a callback is told it."""
        streams: list[int] = []
        note = buffer_callback.buffer_callback(lambda context, _: streams.append(context.stream), jnp.zeros(1))
        jax.jit(note, out_shardings=self.sharding)().block_until_ready()
        return torch.cuda.ExternalStream(streams[0], self.device)

    def follow_torch(self) -> None:
        """Orders what is borrowed next after the work on the current stream."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture a call that goes through DLPack: see docs/torch.md")
        self._driver.order(private.current_stream(self.device.index), self._ready_stream)
        _release_what_was_read()

    def borrow(self, tensor: Tensor) -> Array:
        """The array keeps the tensor alive."""
        return private.import_capsule(dlpack.to_dlpack(tensor), self.jax_device, self._ready_stream)

    def wait_for(self, array: Array) -> Any:
        """Makes the current stream wait for an array, or on a CPU the host. Returns its capsule."""
        if self._ready_stream is None:
            return private.export_capsule(array.block_until_ready())
        return private.export_capsule(array, private.current_stream(self.device.index) or _LEGACY_STREAM)

    def adopt(self, capsule: Any) -> Tensor:
        """XLA reuses a block as soon as it is released, so on a GPU that waits for torch's streams."""
        owner = dlpack.from_dlpack(capsule)
        if self._ready_stream is None:
            return owner
        _release_what_was_read()
        tensor = dlpack.from_dlpack(dlpack.to_dlpack(owner))
        first = torch.cuda.current_stream(self.device)

        def release() -> None:
            streams = {first, torch.cuda.current_stream(self.device)}
            capturing = torch.cuda.is_current_stream_capturing()
            _still_read.append(([] if capturing else [stream.record_event() for stream in streams], owner))

        weakref.finalize(tensor.untyped_storage(), release).atexit = False
        return tensor


side_of = functools.cache(Side)
