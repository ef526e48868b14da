"""What both routes take, and what they are to their callers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jattn._transforms import rewrite
from torch_bridge._tensors import memory
from torch_bridge._tensors.operands import Entry, Operand

type Route = Callable[[tuple[int, ...], Sequence[Tensor], Mapping[int, Tensor] | None], Any]
"""From the symbols' values and the operands to the results. An updated operand comes back as itself, or as its value.

It may write a result to the contiguous and aligned tensor that it is offered for it, and then returns that.
"""

type Entering = Callable[[Route, tuple[int, ...], Sequence[Tensor], Mapping[int, Tensor] | None], Any]


class Traced(NamedTuple):
    """A function as a jaxpr. Its result i is the new value of operand `updates[i]`."""

    jaxpr: Any
    operands: Sequence[Operand]
    updates: Mapping[int, int]
    is_one_op: bool
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # of JAX, under which it is lowered too

    def on_bases(self) -> Callable[..., Any]:
        views = [operand.view for operand in self.operands]
        return rewrite.on_views(self.jaxpr, views, self.updates, single_op=self.is_one_op)


def require_not_capturing(device: torch.device) -> None:
    """Raises if a call has to compile while a CUDA graph is being captured."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("this call is not compiled yet: make it once before capturing it in a CUDA graph")


def entering(entries: Sequence[Entry], updates: Mapping[int, int]) -> Entering:
    """Returns a function that runs a route on a call's tensors. It makes their copies, and counts their updates."""
    copies = [(i, entry.copy) for i, entry in enumerate(entries) if entry.copy]
    updated_copies = [i for i, _ in copies if i in updates.values()]  # they are on the host, or else empty

    def run(route: Route, sizes: tuple[int, ...], tensors: Sequence[Tensor], offered: Any) -> list[Tensor] | None:
        entered = list(tensors)
        for i, copy in copies:
            entered[i] = copy(entered[i])
        before = {j: entered[j].clone() for j in updated_copies} if updated_copies else {}
        if (results := route(sizes, entered, offered)) is None:
            return None
        for i, j in updates.items():
            if j in before:
                memory.write_changes(tensors[j], before[j], results[i])
            elif results[i] is not tensors[j]:
                tensors[j].detach().copy_(results[i])
            results[i] = tensors[j]
        if updates:
            torch.autograd.graph.increment_version([tensors[j] for j in updates.values()])
        return results

    return run if copies or updates else operator.call
