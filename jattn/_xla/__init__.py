"""The backend of blocked plain JAX. It serves every device and input, with memory linear in length."""

from jattn._traits import Traits
from jattn._xla._append import append
from jattn._xla._attention import attention
from jattn._xla._linear import linear
from jattn._xla._merge import merge
from pallas_kernels.primitive import Target

__all__ = ["append", "attention", "device_obstacle", "input_obstacle", "linear", "merge"]


def device_obstacle(_: Target) -> None:
    return None


def input_obstacle(_: Traits) -> None:
    return None
