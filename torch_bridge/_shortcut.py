"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge import _private, _runner
from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache
from torch_bridge._operands import signature
from torch_bridge._roles import Slots, Window, cache_slots, filled

_STATIC = frozenset({bool, int, float, str, type(None), torch.dtype})
_SIDES = frozenset({int, type(None)})


def scan(arguments: tuple[Any, ...], keywords: dict[str, Any], records: bool) -> tuple[Any, list[Tensor]]:
    """Returns all that decides how a call runs, and its tensors. The first is None unless the call is plain."""
    key: list[Any] = [_runner.modes(), *keywords]
    tensors: list[Tensor] = []
    for value in (*arguments, *keywords.values()):
        if (kind := type(value)) in _runner.PLAIN_TENSORS:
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
    if _private.is_intercepted() or _private.autocast_is_on() or _private.is_in_forward_mode():
        return None, tensors
    differentiates = records and torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _runner.PLAIN_TENSORS or (differentiates and tensor.requires_grad):
            return None, tensors
        key.append(signature(tensor))
    return tuple(key), tensors


def remember(runner: _runner.Runner, key: Any, slots: Slots, tensors: list[Tensor], given: dict[str, Any]) -> None:
    """Keeps the call as a function of the tensors from `scan`, if its slots are just those in order, and numbers."""
    given = (
        given | dict(zip(Window.SIDES, given["window"], strict=True)) if type(given.get("window")) is tuple else given
    )
    numbers = {slot: given[slot] for slot in slots.tensors if type(given.get(slot)) in (int, float)}
    names, device = [slot for slot in slots.tensors if slot not in numbers], slots.first.device
    if list(map(id, tensors)) != [id(slots.tensors[slot]) for slot in names]:
        return
    if len(runner.shortcuts) >= _runner.MOST_SIGNATURES:
        runner.shortcuts.clear()
    prepared = runner.prepared(slots)
    numbers = {slot: float(x) if slots.tensors[slot].is_floating_point() else x for slot, x in numbers.items()}

    def repeat(tensors: list[Tensor], into: _runner.Tensors | None) -> _runner.Tensors:
        named = dict(zip(names, tensors))  # noqa: B905
        for slot, number in numbers.items():
            named[slot] = filled(number, device)
        return prepared(named, into or {})

    runner.shortcuts[key] = repeat
