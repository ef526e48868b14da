"""The host time of a call from PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

type Call = Callable[[], Any]


def host_microseconds(call: Call) -> float:
    """The median over 7 bursts of 200 calls, after one to warm up. The kernels are too short to make the host wait."""
    bursts = []
    for _ in range(8):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(200):
            call()
        bursts.append((time.perf_counter() - started) / 200 * 1e6)
    return statistics.median(bursts[1:])
