"""Every name that this package takes from JAX's private modules."""

from contextlib import AbstractContextManager
from typing import Any

from jax._src import config


def interpreting() -> bool:
    """Whether the caller is inside `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def unchecked_varying_axes() -> AbstractContextManager[Any]:
    """Turns off `shard_map`'s type check, which kernel bodies and refs do not pass."""
    return config._check_vma(False)
