"""Runs an op on DTensors. Requests and heads are independent, so each rank computes its own shard of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._masks import recorded
from torch_bridge._ops import destinations
from torch_bridge._ops.library import Registered
from torch_bridge._ops.plan import Tensors
from torch_bridge._schema import roles
from torch_bridge._schema.pages import head_axis
from torch_bridge._schema.slots import Slots

_HEADS = "heads"
_NAMES_OF_HEADS = "heads", "key_heads", "value_heads", "channels"
_HEAD_AXES = {
    **dict.fromkeys(("k", "v", "outs", "out", "out_shift", "out_smooth"), -2),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale", "sinks", "lses", "lse"), -1),
    **dict.fromkeys(("k_scale", "v_scale", "k_zero", "v_zero", "decay", "kernel"), 0),
    **dict.fromkeys(("pool", "snapshots", "mask_kinds"), -3),
}
"""For the slots whose axes do not name it."""
_REQUEST_ARGUMENT = {"mask_text": 0, "score_text": 1}  # the head follows it, and then the query and the key


class _Division(NamedTuple):
    """What each axis of the device mesh divides: the name of an axis, or None."""

    mesh: Any
    axes: list[str | None]


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def run_on_shards(run: Registered, slots: Slots, into: Tensors | None) -> Tensors:
    """The first tensor decides on the division. A plain tensor beside it stands for the same values on all ranks."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    op = run.op
    axes = op.axes(slots)
    updated = op.updated_among(slots.tensors)
    if updated and slots.need_gradient:
        raise NotImplementedError(f"{op.name}() updates {updated[0]}, and has no gradient on DTensors")

    def names_of(slot: str, rank: int, declared: dict[str, str]) -> list[str | None]:
        return _axis_names(slot, rank, declared.get(slot, ""), slots)

    division = _division(op.name, slots, names_of(next(iter(slots.tensors)), slots.first.ndim, axes.inputs))
    mesh = division.mesh
    local = Slots({}, dict(slots.statics))
    for slot, tensor in slots.tensors.items():
        dims = _sharded_dims(slot, tensor, names_of(slot, tensor.ndim, axes.inputs), division)
        wanted = [Replicate() if dim is None else Shard(dim) for dim in dims]
        is_whole = [axis is not None and dim is None for axis, dim in zip(division.axes, dims, strict=True)]
        if isinstance(op.role(slot), roles.Pool):
            _require_in_place(slot, tensor, wanted, division, is_updated=slot in updated)
        if not is_distributed(tensor):
            if not tensor.requires_grad and all([dim is None for dim in dims]):  # noqa: C419
                local.tensors[slot] = tensor
                continue
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        assert isinstance(tensor, DTensor)
        if tensor.device_mesh != mesh:
            raise ValueError(f"{slot} must be on the first tensor's device mesh, {mesh}, got {tensor.device_mesh}")
        gradient = [Partial() if whole else own for whole, own in zip(is_whole, wanted, strict=True)]
        tensor = tensor if list(tensor.placements) == wanted else tensor.redistribute(mesh, wanted)
        local.tensors[slot] = tensor.to_local(grad_placements=gradient)
    _count_from_the_shard(local, slots, division)

    made = run(local, None if into is None else {})
    results = {slot: slots.tensors[slot] for slot in updated}
    for name, (shape, _) in run.forward.pass_.types(slots).items():
        names = names_of(name, len(shape), axes.results)
        others = Partial("max") if name == "max_logit" else Replicate()
        placements = [
            Replicate() if axis is None else Shard(names.index(axis)) if axis in names else others
            for axis in division.axes
        ]
        strides = torch.empty(shape, device="meta").stride()
        results[name] = DTensor.from_local(made[name], mesh, placements, shape=torch.Size(shape), stride=strides)
    for name, tensor in (into or {}).items():
        if not is_distributed(tensor):
            raise TypeError(f"{name} must be a DTensor like the inputs, got {type(tensor).__name__}")
        destinations.require_fit(name, tensor, results[name].shape, results[name].dtype, results[name].device)
        results[name] = destinations.deliver(results[name], tensor)
    return results


