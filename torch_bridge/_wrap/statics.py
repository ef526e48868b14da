"""Tells the values of a wrapped function's static arguments apart, also where one object has changed."""

import enum
import hashlib
import types
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torch_bridge._tensors import private

_UNCHANGING = type | enum.Enum | types.ModuleType | types.FunctionType | types.BuiltinFunctionType
_PLAIN = frozenset({type(None), bool, int, str, bytes})


def key(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(f"an argument that is not an array is static, and must be hashable: got {leaf!r:.80}") from None
    return state(leaf)


def key_of_structure(tree: Any) -> Hashable:
    """A pytree's nodes may hold static objects too."""
    held: list[Any] = []
    tree.walk(lambda _children, data: held.append(data), lambda leaf: leaf, range(tree.num_leaves))
    return tree, *(state(data) for data in held if data is not None)


def state(value: Any, within: frozenset[int] = frozenset()) -> Hashable:
    """Returns what a value holds now, down through its attributes and items. `within` has the objects around it."""
    kind: Any = type(value)
    if kind in _PLAIN or isinstance(value, _UNCHANGING):
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()  # 0.0 equals -0.0, and NaN not even itself
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, Tensor):
        return _Same(value), private.version(value)
    if id(value) in within:
        return _Same(value)
    within |= {id(value)}
    if isinstance(value, Mapping):
        return kind, *(state(item, within) for item in value.items())
    if isinstance(value, list | tuple):
        return kind, *(state(item, within) for item in value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(state(item, within) for item in value)
    if isinstance(value, types.MethodType):
        return value.__func__, state(value.__self__, within)
    return kind, _itself(value), state(_attributes(value), within)


def _attributes(value: Any) -> dict[str, Any] | None:
    """JAX's own objects, such as arrays, meshes and jitted functions, change only their caches. So do loggers."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib", "logging"):
        return None
    slots = (x for base in kind.__mro__[:-1] for x in vars(base).values() if type(x) is types.MemberDescriptorType)
    return getattr(value, "__dict__", {}) | {slot.__name__: getattr(value, slot.__name__, None) for slot in slots}


def _itself(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return value


class _Same:
    """Equal only for one object, which it keeps alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
