"""Spares a drop-in with many arguments their translation, on a call that is like an earlier one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._ops import shortcut
from torch_bridge._ops.functions import Caller
from torch_bridge._ops.plan import Tensors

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
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            key = len(arguments), *keywords, getattr(arguments[0] if arguments else keywords.get("q"), "shape", None)
            for repeat in shortcuts.repeats.get(key, ()):
                if (made := repeat(arguments, keywords, None)) is not None:
                    return made
        call = translate(*arguments, **keywords)
        made = call.finish(call.caller(*call.for_op()) | call.into)
        form = shortcut.Form(arguments, keywords, None) if is_eager else None
        if form is not None and form.is_plain and (run := _on_tensors(call, form.tensors)) is not None:
            shortcuts.add(key, form.repeat(run, any_size=False))
        return made

    return function


def _on_tensors(call: Call, given: list[Tensor]) -> Callable[[list[Tensor]], Any] | None:
    """None unless the op takes just the given tensors. One that it does not take may have been read as a number."""
    viewed = call.for_op()
    if (inner := call.caller.on_tensors(shortcut.Form(*viewed), *viewed)) is None:
        return None
    taken = shortcut.Form((call.q,), call.keywords, call.into).tensors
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
