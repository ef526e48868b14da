"""What a forward pass leaves for its backward pass. It is the same at every size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_bridge._ops.plan import Tensors
from torch_bridge._schema.descriptions import Op
from torch_bridge._schema.slots import Slots, Values


class Saving(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    keeps: list[str]  # what is saved after the inputs, which need not be among the outputs
    without_gradient: list[str]  # among the outputs
    wanted: tuple[str, ...]  # the inputs that get a gradient
    statics: Values

    @classmethod
    def of(cls, op: Op, slots: Slots, outputs: list[str]) -> "Saving":
        statics = dict(slots.statics)
        if not statics.pop("saves"):
            raise ValueError(f"jattn::{op.name} has no gradient with saves=False")
        if (rate := slots.tensors.get("dropout_rate_tensor")) is not None and rate.requires_grad:
            raise NotImplementedError("dropout_rate has no gradient: detach it")
        axes = op.axes(slots)
        with_gradient = {*axes.results, *op.updated_among(slots.tensors)} - {"max_logit"}
        return cls(
            inputs=list(slots.tensors),
            outputs=outputs,
            keeps=[name for name in op.keeps if name in axes.results | axes.extras],
            without_gradient=[name for name in outputs if name not in with_gradient],
            wanted=tuple(slot for slot, x in slots.tensors.items() if x.requires_grad and op.role(slot).differentiable),
            statics=statics,
        )

    def save(self, context: Any, inputs: Sequence[Tensor], made: Tensors) -> None:
        context.saving = self
        context.save_for_backward(*inputs, *map(made.get, self.keeps))
        if self.without_gradient:
            context.mark_non_differentiable(*map(made.get, self.without_gradient))
        context.set_materialize_grads(False)

    def for_backward(self, context: Any, cotangents: Sequence[Tensor | None]) -> Slots | None:
        """Returns None if there is nothing to compute."""
        named = zip(self.outputs, cotangents, strict=True)
        given = {f"d_{name}": x for name, x in named if x is not None and name not in self.without_gradient}
        if not given or not self.wanted:
            return None
        saved = dict(zip([*self.inputs, *self.keeps], context.saved_tensors, strict=True))
        return Slots(saved | given, self.statics | {"wanted": self.wanted})
