"""Keeps JAX from changing which GPU is the current one, and from opening those of other processes.

Starting JAX, and each of its calls that reaches the driver, leaves a context of its own choice current on the thread.
CUDA's runtime, and so torch, takes the current device from that.
"""

import ctypes
import functools
import os
from collections.abc import Callable

import jax
import torch

from torch_bridge._tensors import driver, private

_VISIBLE = "jax_cuda_visible_devices"


def keeping_context[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a function that may call JAX."""

    @functools.wraps(function)
    def kept(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if (library := driver.library()) is None:
            return function(*arguments, **keywords)
        context = ctypes.c_void_p()
        library.cuCtxGetCurrent(ctypes.byref(context))  # before CUDA has started this fails, and there is none
        try:
            if not private.jax_has_started():
                _choose_gpus()
            return function(*arguments, **keywords)
        finally:
            library.cuCtxSetCurrent(context)

    return kept


def obey_visible_devices() -> None:
    """JAX has the setting, but does not read it from the environment."""
    if (visible := os.environ.get(_VISIBLE.upper())) is not None and jax.config.values[_VISIBLE] == "all":
        jax.config.update(_VISIBLE, visible)


def _choose_gpus() -> None:
    """JAX cannot add a GPU once it has started, so only a process that shares its machine gives up any."""
    obey_visible_devices()
    rank = os.environ.get("LOCAL_RANK", "")
    is_chosen = _VISIBLE.upper() in os.environ or jax.config.values[_VISIBLE] != "all"
    if is_chosen or not rank.isdigit() or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        return
    if (count := torch.cuda.device_count()) > 1:
        in_use = [i for i in range(count) if i == int(rank) % count or private.torch_has_opened(i)]
        jax.config.update(_VISIBLE, ",".join(map(str, in_use)))
