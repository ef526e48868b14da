"""Repeats a plain call without reading its arguments again, which would take as long as launching its kernels."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge import _private, _runner
from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache
from torch_bridge._operands import signature
from torch_bridge._roles import Slots, cache_slots

_STATIC = frozenset({bool, int, float, str, type(None), torch.dtype})


def scan(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """Returns all that decides how a call runs, and its tensors. The first is None unless the call is plain."""
    key: list[Any] = [_runner.modes(), *keywords]
    tensors: list[Tensor] = []
    for value in (*arguments, *keywords.values()):
        if (kind := type(value)) in _runner.PLAIN_TENSORS:
            tensors.append(value)
        elif kind is PagedKVCache or kind is LatentCache:
            leaves = cache_slots(value)
            tensors += leaves.values()
            key += value.layout if kind is PagedKVCache else value.rope_dim, *leaves
        elif kind in _STATIC:
            key.append(value)
        else:
            return None, tensors
        key.append(kind)
    if _private.is_intercepted() or _private.autocast_is_on() or _private.is_in_forward_mode():
        return None, tensors
    differentiates = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _runner.PLAIN_TENSORS or (differentiates and tensor.requires_grad):
            return None, tensors
        key.append(signature(tensor))
    return tuple(key), tensors


def remember(runner: _runner.Runner, key: Any, slots: Slots, tensors: list[Tensor]) -> None:
    """Keeps the call as a function of the tensors from `scan`, if its slots are just those, in that order."""
    if list(map(id, tensors)) == list(map(id, slots.tensors.values())):
        if len(runner.shortcuts) >= _runner.MOST_SIGNATURES:
            runner.shortcuts.clear()
        prepared, names = runner.prepared(slots), list(slots.tensors)
        runner.shortcuts[key] = lambda tensors: prepared(dict(zip(names, tensors)))  # noqa: B905
