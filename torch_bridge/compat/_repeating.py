"""Spares a drop-in with many arguments their translation, on a call that is like an earlier one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge import _shortcut
from torch_bridge._functions import Caller
from torch_bridge._runner import Tensors


class Call(NamedTuple):
    """What a drop-in is to do. It records no gradient."""

    caller: Caller
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    into: Tensors
    finish: Callable[[Tensors], Any]  # from the op's outputs to the drop-in's results
    unread: Any  # an argument that has no effect


def repeating[**P](translate: Callable[P, Call]) -> Callable[P, Any]:
    """Returns a function that makes the call. `translate` must have no effects, and a repeat reuses its `finish`."""
    shortcuts = _shortcut.Shortcuts()

    @functools.wraps(translate)
    def function(*arguments: P.args, **keywords: P.kwargs) -> Any:
        key, given = (None, []) if torch.compiler.is_compiling() else _shortcut.scan(arguments, keywords, False)
        if key is not None and (repeat := shortcuts.find(key, given)) is not None and (made := repeat(given, None)):
            return made
        call = translate(*arguments, **keywords)
        made = call.finish(call.caller(call.arguments, call.keywords, call.into))
        if key is not None and (repeat := _repeat(call, given)) is not None:
            shortcuts.add(key, given, repeat)
        return made

    return function


def _repeat(call: Call, given: list[Tensor]) -> Any:
    """None unless the op takes just the given tensors. One that it does not take may have been read as a number."""
    key, taken = _shortcut.scan(call.arguments, call.keywords, False)
    places = {id(x): i for i, x in enumerate(given)}
    used = {*map(id, taken), *map(id, call.into.values())}
    if (
        key is None
        or not used <= places.keys()
        or len(given) != len(taken) + len(call.into) + isinstance(call.unread, Tensor)
    ):
        return None
    if (inner := call.caller.shortcuts.find(key, taken)) is None:
        return None
    order, finish = [places[id(x)] for x in taken], call.finish
    into = [(name, places[id(x)]) for name, x in call.into.items()]
    twins = [(i, places[id(x)]) for i, x in enumerate(given) if places[id(x)] != i]

    def repeat(tensors: list[Tensor], _: None) -> Any:
        for i, j in twins:  # which of two that were one tensor went where is not known
            if tensors[i] is not tensors[j]:
                return None
        return finish(inner([tensors[i] for i in order], {name: tensors[i] for name, i in into} if into else None))

    return repeat
