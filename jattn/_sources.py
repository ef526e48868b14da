"""Tells one state of the library's code from another, for whatever is cached between processes."""

import functools
import hashlib
from pathlib import Path

import jax
import jaxlib

PACKAGES = "jattn", "pallas_kernels", "torch_bridge"


@functools.cache
def digest() -> str:
    root = Path(__file__).parents[1]
    sources = b"".join(path.read_bytes() for name in PACKAGES for path in sorted((root / name).rglob("*.py")))
    return f"{jax.__version__} {jaxlib.__version__} {hashlib.sha256(sources).hexdigest()}"
