"""Checks and times jattn's ops and gradients on this machine. Paste what it prints into a bug report."""

import argparse
import importlib.metadata
import itertools
import platform
import re
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import jattn
from jattn._backends import dispatch, hopper, xla
from jattn._backends.family import BackendName, Call
from jattn._demo import core, hybrid
from jattn._demo.case import DTYPE, Case, Sizes
from jattn._softmax.options import Options
from pallas_kernels.core.target import SHARED_BYTES, Target

_MOST_ERROR = 1e-2


def _describe(target: Target) -> str:
    """Returns the versions and the card, which decide what the kernels are."""
    device = jax.devices()[0]
    packages = (own for own in importlib.metadata.distributions() if re.fullmatch(r"jax(lib|.cuda.*)?", own.name))
    versions = ", ".join(sorted({f"{own.name} {own.version}" for own in packages}))
    lines = [
        f"jattn:   {jattn.__version__} on Python {platform.python_version()}, {platform.platform()}",
        f"JAX:     {versions}, {' '.join(device.client.platform_version.split())}",
        f"device:  {target}",
    ]
    if target.capability in SHARED_BYTES:
        lines[-1] += f", {target.multiprocessors} multiprocessors, {target.shared_bytes >> 10} KB of shared memory"
    return "\n".join(lines)


def _choose(target: Target, dim: int, asked: BackendName | None) -> tuple[BackendName, str]:
    """Returns the backend that attention in bfloat16 gets, and why."""
    q = jnp.zeros((1, 1, 1, dim), DTYPE)
    family, obstacle = dispatch.choose(Call("attention", (Options().dense(q, q, q),)), target, asked)
    if asked is not None:
        return asked, "as asked"
    if family is xla.FAMILY:
        return "xla", f"because backend 'mosaic' {obstacle}"
    return family.backends[-1], f"with the kernels on {'wgmma and TMA' if family is hopper.FAMILY else 'mma.sync'}"


def _passes(case: Case) -> bool:
    """Prints a row. Its name comes first, so that the output shows where a crash was."""
    print(f"{case.name:<30}{case.size:<25}", end="", flush=True)
    error, seconds = case.measure()
    print(f"{error:>9.1e}{seconds * 1e3:>10.3f} ms", flush=True)
    return error < _MOST_ERROR


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m jattn", description=__doc__)
    parser.add_argument("--backend", choices=dispatch.BACKENDS, help="default: the fastest for the device")
    asked = parser.parse_args(arguments).backend
    device = jax.devices()[0]
    target = Target.of("cuda" if hasattr(device, "compute_capability") else device.platform, [device])
    batch, length, heads, dim = (2, 512, 8, 64) if target.platform == "cpu" else (4, 4096, 32, 128)
    print(_describe(target))
    try:
        backend, reason = _choose(target, dim, asked)
    except ValueError as error:
        parser.error(str(error))
    print(f"backend: {backend}, {reason}")
    print(f"inputs:  bfloat16, {heads} heads on {heads // 4}, head dim {dim}\n")
    print(f"{'op':<30}{'call':<25}{'error':>9}{'time':>13}")
    sizes = Sizes(batch, length, heads, dim, backend)
    verdicts = list(map(_passes, itertools.chain(core.cases(sizes), core.gradient_cases(sizes), hybrid.cases(sizes))))
    print(
        "\nErrors are relative to float64, of which rounding to bfloat16 alone is about 2e-03. Times include dispatch."
    )
    if not all(verdicts):
        print(f"FAILED: an error is not below {_MOST_ERROR}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
