"""Chooses a family of implementations for each op when its call is compiled, which is when its device is known."""

import functools
import os
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import jax

from jattn._backends import hopper, mma, portable, xla
from jattn._backends.family import BackendName, Call, Family
from jattn._transforms import folding, sharding, source_digest
from pallas_kernels.core import primitive, sizes
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import like

FAMILIES = hopper.FAMILY, mma.FAMILY, portable.FAMILY, xla.FAMILY  # fastest first
BACKENDS = tuple(dict.fromkeys(name for family in FAMILIES for name in family.backends))
_MAY_GIVE_WAY = frozenset({"latent_attention_gradients"})  # where the forward pass has kernels and this has none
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
    if backend is not None and (not isinstance(backend, str) or backend not in BACKENDS):
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def choose(call: Call, target: Target | None, backend: BackendName | None = None) -> tuple[Family, str | None]:
    """Returns the fastest family that can serve a call, and why the one before it cannot.

    A named backend raises instead of giving way. But an op that none of its families has runs on XLA.
    """
    obstacle = None
    for family in FAMILIES:
        is_named = backend is None or backend in family.backends
        if call.op not in family.ops or not (is_named or family is xla.FAMILY):
            continue
        if obstacle is not None and not is_named:
            raise ValueError(f"backend={backend!r} {obstacle}")
        if (own := family.obstacle(call, target)) is None:
            return family, obstacle
        obstacle = None if call.op in _MAY_GIVE_WAY else own
    raise AssertionError(f"XLA has no op {call.op!r}")


def run(op: str, operands: tuple[Any, ...], result_types: Any, *, backend: BackendName | None) -> Any:
    """Returns the op's results, which have the `result_types`."""
    choose(Call(op, operands), None, backend)  # so that inputs which do not suit a named backend raise while tracing
    types = jax.tree.map(like, result_types)  # without the arrays, which the closure would keep alive

    def compile_for(target: Target, operands: tuple[Any, ...]) -> Any:
        # In an export for GPUs that are not attached, a caller who names the backend answers for the device.
        is_vouched_for = backend is not None and target == Target("cuda")
        family, obstacle = choose(Call(op, operands, types), None if is_vouched_for else target, backend)
        if obstacle is not None and family is xla.FAMILY and target.platform in ("cuda", "rocm"):
            _warn_once(obstacle)
        if family is xla.FAMILY and any(sizes.varies(*x.shape) for x in jax.tree.leaves((operands, types))):
            raise sizes.NeedsConstants(f"{op} runs on XLA")
        return family.run(op, target, operands)

    layout = sharding.layout_of(op, operands, result_types, backend)
    fold = functools.partial(folding.fold, op, functools.partial(run, backend=backend))
    return primitive.call(op, compile_for, operands, result_types, layout, fold)


def _warn_once(obstacle: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        warn_of_fallback(f"jattn is using the slower backend 'xla': backend 'mosaic' {obstacle}", "backend='xla'")
