"""Lets Flax's serialisation save and restore a cache. It knows only the classes that are registered with it."""

import functools
from typing import Any


@functools.cache
def register(kind: type) -> None:
    """A cache calls this when it is made, so that `import jattn` does not load Flax."""
    try:
        from flax import serialization
    except ImportError:
        return
    serialization.register_serialization_state(kind, lambda cache: dict(vars(cache)), _restored, override=True)


def _restored(target: Any, state: dict[str, Any]) -> Any:
    """The state says all: a layout or a scale that was taken from the target would misread the pages."""
    if state.keys() != vars(target).keys():
        raise ValueError(f"the state of a {type(target).__name__} must have {list(vars(target))}, got {list(state)}")
    cache = object.__new__(type(target))
    vars(cache).update(state)
    return cache
