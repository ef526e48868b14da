"""The bridge's settings, and the one of JAX's that it needs."""

import os
import threading
import warnings
from typing import Any, NamedTuple

import jax

from jattn._inputs import arguments
from torch_bridge._tensors import private

_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


class Settings(NamedTuple):
    strict: bool = False
    bucketing: bool = True
    direct_launch: bool = True
    recording: Any = None  # is told of each kind of call, inside `precompile`


current = Settings()
_open_blocks: list["configure"] = []
_changing = threading.Lock()


class configure:
    """Changes settings from now on or, as a context manager, until the block ends. None leaves one as it is.

    Settings hold for all threads, because autograd runs backward passes on its own.

    Args:
        strict: Whether to refuse a tensor that the bridge would have to copy. It then pads none.
        bucketing: Whether many sizes share one program. Without it each size is compiled.
        direct_launch: Whether to launch kernels on torch's stream. Without it every call goes through DLPack.
    """

    def __init__(
        self, *, strict: bool | None = None, bucketing: bool | None = None, direct_launch: bool | None = None
    ) -> None:
        given = {"strict": strict, "bucketing": bucketing, "direct_launch": direct_launch}.items()
        self._changes = {name: arguments.switch(name, value) for name, value in given if value is not None}
        with _changing:
            self._apply()

    def __enter__(self) -> None:
        with _changing:
            _open_blocks.append(self)

    def __exit__(self, *_: object) -> None:
        """Blocks of several threads may end in any order, so those that began later are applied again."""
        global current
        with _changing:
            place = _open_blocks.index(self)
            del _open_blocks[place]
            current = self._earlier
            for later in _open_blocks[place:]:
                later._apply()

    def _apply(self) -> None:
        global current
        self._earlier = current
        current = current._replace(**self._changes)


def recording(calls: Any) -> configure:
    """Returns a block within which `calls.add` is told of each new kind of call and its tensors."""
    block = configure()
    with _changing:
        block._changes = {"recording": calls}
        block._apply()
    return block


def leave_memory_to_torch() -> None:
    """JAX takes 75% of each GPU unless it is told otherwise before it starts."""
    if any(name in os.environ for name in _MEMORY_VARIABLES):
        return
    if not private.jax_has_started():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    elif jax.default_backend() == "gpu":
        warnings.warn(
            "JAX was used before torch_bridge was imported, and may hold 75% of the GPU's memory: import torch_bridge "
            "first, or set XLA_PYTHON_CLIENT_PREALLOCATE=false",
            stacklevel=3,
        )
