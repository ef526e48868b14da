"""Spares a drop-in with many arguments their translation, on a call that is like an earlier one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._ops import shortcut
from torch_bridge._ops.functions import Caller
from torch_bridge._ops.plan import Tensors
from torch_bridge._tensors import private

type Views = dict[str, Callable[[Tensor], Tensor]]


class Call(NamedTuple):
    """The op that a drop-in is to run, and its arguments. It records no gradient."""

    caller: Caller
    q: Tensor
    keywords: dict[str, Any]
    into: Tensors
    views: Views  # of q and of the buffers, where the op takes them in other shapes
    finish: Callable[[Tensors], Any]  # to the drop-in's results, from the buffers and the op's other outputs
    unread: Any  # an argument that has no effect

    def for_op(self) -> tuple[tuple[Tensor], dict[str, Any], Tensors]:
        views = self.views
        q = self.q
        into = {name: views[name](x) if name in views else x for name, x in self.into.items()}
        return (views["q"](q) if "q" in views else q,), self.keywords, into


def repeating[**P](translate: Callable[P, Call]) -> Callable[P, Any]:
    """Returns a function that makes the call. `translate` must have no effects, and a repeat reuses its functions."""
    shortcuts = shortcut.Shortcuts()

    @functools.wraps(translate)
    def function(*arguments: P.args, **keywords: P.kwargs) -> Any:
        key, given = (None, []) if torch.compiler.is_compiling() else shortcut.scan(arguments, keywords, {})
        repeat = None if key is None else shortcuts.find((key, given[0].shape), given)
        if repeat is not None and (made := repeat(given)) is not None:
            return made
        call = translate(*arguments, **keywords)
        made = call.finish(call.caller(*call.for_op()) | call.into)
        if key is not None and (repeat := _repeat(call, given)) is not None:
            shortcuts.add((key, given[0].shape), list(map(private.guard, given)), repeat)
        return made

    return function


def _repeat(call: Call, given: list[Tensor]) -> shortcut.Repeat | None:
    """None unless the op takes just the given tensors. One that it does not take may have been read as a number."""
    key, viewed = shortcut.scan(*call.for_op())
    if key is None or (inner := call.caller.shortcuts.find(key, viewed)) is None:
        return None
    taken = shortcut.scan((call.q,), call.keywords, call.into)[1]
    places = {id(x): i for i, x in enumerate(given)}
    if not places.keys() >= set(map(id, taken)) or len(given) != len(taken) + isinstance(call.unread, Tensor):
        return None
    order = [places[id(x)] for x in taken]
    finish = call.finish
    named = {"q": 0} | {name: i for i, name in enumerate(call.into, len(taken) - len(call.into))}
    views = [(named[name], view) for name, view in call.views.items() if name in named]
    buffers = [(name, order[named[name]]) for name in call.into if name in call.views]
    twins = [(i, places[id(x)]) for i, x in enumerate(given) if places[id(x)] != i]

    def repeat(given: list[Tensor]) -> Any:
        for i, j in twins:  # which of two that were one tensor went where is not known
            if given[i] is not given[j]:
                return None
        tensors = [given[i] for i in order]
        for i, view in views:
            tensors[i] = view(tensors[i])
        made = inner(tensors)
        for name, i in buffers:
            made[name] = given[i]
        return finish(made)

    return repeat
