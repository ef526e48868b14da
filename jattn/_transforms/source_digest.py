"""Tells one state of the library's code from another, for whatever is cached between processes."""

import functools
import hashlib
from pathlib import Path

import jax
import jaxlib

ROOT = Path(__file__).parents[2]
PACKAGES = "jattn", "pallas_kernels", "torch_bridge"


@functools.cache
def digest() -> str:
    sources = b"".join(path.read_bytes() for name in PACKAGES for path in sorted((ROOT / name).rglob("*.py")))
    return f"{jax.__version__} {jaxlib.__version__} {hashlib.sha256(sources).hexdigest()}"
