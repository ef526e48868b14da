"""A wrapped function's program, on tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge._routes import through_xla
from torch_bridge._routes.programs import Programs
from torch_bridge._routes.route import Route, Traced, entering
from torch_bridge._tensors import settings
from torch_bridge._tensors.bounded import remember
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import enter, require_distinct_elements, require_no_copy, signature

_MOST_SIGNATURES = 2**10
_MOST_ROUTES = 64


class Compiled:
    """It is compiled for each way in which its operands lie. It runs on a GPU if any of them is on one."""

    def __init__(self, program: Any, updates: Mapping[int, int], *, checks_strictly: bool) -> None:
        self._program = program
        self._updates = updates
        self._checks_strictly = checks_strictly
        self._calls: dict[Any, Callable[..., list[Tensor]]] = {}
        self._routes: dict[Any, Route] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._updates and _interleave(tensors, set(self._updates.values())):
            raise ValueError("a donated tensor must not interleave with another argument: pass their base instead")
        key = settings.current, *map(signature, tensors), *map(Tensor.is_conj, tensors)
        if (call := self._calls.get(key)) is None:
            call = remember(self._calls, key, self._prepare(tensors), _MOST_SIGNATURES)
        return call(tensors, None)

    @keeping_context
    def _prepare(self, tensors: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        devices = {x.device for x in tensors if not x.is_cpu} or {
            torch.device("cpu") if tensors else torch.empty(0).device
        }
        if len(devices) > 1:
            raise ValueError(f"the tensors must be on one GPU, got {sorted(map(str, devices))}")
        (device,) = devices
        current = settings.current
        entries = []
        for i, tensor in enumerate(tensors):
            entries.append(enter(name := f"tensor {i} of the arguments", tensor, device))
            if i in self._updates.values():
                require_distinct_elements(name, tensor)
                if tensor.is_cuda:
                    require_no_copy(name, entries[-1], "which a donated tensor on a GPU never is")
            if current.strict and self._checks_strictly:
                require_no_copy(name, entries[-1], "which strict mode refuses")
        operands = [entry.operand for entry in entries]
        direct = current.direct_launch
        if (key := (device, direct, *operands)) not in self._routes:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
                self._calls.clear()
            traced = Traced(self._program, operands, self._updates, is_one_op=False)
            route = Programs(lambda: traced, (), device, None).route(()) if direct and device.type == "cuda" else None
            self._routes[key] = route or through_xla.compile_route(traced, device)
        return functools.partial(entering(entries, self._updates), self._routes[key], ())


def _interleave(tensors: Sequence[Tensor], donated: set[int]) -> bool:
    """Whether a donated tensor's stretch of memory, from its first element to its last, meets another tensor's."""
    reach = donated_reach = 0
    for start, i in sorted((x.data_ptr(), i) for i, x in enumerate(tensors) if x.numel()):
        if start < (reach if i in donated else donated_reach):
            return True
        x = tensors[i]
        end = start + (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize
        reach = max(reach, end)
        donated_reach = max(donated_reach, end * (i in donated))
    return False
