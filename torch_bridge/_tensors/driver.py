"""The few calls of CUDA's driver that the bridge needs."""

import ctypes
import functools
import re
import threading
from collections.abc import Callable

_WITHOUT_TIMING = 2
_LOG_BYTES = 25600  # the most that the driver keeps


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

    def __enter__(self) -> None:
        _check(self._library.cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *_: object) -> None:
        self._library.cuCtxPopCurrent_v2(self._popped)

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


def with_status(launch: Callable[[int, bytes], None]) -> Callable[[int, bytes], int]:
    """Mends a launcher that drops the driver's status. From CUDA 12.9 on, the driver keeps a log of its errors."""
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "cuLogsCurrent"):
        raise NotImplementedError("under this release of JAX, only a driver for CUDA 12.9 or later tells of a failure")

    def logged(stream: int, addresses: bytes) -> int:
        before = ctypes.c_uint()
        after = ctypes.c_uint()
        driver.cuLogsCurrent(ctypes.byref(before), 0)
        launch(stream, addresses)
        driver.cuLogsCurrent(ctypes.byref(after), 0)
        if after.value == before.value:
            return 0
        text = ctypes.create_string_buffer(_LOG_BYTES)
        size = ctypes.c_size_t(_LOG_BYTES)
        _check(driver.cuLogsDumpToMemory(ctypes.byref(before), text, ctypes.byref(size), 0))
        refusal = re.search(rf"\[{threading.get_ident()}\].*Returning (\d+) ", text.value.decode(errors="replace"))
        return int(refusal[1]) if refusal else 0

    return logged


def error(code: int) -> RuntimeError:
    name = ctypes.c_char_p()
    ctypes.CDLL("libcuda.so.1").cuGetErrorName(code, ctypes.byref(name))
    return RuntimeError(f"CUDA's driver returned error {code}, {(name.value or b'which it does not name').decode()}")


def _check(code: int) -> None:
    if code:
        raise error(code)


driver_of = functools.cache(Driver)
