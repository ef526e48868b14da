"""Builds an op's public function, with the name and signature of the JAX one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge import _private, _roles
from torch_bridge._library import Registered
from torch_bridge._ops import OPS, REQUIRED, Op
from torch_bridge._roles import Slots


def _public_function(run: Registered) -> Callable[..., Any]:
    name, op = run.op.name, run.op
    parameters, roles, first = op.signature.parameters.values(), op.parameters, next(iter(op.parameters))
    positional = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    optional = {x.name for x in parameters if x.default is None}
    assert positional == [x.name for x in parameters if x.default is REQUIRED]

    def function(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(positional, arguments, strict=False))
        for slot in positional[len(arguments) :]:
            if slot not in keywords:
                raise TypeError(f"{name}() is missing the argument {slot!r}")
            given[slot] = keywords.pop(slot)
        if len(arguments) > len(positional):
            raise TypeError(f"{name}() takes {len(positional)} positional arguments, got {len(arguments)}")
        slots = Slots({}, {})
        for slot, value in given.items():
            roles[slot].split(slot, value, slots)
        for slot, value in keywords.items():
            if slot not in roles or slot in given:
                raise TypeError(f"{name}() got {'a second' if slot in given else 'an unexpected'} argument {slot!r}")
            if value is not None or slot not in optional:
                roles[slot].split(slot, value, slots)
        if "dropout_rate" in keywords:
            _draw_key(slots)
        if _private.autocast_is_on():
            _autocast(op, slots)
        made = run(slots)
        if op.updates:
            return given[first] if op.updates == first else (made["out"], given[op.updates])
        if "return_lse" in roles and not slots.statics.get("return_lse"):
            return made["out"]
        return made["out"], made[op.outputs[1]]

    # torch.compile keeps what it has compiled with the code object, so each op gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__, function.__qualname__, function.__module__ = name, name, "torch_bridge"
    function.__doc__ = f"`jattn.{name}` on tensors, as docs/torch.md describes.\n\n{inspect.getdoc(op.function)}"
    vars(function)["__signature__"] = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return function


def _draw_key(slots: Slots) -> None:
    """From torch's generator, on the device, so checkpointing and CUDA graphs treat it like torch's own dropout."""
    if "dropout_key" not in slots.tensors and slots.statics.get("dropout_rate") != 0:
        slots.tensors["dropout_key"] = torch.randint(
            -(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=slots.first.device
        )


def _autocast(op: Op, slots: Slots) -> None:
    """q, k and v take the autocast type, or a cache's, since that is never converted."""
    tensors, kind = slots.tensors, slots.first.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        dtype = tensors["cache_k"].dtype if "cache_k" in tensors else torch.get_autocast_dtype(kind)
        for slot, tensor in list(tensors.items()):
            role = op.role(slot)
            if isinstance(role, _roles.Activation) and role.autocast and tensor.dtype in _roles.FLOATS:
                tensors[slot] = tensor.to(dtype)


REGISTERED = {name: Registered(op) for name, op in OPS.items()}
FUNCTIONS = {name: _public_function(registered) for name, registered in REGISTERED.items()}
