"""Registers an op with `torch.library`, and gives it its gradient both there and for plain eager calls."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from torch_bridge._ops import destinations, flops
from torch_bridge._ops.plan import Tensors
from torch_bridge._ops.runner import PLAIN_TENSORS, Prepared, Runner
from torch_bridge._ops.saving import Saving
from torch_bridge._schema.descriptions import Op
from torch_bridge._schema.passes import BackwardPass, ForwardPass
from torch_bridge._schema.slots import REQUIRED, Slots, Values, listed
from torch_bridge._tensors import autograd, private


class Schema:
    """A list of slots, as the positional arguments of a registered op."""

    def __init__(self, types: dict[str, str], defaults: Values) -> None:
        self.names = sorted(types, key=lambda slot: defaults[slot] is not REQUIRED)
        self.types = types
        self.defaults = defaults

    def text(self, mutated: Sequence[str] = ()) -> str:
        def declare(slot: str) -> str:
            kind = self.types[slot] + (f"({chr(ord('a') + mutated.index(slot))}!)" if slot in mutated else "")
            default = self.defaults[slot]
            if default is REQUIRED:
                return f"{kind} {slot}"
            literal = json.dumps(default) if isinstance(default, str) else default
            return f"{kind}{'?' * (default is None)} {slot}={literal}"

        return f"({', '.join(map(declare, self.names))})"

    def pack(self, values: Values) -> list[Any]:
        return [
            listed(slot, values) if self.types[slot] == "Tensor[]" else values.get(slot, self.defaults[slot])
            for slot in self.names
        ]

    def unpack(self, arguments: Sequence[Any]) -> Slots:
        slots = Slots({}, {})
        for slot, value in (self.defaults | dict(zip(self.names, arguments, strict=False))).items():
            if self.types[slot] == "Tensor[]":
                slots.tensors.update({f"{slot}[{i}]": x for i, x in enumerate(value)})
            elif slot == "wanted":
                slots.statics[slot] = tuple(value.split())
            elif value is not None:
                (slots.tensors if self.types[slot] == "Tensor" else slots.statics)[slot] = value
        return slots


class Registered:
    """`torch.ops.jattn.NAME` takes the slots, and returns all the op's outputs, with empty tensors for absent ones.

    torch gives no gradient to an op that updates operands, so that has a twin, NAME_functional, which returns them.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.forward = Runner(ForwardPass(op))
        self._backward = Runner(BackwardPass(op))
        self._schema = Schema(op.types | {"saves": "bool"}, op.defaults | {"saves": True})
        more = dict.fromkeys([*op.keeps, *(f"d_{name}" for name in (*op.outputs, *op.updated))], "Tensor")
        defaults = op.defaults | dict.fromkeys(more) | {"wanted": ""}
        self._backward_schema = Schema(op.types | more | {"wanted": "str"}, defaults)
        self._functional_name = f"{op.name}_functional" if op.updated else op.name
        self._register()

    def __call__(self, slots: Slots, into: Tensors | None = None) -> Tensors:
        """A plain eager call skips the dispatcher, which takes longer than the launches.

        Given a dict of the tensors that outputs go `into`, even an empty one, the call records no gradient.
        """
        op = self.op
        tensors = slots.tensors
        saves = into is None and slots.need_gradient
        if saves:
            slots.statics["saves"] = True
        if not _is_plain(slots):
            if into is not None:
                tensors = {slot: x.detach() if x.requires_grad else x for slot, x in tensors.items()}
            updated = op.updated_among(tensors)
            arguments = self._schema.pack(tensors | slots.statics | {"saves": saves})
            made = getattr(torch.ops.jattn, op.name if updated and not saves else self._functional_name)(*arguments)
            made = dict(zip([*op.outputs, *op.updated], _several(made), strict=False))
            if into:
                for name, tensor in into.items():
                    destinations.require_fit(name, tensor, made[name].shape, made[name].dtype, made[name].device)
                made = made | {name: destinations.deliver(made[name], tensor) for name, tensor in into.items()}
            return made | {slot: tensors[slot].copy_(made[slot]) if saves else tensors[slot] for slot in updated}
        into = into or {}
        return self.prepared(slots, into)([*tensors.values(), *into.values()])

    def prepared(self, slots: Slots, into: Tensors) -> Prepared:
        """Returns a plain eager call as a function of its tensors, which may have other sizes."""
        kind = self.forward.kind(slots, into)
        if not slots.statics.get("saves"):
            return kind.run
        updated = {slot: list(slots.tensors).index(slot) for slot in self.op.updated_among(slots.tensors)}
        saving = Saving.of(self.op, slots, [*self.op.axes(slots).results, *updated])
        eager = _Call(self, kind.run, saving, updated)

        if not updated:
            return lambda tensors: dict(zip(saving.outputs, _apply_eagerly(eager, *tensors)))  # noqa: B905

        def differentiable(tensors: list[Tensor]) -> Tensors:
            for slot, i in updated.items():
                autograd.require_updatable(slot, tensors[i])
            made = dict(zip(saving.outputs, _apply_eagerly(eager, *tensors)))  # noqa: B905
            for slot, i in updated.items():
                made[slot] = autograd.Updated.apply(tensors[i], made[slot])
            return made

        return differentiable

    def pull_back(self, context: Any, cotangents: Sequence[Tensor | None]) -> Tensors:
        wanted = context.saving.wanted
        if (slots := context.saving.for_backward(context, cotangents)) is None:
            return {}
        tensors = slots.tensors
        if _is_plain(slots) and not torch.is_grad_enabled():
            tensors.update({name: private.allocated(x) for name, x in tensors.items() if name.startswith("d_")})
            made = self._backward(slots)
        else:
            arguments = self._backward_schema.pack(tensors | slots.statics | {"wanted": " ".join(wanted)})
            made = getattr(torch.ops.jattn, f"{self.op.name}_backward")(*arguments)
            made = dict(zip(wanted, made, strict=True))
        return {slot: x if x.device == tensors[slot].device else x.to(tensors[slot].device) for slot, x in made.items()}

    def _register(self) -> None:
        op = self.op
        schema = self._schema
        returned = [*self.op.outputs, *self.op.updated]

        def define(name: str, runner: Runner, outputs: Sequence[str] | None, mutated: Sequence[str] = ()) -> Any:
            form = self._backward_schema if outputs is None else schema

            def serve(make: Callable[[Slots], Tensors], *arguments: Any) -> Any:
                slots = form.unpack(arguments)
                for slot in (slot for slot in runner.pass_.updated if slot not in mutated and slot in slots.tensors):
                    slots.tensors[slot] = slots.tensors[slot].clone(memory_format=torch.contiguous_format)
                made = make(slots)
                if outputs is None:
                    return list(made.values())
                results = tuple(made[x] if x in made else slots.first.new_empty(0) for x in outputs)
                return results[0] if len(results) == 1 else results or None

            def fake(slots: Slots) -> Tensors:
                for slot in (slot for slot in mutated if slot in slots.tensors):
                    private.fix_place(slot, slots.tensors[slot])
                made = {
                    x: slots.first.new_empty(shape, dtype=dtype)
                    for x, (shape, dtype) in runner.pass_.types(slots).items()
                }
                return made | {slot: slots.tensors[slot] for slot in runner.pass_.updated if slot in slots.tensors}

            results = "Tensor[]" if outputs is None else f"({', '.join(['Tensor'] * len(outputs))})"
            options = {"mutates_args": mutated, "schema": f"{form.text(mutated)} -> {results}"}
            defined = torch.library.custom_op(f"jattn::{name}", lambda *arguments: serve(runner, *arguments), **options)
            defined.register_fake(lambda *arguments: serve(fake, *arguments))

            @flop_counter.register_flop_formula(getattr(torch.ops.jattn, name), get_raw=True)
            def count_flops(*arguments: Any, out_val: Any = None) -> int:
                return flops.count(form.unpack(arguments), backward=outputs is None or "dout" in op.parameters)

            return defined

        def remember(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.lists = {slot: len(x) for slot, x in zip(schema.names, inputs, strict=True) if isinstance(x, list)}
            slots = schema.unpack(inputs)
            saved = [autograd.stand_in(x) if slot in op.updated else x for slot, x in slots.tensors.items()]
            Saving.of(op, slots, returned).save(ctx, saved, dict(zip(returned, _several(output), strict=True)))

        def pull_back(context: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
            made: Values = self.pull_back(context, cotangents)
            made |= {slot: [made.get(f"{slot}[{i}]") for i in range(count)] for slot, count in context.lists.items()}
            return tuple(map(made.get, schema.names))[: len(context.needs_input_grad)]

        define(self._functional_name, self.forward, returned).register_autograd(pull_back, setup_context=remember)
        define(f"{op.name}_backward", self._backward, None).register_autograd(_refuse_second_derivative)
        if op.updated:
            define(op.name, self.forward, op.outputs, op.updated)


class _Call(NamedTuple):
    registered: Registered
    run: Prepared
    saving: Saving
    updated: dict[str, int]  # the place of each among the inputs


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *tensors: Tensor) -> Any:
        context.registered, run, saving, updated = call
        inputs = [*tensors]
        if not updated:
            saving.save(context, inputs, made := run(inputs))
            return tuple(map(made.get, saving.outputs))
        # The stand-ins come first, since nothing may fail once a pool has advanced.
        stand_ins = {slot: autograd.stand_in(tensors[i]) for slot, i in updated.items()}
        saved = [
            stand_ins[slot].detach() if slot in updated else x for slot, x in zip(saving.inputs, tensors, strict=True)
        ]
        saving.save(context, saved, made := run(inputs) | stand_ins)
        return tuple(map(made.get, saving.outputs))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(context.registered.pull_back(context, cotangents).get, context.saving.inputs)


_apply_eagerly = private.plain_apply(_Eager)


def _several(results: Any) -> tuple[Tensor, ...]:
    """A registered op returns none as None, and one as itself."""
    return () if results is None else results if isinstance(results, tuple) else (results,)


def _is_plain(slots: Slots) -> bool:
    if torch.compiler.is_compiling():
        return False
    if private.is_in_forward_mode():
        autograd.refuse_tangents(slots.tensors.values())
    is_real = PLAIN_TENSORS.issuperset(map(type, slots.tensors.values())) and not slots.first.is_meta
    return is_real and not private.is_intercepted()


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError("jattn's ops have no second derivative")
