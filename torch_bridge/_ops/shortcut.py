"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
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
_NESTED = frozenset({tuple, PagedKVCache, LatentCache})
_SIDES = frozenset({int, type(None)})
_MOST_FORMS = 16  # under one key, which are tried in turn

type Guard = Callable[[Tensor], bool]
type Repeat = Callable[[list[Tensor]], Any]


def scan(arguments: tuple[Any, ...], keywords: dict[str, Any], into: Tensors | None) -> tuple[Any, list[Tensor]]:
    """Returns all but the tensors that decides how a call runs, and those. The first is None unless it is plain."""
    values = *arguments, *keywords.values()
    sorting = _sorting(*map(type, values))
    if sorting is None or private.takes_no_plain_calls():
        return None, []
    tensors = [*compress(values, sorting.is_tensor)]
    key = (
        sorting,
        runner.modes(),
        into is None,
        torch.is_grad_enabled(),
        *keywords,
        *compress(values, sorting.is_static),
    )
    for place, earlier in sorting.nested:
        value = values[place]
        if type(value) is tuple:
            if not _SIDES.issuperset(map(type, value)):
                return None, []
            key += (value,)
            continue
        leaves = cache_slots(value)
        tensors[earlier:earlier] = leaves.values()
        key += value.layout if type(value) is PagedKVCache else value.rope_dim, *leaves
    if into:
        if not PLAIN_TENSORS.issuperset(map(type, into.values())):
            return None, []
        key += tuple(into)
        tensors += into.values()
    return key if tensors else None, tensors


@dataclass(frozen=True, eq=False)
class _Sorting:
    """Says what each of a call's values is. It stands for their types in a key."""

    is_tensor: list[bool]
    is_static: list[bool]
    nested: list[tuple[int, int]]  # the place of each cache or tuple, last first, and how many tensors precede it


@functools.lru_cache(runner.MOST_KINDS)
def _sorting(*kinds: type) -> _Sorting | None:
    if not set(kinds) <= PLAIN_TENSORS | _STATIC | _NESTED:
        return None
    is_tensor = [kind in PLAIN_TENSORS for kind in kinds]
    nested = [(place, sum(is_tensor[:place])) for place, kind in enumerate(kinds) if kind in _NESTED]
    return _Sorting(is_tensor, [kind in _STATIC for kind in kinds], nested[::-1])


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