def _axis_names(slot: str, rank: int, declared: str, slots: Slots) -> list[str | None]:
    """Returns a name for each axis of a tensor. All kinds of heads have the same, as do a convolution's channels."""
    given = [_HEADS if name in _NAMES_OF_HEADS else name for name in declared.split()]
    names: list[str | None] = ([None] * rank + given)[len(given) :]
    axis = _HEAD_AXES.get(slot.partition("[")[0])
    if slot in ("cache_k", "cache_v") or slot.startswith("token_"):
        axis = head_axis(slots)
    elif "kernel" in slots.tensors:
        axis = {"pool": -1, "bias": 0}.get(slot, axis)
    if _HEADS not in names and axis is not None and -rank <= axis < rank:
        names[axis] = _HEADS
    return names


def _division(op: str, slots: Slots, names: list[str | None]) -> _Division:
    slot, first = next(iter(slots.tensors.items()))
    if not is_distributed(first):
        raise TypeError(f"{slot} must be a DTensor if another argument is, since it decides how {op}() is sharded")
    distributed: Any = first
    axes: list[str | None] = []
    for placement in distributed.placements:
        if placement.is_replicate() or placement.is_partial():
            axes.append(None)
            continue
        name = names[placement.dim] if placement.is_shard() else None
        if name is None or not (name in ("batch", _HEADS) or name.startswith("rows")):
            raise NotImplementedError(
                f"{op}() takes {slot} sharded by batch or by heads, got {placement!r} on {list(first.shape)}: "
                "redistribute it, or pass each rank's own tensors, from to_local()"
            )
        axes.append(None if first.shape[placement.dim] == 1 else name)
    return _Division(distributed.device_mesh, axes)


def _sharded_dims(slot: str, tensor: Tensor, names: list[str | None], division: _Division) -> list[int | None]:
    """Returns the tensor's axis that each axis of the mesh divides. An axis of size 1 serves all ranks."""
    dims: list[int | None] = []
    ranks = 1
    for i, axis in enumerate(division.axes):
        dim = names.index(axis) if axis is not None and axis in names else None
        dim = None if dim is None or tensor.shape[dim] == 1 else dim
        if dim is not None and axis == _HEADS:
            ranks *= division.mesh.size(i)
            if tensor.shape[dim] % ranks:
                raise ValueError(f"{slot} has {tensor.shape[dim]} heads, which {ranks} ranks cannot share evenly")
        dims.append(dim)
    return dims


def _require_in_place(slot: str, tensor: Any, wanted: list[Any], division: _Division, *, is_updated: bool) -> None:
    """A cache or pool is never moved."""
    if is_updated and any([axis not in (None, _HEADS) for axis in division.axes]):  # noqa: C419
        raise NotImplementedError(
            f"{slot} is updated in place, so the call may be sharded only by heads: give each rank of a sharded batch "
            "a cache or pool of its own, and pass plain tensors"
        )
    is_whole = all([placement.is_replicate() for placement in wanted])  # noqa: C419
    if (list(tensor.placements) != wanted) if is_distributed(tensor) else not is_whole:
        given = tensor.placements if is_distributed(tensor) else "a plain tensor, which could be all heads or a shard"
        raise ValueError(f"{slot} must be a DTensor with the placements {wanted}, got {given}")


def _count_from_the_shard(local: Slots, whole: Slots, division: _Division) -> None:
    """Functions see the numbers that requests and heads have in the whole call, and shards drop different weights."""
    functions = [slot for slot in _REQUEST_ARGUMENT if slot in whole.statics]
    if not functions and "dropout_key" not in local.tensors:
        return
    sizes = {"batch": whole.first.shape[0], _HEADS: whole.first.shape[-2]}
    starts = {"batch": 0, _HEADS: 0}
    shard = 0
    for i, axis in enumerate(division.axes):
        if axis is not None:
            ranks = division.mesh.size(i)
            rank = division.mesh.get_local_rank(i)
            step = -(-sizes[axis] // ranks)
            starts[axis] += rank * step
            sizes[axis] = max(min(step, sizes[axis] - rank * step), 0)
            shard = shard * ranks + rank
    for slot in functions:
        place = _REQUEST_ARGUMENT[slot]
        for argument, start in ((place, starts["batch"]), (place + 1, starts[_HEADS])):
            local.statics[slot] = recorded.shifted(local.statics[slot], place + 4, argument, start)
    if "dropout_key" in local.tensors:
        local.tensors["dropout_key"] = local.tensors["dropout_key"].view(torch.int32) ^ shard
