"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops import runner
from torch_bridge._ops.plan import Tensors
from torch_bridge._ops.runner import PLAIN_TENSORS, Prepared
from torch_bridge._schema.descriptions import Op
from torch_bridge._schema.roles import Bias, Window, cache_slots
from torch_bridge._schema.slots import Slots, filled
from torch_bridge._tensors import private

_STATIC = frozenset({bool, int, float, np.float64, str, type(None), torch.dtype})
_SIDES = frozenset({int, type(None)})
_MOST_FORMS = 16  # under one key, which are tried in turn

type Guard = Callable[[Tensor], bool]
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
    if into:
        key += into
        tensors += into.values()
    return tuple(key), tensors


class Shortcuts:
    """Finds a repeat by a call's key, and by a guard on each of its tensors."""

    def __init__(self) -> None:
        self._forms: dict[Any, list[tuple[list[Guard], Repeat]]] = {}

    def find(self, key: Any, tensors: list[Tensor]) -> Repeat | None:
        for guards, repeat in self._forms.get(key, ()):
            if all(map(operator.call, guards, tensors)):
                return repeat
        return None

    def add(self, key: Any, guards: list[Guard], repeat: Repeat) -> None:
        if len(self._forms) >= runner.MOST_KINDS:
            self._forms = {}
        self._forms[key] = [(guards, repeat), *self._forms.get(key, ())][:_MOST_FORMS]


def repeat_of(
    prepared: Prepared, tensors: list[Tensor], slots: Slots, into: Tensors, given: dict[str, Any]
) -> Repeat | None:
    """Returns the call as a function of the tensors from `scan`, if its slots are those in order, and numbers."""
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

    def repeat(tensors: list[Tensor]) -> Tensors:
        tensors = tensors.copy()
        for i, number in constants:
            tensors.insert(i, filled(number, device))
        return prepared(tensors)

    return repeat if constants else prepared


def guards_for_any_size(op: Op, slots: Slots, tensors: list[Tensor]) -> list[Guard]:
    """Reading the arguments looks at no shape, and at strides only to find a bias or a mask that is expanded."""
    biases = [x for slot, x in slots.tensors.items() if isinstance(op.role(slot), Bias)]

    def guard(tensor: Tensor) -> Guard:
        is_alike = private.guard(tensor, any_size=True)
        return (lambda x: is_alike(x) and 0 not in x.stride()) if any(tensor is x for x in biases) else is_alike

    return list(map(guard, tensors))
