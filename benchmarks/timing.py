"""Device time, and the card's ceilings."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

REPEATS = 15


class _AsIfJitted:
    """The profiler jits whatever lacks these attributes, and torch code or a closure over a pool cannot be jitted."""

    lower = trace = NotImplemented

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __call__(self) -> None:
        result = self.function()
        if any(type(x).__module__.startswith("torch") for x in jax.tree.leaves(result)):
            import torch

            torch.cuda.synchronize()
        jax.block_until_ready(result)


def microseconds(function: Callable[[], Any]) -> float:
    """The median over calls of the summed CUPTI times of every kernel that a call launches."""
    time.sleep(0.2)  # so that one contender's heat does not slow the next
    _, milliseconds = profiler.Cupti(finalize=False).measure(_AsIfJitted(function), iterations=REPEATS)()
    return statistics.median(milliseconds) * 1e3


class Ceilings(NamedTuple):
    copy_gb_per_s: float
    read_gb_per_s: float
    matmul_tflop_per_s: float


def ceilings() -> Ceilings:
    data = jax.random.normal(jax.random.key(0), (2**16, 2**12))
    square = jax.random.normal(jax.random.key(1), (8192, 8192), jnp.bfloat16)
    copy, read, multiply = jax.jit(jnp.negative), jax.jit(lambda x: x.sum(axis=1)), jax.jit(lambda x: x @ x.T)
    return Ceilings(
        2 * data.nbytes / microseconds(lambda: copy(data)) / 1e3,
        data.nbytes / microseconds(lambda: read(data)) / 1e3,
        2 * 8192**3 / microseconds(lambda: multiply(square)) / 1e6,
    )
