"""Keeps the ops' launch lists between processes, in the folder of JAX's compilation cache if the user has named one.

That spares tracing and lowering. Mosaic's entry point has no cache, so each process compiles a list's kernels again.
"""

import base64
import contextlib
import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax

from jattn._transforms import source_digest
from torch_bridge._routes.launch_list import Buffer, LaunchList, Step


def path_for(description: str) -> Path | None:
    """A launch list is good only for the very code that made it."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in str(folder) or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, "jattn", hashlib.sha256(f"{source_digest.digest()} {description}".encode()).hexdigest())


def load(path: Path | None) -> LaunchList | None:
    """A file that is missing or damaged counts as none."""
    with contextlib.suppress(OSError):
        digest, _, text = (b"" if path is None else path.read_bytes()).partition(b"\n")
        if digest == _digest(text):
            operands, steps, results = json.loads(text)
            return LaunchList(operands, tuple(_step(*step) for step in steps), _buffers(results))
    return None


def save(path: Path | None, launches: LaunchList) -> None:
    if path is None:
        return
    text = json.dumps(launches, default=lambda module: base64.b64encode(module).decode()).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(text) + b"\n" + text)
        os.replace(file.name, path)  # other processes see all of it or nothing
    except OSError as error:
        warnings.warn(f"torch_bridge cannot write to the compilation cache: {error.strerror}", stacklevel=1)


def _step(kind: str, buffers: Any, setting: Any) -> Step:
    return Step(kind, _buffers(buffers), base64.b64decode(setting) if kind == "launch" else setting and tuple(setting))


def _buffers(stored: Any) -> tuple[Buffer, ...]:
    return tuple(Buffer(block, tuple(shape), dtype) for block, shape, dtype in stored)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
