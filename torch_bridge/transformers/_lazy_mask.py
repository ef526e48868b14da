"""A mask that is eager attention's to whatever uses it, but that jattn reads without ever building it.

Models add to their masks, slice them, extend them and write to them, so nothing less than a true one is safe.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_bridge._masks.recorded import Recorded
from torch_bridge._tensors import private
from torch_bridge.transformers._description import Description

_aten = torch.ops.aten
_ALIASES = _aten.alias.default, _aten.detach.default
_COPIES = _aten.clone.default, _aten._to_copy.default
_TENSORS = Description._fields[1:-1]
_OF_RULE = "of_rule_"


@dataclass
class State:
    """The state that a mask shares with its aliases."""

    description: Description
    built: Tensor | None = None  # once a view of it exists or it was written to, only this tells the truth
    is_traced_input: bool = False
    remembered: dict[str, Any] = field(default_factory=dict)  # between the layers of one forward pass


class LazyMask(Tensor):
    """It is [batch, 1, queries, keys], with 0 for a visible key and the type's lowest number for the others."""

    state: State
    anchor: Tensor  # it is empty: a tracer needs at least one tensor inside

    def __new__(cls, state: State, anchor: Tensor, shape: Any) -> "LazyMask":
        mask: LazyMask = private.without_memory(cls, shape, anchor.dtype, anchor.device)
        mask.state = state
        mask.anchor = anchor
        return mask

    def __getattr__(self, name: str) -> Any:
        """A tracer reads the inner tensors as attributes."""
        if name == "built":
            return self.state.built
        if name in _TENSORS:
            return getattr(self.state.description, name)
        if name.startswith(_OF_RULE) and (rule := self.state.description.rule) is not None:
            return rule.tensors[int(name.removeprefix(_OF_RULE))]
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"LazyMask({list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def data_ptr(self) -> int:
        """Builds the mask, for a kernel that the model launches itself."""
        return self.dense(shared=True).data_ptr()

    def dense(self, *, shared: bool = False) -> Tensor:
        """Builds the mask. If it is to be `shared`, whoever gets it may change it."""
        state = self.state
        if state.built is not None:
            return state.built
        visible = state.description.visible(tuple(self.shape), self.device)
        built = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        built = built.masked_fill(visible, 0)
        if shared:
            state.built = built
        return built

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        first = arguments[0] if arguments else None
        if isinstance(first, LazyMask) and first.state.built is None:
            if op in _ALIASES or _changes_nothing(op, first, *arguments[1:]):
                return LazyMask(first.state, first.anchor, first.shape)
            if op in _COPIES and keywords.get("dtype") in (None, first.dtype):
                return first._copy(keywords.get("device") or first.device)
        shared = private.writes_or_views(op)
        given, named = private.map_only(LazyMask, lambda mask: mask.dense(shared=shared), (arguments, keywords))
        result = op(*given, **named)
        return first if isinstance(first, LazyMask) and result is given[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, str | None]]:
        """The tensors of a graph's input must be the same ones after the graph."""
        state = self.state
        names = [name for name in _TENSORS if getattr(state.description, name) is not None]
        names += ["built"] if state.built is not None and not state.is_traced_input else []
        rule = state.description.rule
        names += [f"{_OF_RULE}{i}" for i in range(0 if rule is None else len(rule.tensors))]
        return ["anchor", *names], (state.description.causal, None if rule is None else rule.text)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], statics: Any, shape: Any, _strides: Any) -> "LazyMask":
        causal, text = statics
        of_rule = tuple(tensors[f"{_OF_RULE}{i}"] for i in range(sum(name.startswith(_OF_RULE) for name in tensors)))
        rule = None if text is None else Recorded(text, of_rule)
        description = Description(causal, **{name: tensors[name] for name in _TENSORS if name in tensors}, rule=rule)
        anchor = tensors["anchor"]
        is_traced_input = private.is_virtual(anchor) and "built" not in tensors
        return LazyMask(State(description, tensors.get("built"), is_traced_input), anchor, shape)

    def _copy(self, device: torch.device) -> "LazyMask":
        moved = private.map_only(Tensor, lambda x: x.to(device), self.state.description)
        return LazyMask(State(moved), self.anchor.to(device), self.shape)


@torch.compiler.allow_in_graph
def lazy_mask(anchor: Tensor, shape: tuple[int, ...], parts: Any, rule: Any) -> Tensor:
    """`anchor` is an empty tensor with the mask's type and device. The others are its description, as plain tuples."""
    description = Description(*parts)._replace(rule=Recorded(rule[0], tuple(rule[1])) if rule else None)
    return LazyMask(State(description), anchor, shape)


def _changes_nothing(op: Any, mask: Tensor, *arguments: Any) -> bool:
    """Many layers cut their mask to their keys, which are all of them."""
    if op is not _aten.slice.Tensor:
        return False

    def is_whole(axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> bool:
        return bool(not start and step == 1 and (end is None or end >= mask.shape[axis]))

    return is_whole(*arguments)
