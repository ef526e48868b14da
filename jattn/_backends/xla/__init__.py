"""The backend of blocked plain JAX. It serves every device and input, with memory linear in length."""

from jattn._backends.traits import Traits
from jattn._backends.xla.append import append, commit, extract
from jattn._backends.xla.attention import attention
from jattn._backends.xla.attention_gradients import attention_gradients
from jattn._backends.xla.drafts import replay, verify
from jattn._backends.xla.latent_append import latent_append, latent_extract
from jattn._backends.xla.linear import decay_gradient, linear, live_lengths, move_states, scan
from jattn._backends.xla.merge import merge, merge_gradients
from jattn._backends.xla.rows import convert, fit_descales, rotate
from jattn._backends.xla.tabulate import tabulate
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
