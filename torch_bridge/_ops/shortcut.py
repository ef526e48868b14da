"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops import runner
from torch_bridge._ops.runner import PLAIN_TENSORS, Runner, Tensors
from torch_bridge._schema.roles import Window, cache_slots
from torch_bridge._schema.slots import Slots, filled
from torch_bridge._tensors import private
from torch_bridge._tensors.operands import GPU_ALIGNMENT, place

_STATIC = frozenset({bool, int, float, np.float64, str, type(None), torch.dtype})
_SIDES = frozenset({int, type(None)})
_MOST_FORMS = 16  # under one key, which are tried in turn

type Repeat = Callable[[list[Tensor]], Any]


def scan(arguments: tuple[Any, ...], keywords: dict[str, Any], into: Tensors | None) -> tuple[Any, list[Tensor]]:
    """Returns all but the tensors that decides how a call runs, and those. The first is None unless it is plain."""
    key: list[Any] = [runner.modes(), into is None and torch.is_grad_enabled(), *keywords]
    tensors: list[Tensor] = []
    for value in (*arguments, *keywords.values()):
        if (kind := type(value)) in PLAIN_TENSORS:
            tensors.append(value)
        elif kind in _STATIC or (kind is tuple and _SIDES.issuperset(map(type, value))):
            key.append(value)
        elif kind is PagedKVCache or kind is LatentCache:
            leaves = cache_slots(value)
            tensors += leaves.values()
            key += value.layout if kind is PagedKVCache else value.rope_dim, *leaves
        else:
            return None, tensors
        key.append(kind)
    if not tensors or private.is_intercepted() or private.autocast_is_on() or private.is_in_forward_mode():
        return None, tensors
    key.append(tensors[0].shape)
    if into:
        key += into
        tensors += into.values()
    return tuple(key), tensors


class _Form(NamedTuple):
    """Calls whose tensors have the same types, shapes and strides. Those in other places have other repeats."""

    guards: list[Callable[[Tensor], bool]]
    strided: list[bool]
    repeats: dict[Any, Repeat]

    def places(self, tensors: list[Tensor]) -> Any:
        pairs = zip(tensors, self.strided)  # noqa: B905
        return tuple([(strided or x.data_ptr() % GPU_ALIGNMENT) and place(x) for x, strided in pairs])


class Shortcuts:
    def __init__(self) -> None:
        self._forms: dict[Any, list[_Form]] = {}
        self._count = 0

    def find(self, key: Any, tensors: list[Tensor]) -> Repeat | None:
        form = self._form(key, tensors)
        return None if form is None else form.repeats.get(form.places(tensors))

    def remember(
        self, key: Any, tensors: list[Tensor], slots: Slots, into: Tensors, given: dict[str, Any], runner: Runner
    ) -> None:
        """Keeps the call as a function of the tensors from `scan`, if its slots are those in order, and numbers."""
        if type(window := given.get("window")) is tuple:
            given = given | dict(zip(Window.SIDES, window, strict=True))
        numbers = {slot: given[slot] for slot in slots.tensors if type(given.get(slot)) in (int, float)}
        taken = [x for slot, x in slots.tensors.items() if slot not in numbers]
        device = slots.first.device
        same = list(map(id, tensors)) == [id(x) for x in (*taken, *into.values())]
        if not same or slots.first.is_meta or not PLAIN_TENSORS.issuperset(map(type, tensors)):
            return
        prepared = runner.prepared(slots, into)
        constants = [
            (i, float(numbers[slot]) if x.is_floating_point() else numbers[slot])
            for i, (slot, x) in enumerate(slots.tensors.items())
            if slot in numbers
        ]

        def repeat(tensors: list[Tensor]) -> Tensors:
            tensors = tensors.copy()
            for i, number in constants:
                tensors.insert(i, filled(number, device))
            return prepared(tensors)

        self.add(key, tensors, repeat if constants else prepared)

    def add(self, key: Any, tensors: list[Tensor], repeat: Repeat) -> None:
        self._count += 1
        if self._count > runner.MOST_SIGNATURES:
            self._forms = {}
            self._count = 1
        if (form := self._form(key, tensors)) is None:
            form = _Form(list(map(private.guard, tensors)), [not x.is_contiguous() for x in tensors], {})
            self._forms[key] = [form, *self._forms.get(key, ())][:_MOST_FORMS]
        form.repeats[form.places(tensors)] = repeat

    def _form(self, key: Any, tensors: list[Tensor]) -> _Form | None:
        for form in self._forms.get(key, ()):
            if all(map(operator.call, form.guards, tensors)):
                return form
        return None
