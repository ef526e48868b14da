"""The backend of blocked plain JAX. It serves every device and input, with memory linear in length."""

from jattn._traits import Traits
from jattn._xla._append import append, commit, extract
from jattn._xla._attention import attention
from jattn._xla._attention_gradients import attention_gradients
from jattn._xla._drafts import replay, verify
from jattn._xla._latent_append import latent_append, latent_extract
from jattn._xla._linear import decay_gradient, linear, live_lengths, move_states, scan
from jattn._xla._merge import merge, merge_gradients
from jattn._xla._rows import convert, fit_descales, rotate
from jattn._xla._tabulate import tabulate
from pallas_kernels.core.primitive import Target

__all__ = [
    "append",
    "attention",
    "attention_gradients",
    "commit",
    "convert",
    "decay_gradient",
    "device_obstacle",
    "extract",
    "fit_descales",
    "input_obstacle",
    "latent_append",
    "latent_extract",
    "linear",
    "live_lengths",
    "merge",
    "merge_gradients",
    "move_states",
    "replay",
    "rotate",
    "scan",
    "tabulate",
    "verify",
]


def device_obstacle(_: Target) -> None:
    return None


def input_obstacle(_: Traits) -> None:
    return None
