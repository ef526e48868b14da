"""The few calls of CUDA's driver that the bridge needs."""

import ctypes
import functools
from collections.abc import Callable, Sequence

_WITHOUT_TIMING = 2
_MOST_SHARED_BYTES = 8  # the attribute of a function


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the driver, or None on a machine that has none."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


class Driver:
    """As a context manager, it makes the device's context current, which on autograd's threads it may not be."""

    def __init__(self, device: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        handle = ctypes.c_int()
        self._context = ctypes.c_void_p()
        self._popped = ctypes.pointer(ctypes.c_void_p())
        self._library.cuMemsetD8Async.argtypes = [ctypes.c_uint64, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p]
        _check(self._library.cuDeviceGet(ctypes.byref(handle), device))
        _check(self._library.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))
        self.context = self._context.value

    def __enter__(self) -> None:
        self.push()

    def __exit__(self, *_: object) -> None:
        self.pop()

    def push(self) -> None:
        _check(self._library.cuCtxPushCurrent_v2(self._context))

    def pop(self) -> None:
        self._library.cuCtxPopCurrent_v2(self._popped)

    def load(self, machine_code: bytes, name: str, shared_bytes: int) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        """Returns a module, and its kernel of that name."""
        module = ctypes.c_void_p()
        function = ctypes.c_void_p()
        _check(self._library.cuModuleLoadData(ctypes.byref(module), machine_code))
        _check(self._library.cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
        _check(self._library.cuFuncSetAttribute(function, _MOST_SHARED_BYTES, shared_bytes))
        return module, function

    def unload(self, modules: Sequence[ctypes.c_void_p]) -> None:
        """Waits for the device first, which may still be running their kernels."""
        with self:
            for module in modules:
                _check(self._library.cuCtxSynchronize())
                _check(self._library.cuModuleUnload(module))

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self._library.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
        return status.value != 0

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        _check(self._library.cuMemsetD8Async(address, 0, nbytes, stream))

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for the work that another has now."""
        event = ctypes.c_void_p()
        library = self._library
        with self:
            _check(library.cuEventCreate(ctypes.byref(event), _WITHOUT_TIMING))
            _check(library.cuEventRecord(event, ctypes.c_void_p(earlier)))
            _check(library.cuStreamWaitEvent(ctypes.c_void_p(later), event, 0))
            _check(library.cuEventDestroy_v2(event))


@functools.cache
def launching_functions() -> tuple[Callable[..., int], ...]:
    """Returns those that get the context, encode for TMA and launch a kernel. The last may block, so frees the GIL."""
    quick = ctypes.PyDLL("libcuda.so.1")
    return quick.cuCtxGetCurrent, quick.cuTensorMapEncodeTiled, ctypes.CDLL("libcuda.so.1").cuLaunchKernel


def error(code: int) -> RuntimeError:
    name = ctypes.c_char_p()
    ctypes.CDLL("libcuda.so.1").cuGetErrorName(code, ctypes.byref(name))
    return RuntimeError(f"CUDA's driver returned error {code}, {(name.value or b'which it does not name').decode()}")


def _check(code: int) -> None:
    if code:
        raise error(code)


driver_of = functools.cache(Driver)
