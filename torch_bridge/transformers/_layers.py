"""Makes subclasses of transformers' layers that run the layer's own code on jattn's functions.

transformers has no registry for those functions: a layer finds them among its module's globals. So a subclass gets a
copy of `forward` with other globals, and the module, like every other model, stays as it is.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.nn import Module

from torch_bridge.transformers import _recurrent, _sparse
from torch_bridge.transformers._recurrent import REPLACEMENTS

_LIGHTNING = "MiniMaxLightningAttention"


def names_used_by(function: Any) -> dict[str, Any]:
    """Returns the globals that a function reads, itself or through others of its module that jattn does not replace."""
    found: dict[str, Any] = {}
    pending = [inspect.unwrap(function)]
    while pending:
        own = pending.pop()
        for name in _names_in(own.__code__) if inspect.isfunction(own) else ():
            if name in own.__globals__ and name not in found:
                found[name] = _plain(own.__globals__[name])
                if name not in REPLACEMENTS and _is_helper(found[name], own.__globals__):
                    pending.append(inspect.unwrap(found[name]))
    return found


def kinds_of(layer: type[Any]) -> tuple[str, ...]:
    """Returns what a class of layers computes, of the things that jattn has a replacement for."""
    if layer.__name__ == _LIGHTNING and layer.__module__.startswith("transformers."):
        return (_recurrent.LIGHTNING,)
    kinds = (REPLACEMENTS[name].kind for name in names_used_by(layer.forward) if name in REPLACEMENTS)
    return tuple(sorted({kind for kind in kinds if kind is not None}, key=lambda kind: kind != _recurrent.CONVOLUTION))


def obstacle(layer: type[Any]) -> str | None:
    """Says why a layer of some `kinds_of` cannot be served."""
    for name, function in names_used_by(layer.forward).items():
        if name not in REPLACEMENTS or REPLACEMENTS[name].kind is None:
            continue
        if function is None or not inspect.unwrap(function).__module__.startswith("transformers."):
            return f"its {name} is not transformers' own"
        known = inspect.signature(REPLACEMENTS[name].function).parameters
        for parameter in inspect.signature(function).parameters.values():
            if parameter.name not in known and parameter.kind is not parameter.VAR_KEYWORD:
                return f"jattn does not know what {parameter.name!r} does in its {name}"
    return None


def served_base(layer: type[Any]) -> Any:
    """Returns the class that a layer had before it was served."""
    return vars(layer).get("_served_from", layer)


@functools.cache
def sparse_change(layer: Any) -> _sparse.Change | None:
    return _sparse.change_of(layer, _on_replacements)


@functools.cache
def served_class(layer: Any) -> type[Any]:
    """It keeps the name, by which transformers and its tools know a layer."""
    if (change := sparse_change(layer)) is not None:
        members = change.members
    elif layer.__name__ == _LIGHTNING:
        members = {"forward": _recurrent.lightning_forward}
    else:
        members = {"forward": _on_replacements(layer.forward, {name: x.function for name, x in REPLACEMENTS.items()})}

    def __reduce_ex__(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank, (layer,), self.__getstate__()

    own = {"__reduce_ex__": __reduce_ex__, "__module__": layer.__module__, "_served_from": layer}
    return type(layer.__name__, (layer,), members | own)


def _blank(layer: type) -> Any:
    """Pickles name this function."""
    return object.__new__(served_class(layer))


def _on_replacements(forward: Callable[..., Any], replacements: dict[str, Any]) -> Callable[..., Any]:
    original = inspect.unwrap(forward).__globals__
    # With the module's name, torch.compile would look these globals up there.
    changed = {name: value for name, value in original.items() if name != "__name__"}
    for name, value in names_used_by(forward).items():
        if name in replacements:
            changed[name] = replacements[name]
        elif _is_helper(value, original):
            changed[name] = _with_globals(value, changed)
    return _with_globals(forward, changed)


def _with_globals(function: Any, changed: dict[str, Any]) -> Callable[..., Any]:
    """Copies a function, and the decorators around it, each of which holds the next in its closure."""
    inner = getattr(function, "__wrapped__", None)
    closure = function.__closure__
    if inner is not None:
        copy = _with_globals(inner, changed)
        closure = tuple(CellType(copy) if cell == CellType(inner) else cell for cell in closure)
    own_globals = changed if inner is None else function.__globals__
    made = FunctionType(function.__code__.replace(), own_globals, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(made, function)
    if inner is None:
        del made.__wrapped__  # type: ignore[attr-defined]
    else:
        made.__wrapped__ = copy  # type: ignore[attr-defined]
    return made


def _plain(value: Any) -> Any:
    """Where the package `kernels` is installed, it has put a function into a module, whose `forward` calls it."""
    if isinstance(value, Module) and hasattr(value, "kernel_layer_name"):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


def _is_helper(value: Any, own_globals: dict[str, Any]) -> bool:
    return inspect.isfunction(value) and getattr(inspect.unwrap(value), "__globals__", None) is own_globals


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
