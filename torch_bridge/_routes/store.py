"""Keeps the ops' programs between processes, machine code and all, in the user's cache folder.

A *description* says all about a call but its sizes. It has a folder, with a file for each program. Files appear whole
or not at all and never change, so processes need no lock.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax

from jattn._launches.program import Program
from jattn._transforms import source_digest
from torch_bridge._tensors import private

MOST_BYTES = 2**30
_SUFFIX = ".program"
_OF_COMPILERS = "XLA_FLAGS", "CUDA_ROOT", "MOSAIC_GPU_CUDA_ROOT"


def root() -> Path | None:
    """Returns None if the store is turned off, or cannot be trusted: what it holds is run."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("JATTN_CACHE_DIR", os.path.join(cache, "jattn"))
    if not chosen:
        return None
    folder = Path(os.path.expanduser(chosen), f"programs-{os.getuid()}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        _warn(folder, error.strerror)
        return None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        _warn(folder, "it is a link, or other users can write to it")
        return None
    return folder


def load(description: str, known: set[str]) -> Iterator[Program]:
    """Yields the programs but those with a `known` name. A file that is damaged or has just gone counts as none."""
    folder = _folder(description)
    for path in sorted(folder.glob(f"*{_SUFFIX}")) if folder else ():
        with contextlib.suppress(OSError):
            digest, _, data = (b"" if path.stem in known else path.read_bytes()).partition(b"\n")
            if digest.decode(errors="replace") == _digest(data):
                yield pickle.loads(data)
                path.touch()


def save(description: str, program: Program) -> None:
    if (folder := _folder(description)) is None:
        return
    data = pickle.dumps(program)
    try:
        folder.mkdir(0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_digest(data).encode() + b"\n" + data)
        os.replace(file.name, folder / f"{name_of(program)}{_SUFFIX}")
    except (FileNotFoundError, FileExistsError):
        pass  # another process has just made room
    except OSError as error:
        _warn(folder.parent, error.strerror)
    _make_room(folder.parent)


def name_of(program: Program) -> str:
    return _digest(repr(program.lines).encode())


def _folder(description: str) -> Path | None:
    """A program is good only for the very code and compilers that made it."""
    environment = [os.environ.get(name) for name in _OF_COMPILERS]
    settings = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_prng_impl")]
    key = f"{source_digest.digest()} {_assemblers()} {environment} {settings} {description}"
    return (parent := root()) and parent / _digest(key.encode())


@functools.cache
def _assemblers() -> list[tuple[int, int]]:
    """Tells one ptxas from another, without starting it. XLA takes that of JAX's CUDA, or the first on the path."""
    found = filter(None, (shutil.which("ptxas", path=path) for path in (f"{private.cuda_folder}/bin", None)))
    return [(status.st_size, int(status.st_mtime)) for status in map(os.stat, found)]


def _make_room(root: Path) -> None:
    """Deletes the files that have gone unused for the longest. Another process may be doing the same."""
    files = []
    for path in root.glob("*/*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= MOST_BYTES:
            return
        total -= size
        with contextlib.suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # if that has left it empty


def _warn(folder: Path, reason: str | None) -> None:
    advice = "Set JATTN_CACHE_DIR to another folder, or to '' to keep none"
    warnings.warn(f"torch_bridge cannot keep compiled kernels in {folder}: {reason}. {advice}.", stacklevel=1)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
