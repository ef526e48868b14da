"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels.

Each form of a call gets a function that recognises it and passes its tensors on:

    def repeat(arguments, keywords, into):
        value0, value1, value2, = arguments
        value3, = keywords.values()
        if value3 is not constant0: return None
        if not (are_alike(value0, value1, value2) and ...): return None
        return prepared([value0, value1, value2])
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jattn._cache import CODINGS
from jattn._inputs import checks
from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops import runner
from torch_bridge._ops.plan import Tensors
from torch_bridge._ops.runner import PLAIN_TENSORS, Prepared
from torch_bridge._schema.roles import Window
from torch_bridge._schema.slots import Slots, filled
from torch_bridge._tensors import private, settings
from torch_bridge._tensors.bounded import remember

_UNIQUE = frozenset({bool, type(None), torch.dtype})
_COMPARED = frozenset({int, float, np.float64, str})
_FIELDS = {PagedKVCache: ("k", "v", *CODINGS, "layout"), LatentCache: ("kv", "scale", "rope_dim")}
_MOST_FORMS = 128  # with the same keywords, which are tried in turn

type Repeat = Callable[[tuple[Any, ...], dict[str, Any], Tensors | None], Any]
"""Returns None, and does nothing, for a call of another form."""


class Shortcuts:
    """Has repeats, the latest first, under keys that start with the number of positional arguments and the keywords."""

    def __init__(self) -> None:
        self.repeats: dict[tuple[Any, ...], list[Repeat]] = {}

    def add(self, key: tuple[Any, ...], repeat: Repeat) -> None:
        remember(self.repeats, key, [repeat, *self.repeats.get(key, ())][:_MOST_FORMS], runner.MOST_KINDS)


class Form:
    """Takes a call apart, as lines of Python that do the same to another and return None where it differs."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], into: Tensors | None) -> None:
        self.is_plain = not private.takes_no_plain_calls()
        self._lines: list[str] = []
        self._names: dict[str, Any] = {}
        self._tensors: list[tuple[str, Tensor]] = []
        self._values = 0
        self._unpack("arguments", arguments)
        self._unpack("keywords.values()", keywords.values())
        self._require("into is None" if into is None else f"into is not None and [*into] == {[*into]}")
        if into:
            self._unpack("into.values()", into.values())

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._tensors]

    def refuse_expanded(self, tensor: Tensor) -> None:
        for name in (name for name, own in self._tensors if own is tensor):
            self._require(f"0 not in {name}.stride()")

    def repeat(self, run: Callable[[list[Tensor]], Any], *, any_size: bool) -> Repeat:
        """Returns a function that gives `run` the tensors of a call like this one, if it is made in the same modes."""
        self._require(f"{self._constant(settings)}.current == {self._constant(settings.current)}")
        questions = [private.takes_no_plain_calls, checks.mode, private.is_deterministic, torch.is_grad_enabled]
        if self.tensors[0].dtype == torch.float32:
            questions.append(private.allows_tf32)
        for question in questions:
            self._require(f"{self._constant(question)}() == {self._constant(question())}")
        tensors = ", ".join(name for name, _ in self._tensors)
        self._require(f"{self._constant(private.guard(self.tensors, any_size=any_size))}({tensors})")
        lines = "def repeat(arguments, keywords, into):", *self._lines, f"return {self._constant(run)}([{tensors}])"
        exec(_compiled("\n    ".join(lines)), self._names)
        return self._names.pop("repeat")

    def _unpack(self, source: str, values: Any) -> None:
        names = [f"value{self._values + i}" for i in range(len(values))]
        self._values += len(names)
        if names:
            self._lines.append(f"{', '.join(names)}, = {source}")
        for name, value in zip(names, values, strict=True):
            self._take(name, value)

    def _take(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind in _UNIQUE:
            self._require(f"{name} is {self._constant(value)}")
            return
        self._require(f"type({name}) is {self._constant(kind)}")
        if kind in PLAIN_TENSORS:
            self._tensors.append((name, value))
        elif kind in _COMPARED:
            self._require(f"{name} == {self._constant(value)}")
        elif kind is tuple and not any(isinstance(x, Tensor) and x.ndim for x in value):  # as in a window
            self._require(f"len({name}) == {len(value)}")
            self._unpack(name, value)
        elif kind in _FIELDS:
            fields = _FIELDS[kind]
            self._unpack(", ".join(f"{name}.{x}" for x in fields), [getattr(value, x) for x in fields])
        else:
            self.is_plain = False

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._names)}"
        self._names[name] = value
        return name

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")


def on_tensors(
    prepared: Prepared, tensors: list[Tensor], slots: Slots, into: Tensors, given: dict[str, Any]
) -> Prepared | None:
    """Returns the call as a function of a form's tensors, if its slots are those in order, and numbers."""
    if type(window := given.get("window")) is tuple:
        given = given | dict(zip(Window.SIDES, window, strict=True))
    numbers = {slot: given[slot] for slot in slots.tensors if type(given.get(slot)) in (int, float)}
    taken = [x for slot, x in slots.tensors.items() if slot not in numbers]
    device = slots.first.device
    if list(map(id, tensors)) != [id(x) for x in (*taken, *into.values())]:
        return None
    constants = [
        (i, float(numbers[slot]) if x.is_floating_point() else numbers[slot])
        for i, (slot, x) in enumerate(slots.tensors.items())
        if slot in numbers
    ]

    def with_numbers(tensors: list[Tensor]) -> Tensors:
        for i, number in constants:
            tensors.insert(i, filled(number, device))
        return prepared(tensors)

    return with_numbers if constants else prepared


@functools.lru_cache(runner.MOST_KINDS)
def _compiled(source: str) -> CodeType:
    """Calls that differ only in their constants share their code."""
    return compile(source, "<a repeated call>", "exec")
