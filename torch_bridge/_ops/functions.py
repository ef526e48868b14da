"""Builds an op's public function, with the name and signature of the JAX one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._ops import append_attention, destinations, distributed, shortcut
from torch_bridge._ops.library import Registered
from torch_bridge._ops.plan import Tensors
from torch_bridge._ops.runner import Kind, Prepared
from torch_bridge._schema import mask_roles, roles
from torch_bridge._schema.descriptions import OPS, Op
from torch_bridge._schema.slots import REQUIRED, Slots
from torch_bridge._tensors import private
from torch_bridge._tensors.operands import FLOATS

_IN_PLACE = " It needs no donation: it updates the argument in place, and returns that same object."
_OUT = " The output is written to `out`, if that is a tensor of its shape and type. The call then has no gradient."


class Caller:
    """Runs an op on the arguments of its JAX function. A call that needs a gradient may go `in_steps` instead."""

    def __init__(self, op: Op, in_steps: Callable[[dict[str, Any], Slots], Tensors] | None = None) -> None:
        self.op = op
        self.run = Registered(op)
        self._in_steps = in_steps
        parameters = op.signature.parameters.values()
        self.positional = [x.name for x in parameters if x.kind is not x.KEYWORD_ONLY]
        self._required = [x.name for x in parameters if x.default is REQUIRED]
        self._leading = len(set(self.positional) & set(self._required))
        self.shortcuts = shortcut.Shortcuts()

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], into: Tensors | None = None) -> Tensors:
        """See `Registered` for `into`."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            for repeat in self.shortcuts.repeats.get((len(arguments), *keywords), ()):
                if (repeated := repeat(arguments, keywords, into)) is not None:
                    return repeated
        slots = _read(self.op, self.positional, self._required, arguments, keywords)
        if into and not self.op.internal:
            destinations.require_no_gradient(self.op.name, into["out"], slots)
        if not self.op.internal and any([distributed.is_distributed(x) for x in slots.tensors.values()]):  # noqa: C419
            return distributed.run_on_shards(self.run, slots, into)
        if self._in_steps is not None and slots.need_gradient:
            return self._in_steps(dict(zip(self.positional, arguments, strict=False)) | keywords, slots)
        made = self.run(slots, into)
        if is_eager:
            form = shortcut.Form(arguments, keywords, into)
            if (run := self.on_tensors(form, arguments, keywords, into, slots)) is not None:
                for slot, tensor in slots.tensors.items():
                    if isinstance(self.op.role(slot), roles.Bias):  # an expanded one is read in another way
                        form.refuse_expanded(tensor)
                self.shortcuts.add((len(arguments), *keywords), form.repeat(run, any_size=True))
        return made

    def on_tensors(
        self,
        form: shortcut.Form,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        into: Tensors | None,
        slots: Slots | None = None,
    ) -> Prepared | None:
        """Returns a call as a function of its form's tensors, or None if it is not plain enough for that."""
        if not form.is_plain or len(arguments) < self._leading or form.tensors[0].is_meta:
            return None
        slots = slots or _read(self.op, self.positional, self._required, arguments, keywords)
        given = dict(zip(self.positional, arguments, strict=False)) | keywords
        return shortcut.on_tensors(self.run.prepared(slots, into or {}), form.tensors, slots, into or {}, given)

    def kind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Kind | None:
        """Returns what runs a call that needs no gradient on its form's tensors, or None if it takes any others."""
        form = shortcut.Form(arguments, keywords, None)
        slots = _read(self.op, self.positional, self._required, arguments, keywords)
        takes_these = list(map(id, form.tensors)) == list(map(id, slots.tensors.values()))
        return self.run.forward.kind(slots, {}) if form.is_plain and takes_these and not slots.first.is_meta else None


def _public_function(call: Caller) -> Callable[..., Any]:
    name = call.op.name
    op = call.op
    updates = op.updates[0] if op.updates else None
    place = call.positional.index(updates) if updates in call.positional else len(call.positional)

    takes_out = "out" in op.outputs
    is_plain = not updates and op.returned({}) == ("out",)

    def function(*arguments: Any, **keywords: Any) -> Any:
        out = keywords.pop("out", None) if takes_out else None
        made = call(arguments, keywords, None if out is None else {"out": out})
        if is_plain and "return_lse" not in keywords and "return_max_logit" not in keywords:
            return made["out"]
        updated = updates and (arguments[place] if place < len(arguments) else keywords.get(updates))
        results = [made[output] for output in op.returned(keywords)] + ([] if updated is None else [updated])
        return results[0] if len(results) == 1 else tuple(results)

    # torch.compile keeps what it has compiled with the code object, so each op gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = name
    function.__qualname__ = name
    function.__module__ = "torch_bridge"
    function.__doc__ = f"{inspect.getdoc(op.function)}\n\nThis is `jattn.{name}` on tensors.{_IN_PLACE * bool(updates)}"
    parameters = [x.replace(annotation=x.empty) for x in op.signature.parameters.values()]
    if takes_out:
        function.__doc__ += _OUT
        parameters.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _read(
    op: Op, positional: list[str], required: list[str], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Slots:
    """`inspect.Signature.bind` is slow, and torch.compile cannot trace it."""
    if len(arguments) > len(positional):
        raise TypeError(f"{op.name}() takes {len(positional)} positional arguments, got {len(arguments)}")
    slots = Slots({}, {})
    rest = required[len(arguments) :]
    for name, value in zip(positional, arguments, strict=False):
        if value is not None or name not in op.optional:
            op.parameters[name].split(name, value, slots)
    for name in rest:
        if name not in keywords:
            raise TypeError(f"{op.name}() is missing the argument {name!r}")
        op.parameters[name].split(name, keywords[name], slots)
    for name, value in keywords.items():
        if name not in op.parameters or name in positional[: len(arguments)]:
            which = "a second" if name in positional else "an unexpected"
            raise TypeError(f"{op.name}() got {which} argument {name!r}")
        if name not in rest and (value is not None or name not in op.optional):
            op.parameters[name].split(name, value, slots)
    if "dropout_rate" in keywords:
        _draw_key(slots)
    if "segment_ids" in slots.tensors and "decay" in slots.tensors:
        mask_roles.restart_by_decays(slots)
    if private.autocast_is_on() and not op.internal:
        _autocast(op, slots)
    return slots


def _draw_key(slots: Slots) -> None:
    """Draws from torch's generator on the device, so checkpointing and CUDA graphs treat it like torch's dropout."""
    if "dropout_key" not in slots.tensors and slots.statics.get("dropout_rate") != 0:
        slots.tensors["dropout_key"] = torch.randint(
            -(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=slots.first.device
        )


def _autocast(op: Op, slots: Slots) -> None:
    """q, k and v take the autocast type, or a cache's, since that is never converted."""
    tensors = slots.tensors
    kind = slots.first.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        pages = tensors.get("cache_k", tensors.get("cache_kv"))
        dtype = pages.dtype if pages is not None and pages.dtype in FLOATS else torch.get_autocast_dtype(kind)
        for slot, tensor in list(tensors.items()):
            if isinstance(op.role(slot), roles.Heads) and tensor.dtype in FLOATS:
                tensors[slot] = tensor.to(dtype)


_IN_STEPS = {"append_attention": lambda given, slots: append_attention.in_steps(FUNCTIONS, given, slots)}

CALLERS = {name: Caller(op, _IN_STEPS.get(name)) for name, op in OPS.items()}
FUNCTIONS: dict[str, Callable[..., Any]] = {name: _public_function(call) for name, call in CALLERS.items()}
