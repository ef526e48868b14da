"""The few calls of CUDA's driver that the bridge needs."""

import ctypes
import functools

_WITHOUT_TIMING = 2


class Driver:
    """As a context manager, it makes the device's context current, which on autograd's threads it may not be."""

    def __init__(self, device: int) -> None:
        self._library, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        self._context, self._popped = ctypes.c_void_p(), ctypes.pointer(ctypes.c_void_p())
        self._library.cuMemsetD8Async.argtypes = [ctypes.c_uint64, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p]
        _check(self._library.cuDeviceGet(ctypes.byref(handle), device))
        _check(self._library.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))

    def __enter__(self) -> None:
        _check(self._library.cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *_: object) -> None:
        self._library.cuCtxPopCurrent_v2(self._popped)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        _check(self._library.cuMemsetD8Async(address, 0, nbytes, stream))

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for the work that another has now."""
        event, library = ctypes.c_void_p(), self._library
        with self:
            _check(library.cuEventCreate(ctypes.byref(event), _WITHOUT_TIMING))
            _check(library.cuEventRecord(event, ctypes.c_void_p(earlier)))
            _check(library.cuStreamWaitEvent(ctypes.c_void_p(later), event, 0))
            _check(library.cuEventDestroy_v2(event))


def _check(code: int) -> None:
    if code:
        raise RuntimeError(f"CUDA's driver returned error {code}")


driver_of = functools.cache(Driver)
