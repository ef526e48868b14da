"""Device time, and the card's ceilings."""

import collections
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

REPEATS = 15
_REPLAYS = 8


class _AsIfJitted:
    """The profiler jits whatever lacks these attributes, and torch code or a closure over a pool cannot be jitted."""

    lower = trace = NotImplemented

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.is_warm = False

    def __call__(self) -> None:
        """The profiler makes one call to warm up, and one that it records."""
        for _ in range(REPEATS if self.is_warm else 1):
            _wait_for(self.function())
        self.is_warm = True


def _wait_for(result: Any) -> None:
    if any(type(x).__module__.startswith("torch") for x in jax.tree.leaves(result)):
        import torch

        torch.cuda.synchronize()
    jax.block_until_ready(result)


def by_kernel(function: Callable[[], Any]) -> tuple[float, dict[str, float]]:
    """The median over calls of the summed CUPTI times of every kernel that a call launches, and each one's, in µs."""
    _, launched = profiler.Cupti(finalize=False).measure(_AsIfJitted(function), aggregate=False)()
    # Kernels that do not depend on each other start in any order, and those of another thread are reported apart.
    by_name = collections.defaultdict(list)
    for name, ms in launched:
        by_name[name.split("_mosaic")[0]].append(1e3 * ms)
    by_call = {name: np.reshape(times, (REPEATS, -1)).sum(axis=1) for name, times in by_name.items()}
    total = float(np.median(sum(by_call.values())))
    time.sleep(min(0.3, 10 * REPEATS * total / 1e6))  # so that this contender's heat does not slow the next
    return total, {name: float(np.median(times)) for name, times in by_call.items()}


def between_replays(replay: Callable[[], Any]) -> float:
    """The wall time that a graph adds to a queue of them, in µs. The next is queued before one ends."""

    def wall_time(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            result = replay()
        _wait_for(result)
        seconds = time.perf_counter() - started
        time.sleep(min(0.3, 10 * seconds))
        return 1e6 * seconds

    wall_time(2)
    return (wall_time(2 + _REPLAYS) - wall_time(2)) / _REPLAYS


def microseconds(function: Callable[[], Any]) -> float:
    return by_kernel(function)[0]


class NoHopperError(RuntimeError):
    pass


def hopper() -> Any:
    device = jax.devices()[0]
    if getattr(device, "compute_capability", None) != "9.0":
        raise NoHopperError(f"the benchmark needs a Hopper GPU, and JAX found {device.device_kind}")
    return device


def setting() -> str:
    return f"{hopper().device_kind} with JAX {jax.__version__}"


def card() -> dict[str, Any]:
    """Returns the card's name and its ceilings: copy and read in GB/s, and matmul in TFLOP/s."""
    device = hopper()
    data = jax.random.normal(jax.random.key(0), (2**16, 2**12))
    square = jax.random.normal(jax.random.key(1), (8192, 8192), jnp.bfloat16)
    copy = jax.jit(jnp.negative)
    read = jax.jit(lambda x: x.sum(axis=1))
    multiply = jax.jit(lambda x: x @ x.T)
    ceilings = {
        "copy": 2 * data.nbytes / microseconds(lambda: copy(data)) / 1e3,
        "read": data.nbytes / microseconds(lambda: read(data)) / 1e3,
        "matmul": 2 * 8192**3 / microseconds(lambda: multiply(square)) / 1e6,
    }
    return {"device": device.device_kind, "jax": jax.__version__, "ceilings": ceilings}
