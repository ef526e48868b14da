"""A traced function, compiled for one device and one layout of its operands, on the faster route that can run it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from jattn import _rewrite
from torch_bridge import _direct, _dlpack, _plan
from torch_bridge._exchange import Exchange
from torch_bridge._operands import Entry, Operand

type Route = Callable[[Sequence[Tensor]], list[Tensor]]
"""From the operands' bases to the results."""


def compile_route(
    program: Any,
    operands: Sequence[Operand],
    updates: Mapping[int, int],
    device: torch.device,
    *,
    direct: bool,
    single_op: bool,
) -> Route:
    """Result i of the program is the new value of operand `updates[i]`."""
    side, bases = _dlpack.side_of(device), [operand.base_type for operand in operands]
    function = _rewrite.on_views(program, [operand.view for operand in operands], updates, single_op=single_op)
    if direct and device.type == "cuda":
        with contextlib.suppress(_plan.NeedsXla):
            plan = _plan.read_plan(_direct.lower(function, bases, device), updates)
            if _direct.works(device):
                return _direct.Direct(plan, device)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.out_avals]
    return Exchange(
        function, bases, [bases[updates[i]] if i in updates else x for i, x in enumerate(types)], updates, side
    )


def require_not_capturing(device: torch.device) -> None:
    """For a call that must compile."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("this call is not compiled yet: make it once before capturing it in a CUDA graph")


class Call:
    """A route, for the tensors of one signature."""

    def __init__(self, route: Route, entries: Sequence[Entry], updates: Mapping[int, int]) -> None:
        self._route, self._updates = route, [(i, j, entries[j]) for i, j in updates.items()]
        self._conversions = [(i, entry.to_base) for i, entry in enumerate(entries) if entry.to_base]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An updated operand comes back as itself."""
        bases = list(tensors)
        for i, to_base in self._conversions:
            bases[i] = to_base(bases[i])
        results = self._route(bases)
        for i, j, entry in self._updates:
            if results[i] is not bases[j] or entry.copied_because:
                _copy_back(tensors[j], bases[j], results[i], entry)
            torch.autograd.graph.increment_version(tensors[j])
            results[i] = tensors[j]
        return results


def _copy_back(tensor: Tensor, base: Tensor, new_base: Tensor, entry: Entry) -> None:
    """Only the view's elements: the others in its base may be another operand's."""
    if entry.operand.view is not None:
        new_base = new_base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
    tensor.detach().copy_(new_base)
