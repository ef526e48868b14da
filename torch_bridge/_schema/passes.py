"""An op's forward and backward pass, each as a JAX function of slots with outputs whose types are known beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from jattn._transforms import rewrite
from pallas_kernels.core.jax_private import keeping_64_bits
from pallas_kernels.core.sizes import example
from torch_bridge._schema import roles
from torch_bridge._schema.descriptions import CHECKPOINT_NAMES, Op, TensorAxes
from torch_bridge._schema.pages import head_dim
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots, Values, listed
from torch_bridge._tensors import operands
from torch_bridge._tensors.context import keeping_context

type Types = dict[str, tuple[tuple[Any, ...], torch.dtype]]
type Arrays = dict[str, Array]

_HEADS = roles.Heads()
_COMPACT = roles.Compact()
_UNREAD = roles.Unread()


class ForwardPass:
    """An op's forward pass. With the static `saves`, it also returns the extras."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.updated = op.updated

    def role(self, slot: str) -> Role:
        return self.op.role(slot)

    def axes(self, slots: Slots) -> TensorAxes:
        return self.op.axes(slots)

    def types(self, slots: Slots) -> Types:
        """Sizes may be symbolic."""
        axes = self.op.axes(slots)
        sizes = dict(axes.sizes or {})
        for slot, tensor in slots.tensors.items():
            names = axes.inputs.get(slot, "").split()
            if len(names) == tensor.ndim and isinstance(role := self.role(slot), roles.Activation | roles.Indices):
                shape = (size - getattr(role, "extra", 0) for size in tensor.shape)
                sizes = dict(zip(names, shape, strict=True)) | sizes
        if "cache_v" in slots.tensors and slots.tensors["cache_v"].ndim == 4:
            sizes["value_dim"] = head_dim(slots.tensors["cache_v"])
        outputs = axes.results | (axes.extras if slots.statics.get("saves") else {})
        if not all(name in sizes for names in outputs.values() for name in names.split()):
            self.validate(slots)
        parts = [x.dtype for x in listed("outs", slots.tensors) or [slots.tensors.get("q", slots.first)]]
        dtype = functools.reduce(torch.promote_types, parts)
        dtype = slots.statics.get("out_dtype") or operands.output_type(dtype)
        dtypes = axes.dtypes or {"out": dtype}
        return {
            output: (tuple(sizes[name] for name in names.split()), dtypes.get(output, torch.float32))
            for output, names in outputs.items()
        }

    @keeping_context
    def validate(self, slots: Slots) -> None:
        """Raises what the JAX op would."""
        types = {
            slot: jax.ShapeDtypeStruct(
                tuple(map(example, x.shape)), operands.jax_dtype(slot, self.role(slot).dtype(slot, x))
            )
            for slot, x in slots.tensors.items()
        }
        with keeping_64_bits():
            jax.eval_shape(lambda arrays: self.op.on_arrays(arrays | slots.statics), types)

    def run(self, arrays: Arrays, slots: Slots) -> Arrays:
        """`slots` serves only for its statics and its shapes."""
        if not slots.statics.get("saves"):
            return self.results(arrays, slots)
        first = next(slot for slot in arrays if isinstance(self.role(slot), roles.Activation))
        named: Arrays = {}

        def differentiated(arrays: Arrays) -> Arrays:
            return jax.vjp(lambda x: self.results(arrays | {first: x}, slots), arrays[first])[0]

        results = _with_outputs(differentiated, named.setdefault)(arrays)
        for name, (shape, _) in self.types(slots).items():
            if name not in results:  # a call with nothing to compute names nothing
                results[name] = named[name].reshape(shape) if name in named else jnp.zeros(shape, jnp.float32)
        return results

    def results(self, arrays: Arrays, slots: Slots) -> Arrays:
        made = self.op.on_arrays(arrays | slots.statics)
        names = list(self.op.axes(slots).results)
        updated = self.op.updated_among(arrays)
        if self.op.internal:
            return {name: made[name] for name in (*names, *updated)}
        made = list(made) if isinstance(made, tuple) else [made]
        if not updated:
            return dict(zip(names, made, strict=True))
        new = roles.cache_slots(made.pop()) if "cache" in self.op.updates else {updated[0]: made.pop()}
        return dict(zip(names, made, strict=True)) | {slot: new[slot] for slot in updated}


class BackwardPass:
    """An op's backward pass. Its slots add the kept outputs, "d_NAME" for each cotangent, and the static `wanted`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.updated = list[str]()
        self._forward = ForwardPass(op)

    def role(self, slot: str) -> Role:
        name = slot.removeprefix("d_")
        if name in self.op.updated:
            return _UNREAD if slot == name else _COMPACT
        if name in self.op.outputs:
            return _HEADS if name == "out" else _COMPACT
        return self.op.role(slot)

    def axes(self, slots: Slots) -> TensorAxes:
        axes = self.op.axes(slots)
        outputs = axes.results | axes.extras
        return axes._replace(inputs=axes.inputs | outputs | {f"d_{name}": names for name, names in outputs.items()})

    def types(self, slots: Slots) -> Types:
        wanted = ((slot, slots.tensors[slot]) for slot in slots.statics["wanted"])
        return {slot: (tuple(x.shape), self.role(slot).dtype(slot, x)) for slot, x in wanted}

    def validate(self, slots: Slots) -> None:
        """Does nothing, since the forward pass has validated the call."""

    def run(self, arrays: Arrays, slots: Slots) -> Arrays:
        """The forward pass is traced again, and drops out because what it names is given."""

        def pull_back(arrays: Arrays) -> Arrays:
            def with_cotangents(chosen: Arrays) -> Arrays:
                results = self._forward.results(arrays | chosen, slots)
                return {f"d_{name}": x for name, x in results.items() if f"d_{name}" in arrays}

            results, back = jax.vjp(with_cotangents, {slot: arrays[slot] for slot in slots.statics["wanted"]})
            return back({name: arrays[name] for name in results})[0]

        return _with_outputs(pull_back, lambda name, x: arrays[name].reshape(x.shape) if name in arrays else x)(arrays)


type Pass = ForwardPass | BackwardPass


def _with_outputs(function: Callable[[Values], Arrays], change: Callable[[str, Array], Array]) -> Any:
    pending = {name: iter(outputs) for name, outputs in CHECKPOINT_NAMES.items()}
    return rewrite.with_names(function, lambda name, x: change(next(pending[name]), x))
