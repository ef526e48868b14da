"""Chooses a backend when a call is compiled, which is when its device is known.

A backend is a module with a function for each op, and two that say why it cannot serve a call.
"""

import os
import sysconfig
import warnings
from pathlib import Path
from typing import Any, Literal

import jax

from jattn._backends import mosaic, xla
from jattn._backends.traits import Traits
from jattn._transforms import sharding, source_digest
from pallas_kernels.core import primitive
from pallas_kernels.core.primitive import Target

type BackendName = Literal["mosaic", "xla"]
type Op = Literal[
    "attention",
    "attention_gradients",
    "append",
    "extract",
    "latent_append",
    "latent_extract",
    "commit",
    "rotate",
    "convert",
    "fit_descales",
    "tabulate",
    "verify",
    "replay",
    "merge",
    "merge_gradients",
    "linear",
    "scan",
    "decay_gradient",
    "move_states",
    "live_lengths",
]

_BACKENDS: dict[str, Any] = {"mosaic": mosaic, "xla": xla}  # fastest first; the last serves everything
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A call on a GPU cannot use the kernels. It is given once for each reason."""


def warn_of_fallback(cause: str, switch: str) -> None:
    """The warning points at the innermost line that is in no library, since the user can change only that."""
    own = (source_digest.ROOT / package for package in source_digest.PACKAGES)
    installed = Path(jax.__file__).parents[1], *map(sysconfig.get_path, ("stdlib", "purelib"))
    message = (
        f"{cause}. Results are the same. To accept that, pass {switch} where you can, or else call "
        "warnings.simplefilter('ignore', jattn.FallbackWarning)."
    )
    folders = tuple(f"{folder}{os.sep}" for folder in (*own, *installed))
    warnings.warn(message, FallbackWarning, stacklevel=2, skip_file_prefixes=folders)


def require_known(backend: BackendName | None) -> None:
    if backend is not None and (not isinstance(backend, str) or backend not in _BACKENDS):
        raise ValueError(f"backend must be None, {' or '.join(map(repr, _BACKENDS))}, got {backend!r}")


def choose(target: Target, traits: Traits) -> tuple[str, str | None]:
    """The fastest backend that can serve, and why the one before it cannot."""
    reason = None
    for name, backend in _BACKENDS.items():
        obstacle = backend.device_obstacle(target) or backend.input_obstacle(traits)
        if obstacle is None:
            return name, reason
        reason = f"backend {name!r} {obstacle}"
    raise AssertionError(reason)


def run(op: Op, operands: Any, result_types: Any, *, backend: BackendName | None, traits: Traits) -> Any:
    if backend is not None and (obstacle := _BACKENDS[backend].input_obstacle(traits)):
        raise ValueError(f"backend={backend!r} {obstacle}")

    def compile_for(target: Target, operands: Any) -> Any:
        name: str | None = backend
        if name is None:
            name, reason = choose(target, traits)
            if reason and target.platform in ("cuda", "rocm") and reason not in _warned:
                _warned.add(reason)
                warn_of_fallback(f"jattn is using the slower backend {name!r}: {reason}", f"backend={name!r}")
        elif target == Target("cuda"):
            pass  # an export for GPUs that are not attached: the caller has named the backend that they run
        elif obstacle := _BACKENDS[name].device_obstacle(target):
            raise ValueError(f"backend={name!r} {obstacle}")
        return getattr(_BACKENDS[name], op)(target, *operands)

    return primitive.call(
        op, compile_for, operands, result_types, sharding.layout_of(op, operands, result_types, backend)
    )
