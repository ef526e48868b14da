"""A traced function, compiled for one device and one layout of its operands, on the faster route that can run it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jattn._transforms import rewrite
from torch_bridge._routes import direct, launch_list, launch_list_store, through_xla
from torch_bridge._tensors import dlpack, memory
from torch_bridge._tensors.operands import Entry, Operand

type Route = Callable[[Sequence[Tensor], Mapping[int, Tensor] | None], list[Tensor]]
"""From the operands to the results. An updated operand comes back as itself, or else as its new value.

It may write a result to the contiguous and aligned tensor that it is offered for it, and then returns that.
"""


def compile_route(
    program: Any,
    operands: Sequence[Operand],
    updates: Mapping[int, int],
    device: torch.device,
    *,
    direct_launch: bool,
    op: str | None = None,
) -> Route:
    """Result i of the program is the new value of operand `updates[i]`. If it is one `op`, that text identifies it."""
    side = dlpack.side_of(device)
    bases = [operand.base_type for operand in operands]
    function = rewrite.on_views(program, [operand.view for operand in operands], updates, single_op=op is not None)
    if direct_launch and device.type == "cuda":
        card = side.jax_device.device_kind, side.jax_device.core_count
        path = None if op is None else launch_list_store.path_for(f"{op} {list(operands)} {card}")
        with contextlib.suppress(launch_list.NeedsXla):
            if (launches := launch_list_store.load(path)) is None:
                launches = launch_list.read_launches(direct.lower(function, bases, device), len(bases), updates)
                launch_list_store.save(path, launches)
            if direct.works(device):
                return direct.Direct(launches, operands, device)
    results = [Operand(x.shape, x.dtype) for x in program.out_avals]
    results = [operands[updates[i]] if i in updates else x for i, x in enumerate(results)]
    route = through_xla.OnGpu if device.type == "cuda" else through_xla.OnCpu
    return route(function, operands, results, updates, side)


def require_not_capturing(device: torch.device) -> None:
    """Raises if a call has to compile while a CUDA graph is being captured."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("this call is not compiled yet: make it once before capturing it in a CUDA graph")


def entering(route: Route, entries: Sequence[Entry], updates: Mapping[int, int]) -> Route:
    """The route, for the tensors of one signature: it makes their copies, and counts their updates."""
    copies = [(i, entry.copy) for i, entry in enumerate(entries) if entry.copy]
    updated_copies = [i for i, _ in copies if i in updates.values()]  # they are on the host, or else empty

    def run(tensors: Sequence[Tensor], offered: Mapping[int, Tensor] | None) -> list[Tensor]:
        entered = list(tensors)
        for i, copy in copies:
            entered[i] = copy(entered[i])
        before = {j: entered[j].clone() for j in updated_copies} if updated_copies else {}
        results = route(entered, offered)
        for i, j in updates.items():
            if j in before:
                memory.write_changes(tensors[j], before[j], results[i])
            elif results[i] is not tensors[j]:
                tensors[j].detach().copy_(results[i])
            results[i] = tensors[j]
        if updates:
            torch.autograd.graph.increment_version([tensors[j] for j in updates.values()])
        return results

    return run if copies or updates else route
