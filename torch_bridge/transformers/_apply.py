"""Puts the attention of one model on jattn, and says what it has left."""

import collections
import copy
import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch.nn import Conv1d

from torch_bridge.transformers import _layers, _sparse
from torch_bridge.transformers._packing import PackingHooks

SOFTMAX = "softmax attention"

# These are in the name of a recurrent layer's class, or of a function that it calls.
_RECURRENT = re.compile(
    r"Mamba\w*Mixer|Rglru|RecurrentBlock|Rwkv\w*Attention|xLSTMLayer|ShortConv|DeltaNet|causal_conv1d"
)
_MAMBA = "Mamba-1 has a decay for each entry of its state, for which jattn has no scan"


@dataclass(frozen=True)
class Layers:
    """A model's layers that mix tokens, by their names in `named_modules()`."""

    served: dict[str, tuple[str, ...]]
    """What jattn computes of each, such as "softmax attention", or "convolution" and "delta rule"."""
    unserved: dict[str, str]
    """Why it does not serve each of the others."""

    def __str__(self) -> str:
        lines = [f"served: {' and '.join(kinds)}" for kinds in self.served.values()]
        lines += [f"not served: {reason}" for reason in self.unserved.values()]
        return "\n".join(f"{count} x {line}" for line, count in collections.Counter(lines).items()) or "no attention"


def serve(model: Any, base: type[Any], config: type[Any]) -> Layers:
    """`base` and `config` are the classes from which transformers' models and configurations derive."""
    owners = {name: module for name, module in model.named_modules() if isinstance(module, base)}
    if not owners:
        raise TypeError(f"model must be or hold a transformers.PreTrainedModel, got {type(model).__name__}")
    _copy_configs(model, config)
    for name, owner in owners.items():
        if not any(_is_within(name, other) for other in owners):
            owner.set_attn_implementation("jattn")

    layers = Layers({}, {})
    recurrent = [name for name, module in model.named_modules() if name not in owners and _judge(name, module, layers)]
    for name in layers.unserved.keys() & {outer for own in (*layers.served, *layers.unserved) for outer in _outer(own)}:
        del layers.unserved[name]

    for name, owner in owners.items():
        within = [layer for layer in recurrent if _is_within(layer, name)]
        inner_owners = [other for other in owners if _is_within(other, name)]
        # A model that names the positions passes them on to the models that it holds. Another might drop them.
        if "position_ids" in inspect.signature(owner.forward).parameters:
            within = [layer for layer in within if not any(_is_within(layer, other) for other in inner_owners)]
        if within and not vars(owner).get("_has_packing_hooks"):
            kinds = frozenset(kind for layer in within for kind in layers.served.get(layer, ()))
            leaking = (x for x in within if x in layers.unserved or _sparse.GROUPS in layers.served[x])
            classes = tuple(type(model.get_submodule(x)).__name__ for x in leaking)
            PackingHooks.attach(owner, kinds, classes, adds_offsets=_sparse.CHOSEN not in kinds)
            owner._has_packing_hooks = True
    return layers


def _copy_configs(model: Any, config: type[Any]) -> None:
    """Models that were built from one configuration share it, and it names their attention."""
    copies: dict[int, Any] = {}
    held = [
        (module, name, x) for module in model.modules() for name, x in vars(module).items() if isinstance(x, config)
    ]
    for module, name, original in held:
        setattr(module, name, copy.deepcopy(original, copies))


def _judge(name: str, module: Any, layers: Layers) -> bool:
    """Serves a module if it can, and enters it if it mixes tokens. Returns whether it does so without a mask."""
    layer = _layers.served_base(type(module))
    names = _layers.names_used_by(layer.forward)
    is_on_jattn = getattr(getattr(module, "config", None), "_attn_implementation", "jattn") == "jattn"
    if is_on_jattn and (change := _layers.sparse_change(layer)) is not None:
        _change_class(module, _layers.served_class(layer))
        layers.served[name] = (change.kind,)
        return change.kind in (_sparse.CHOSEN, _sparse.GROUPS)
    if kinds := _layers.kinds_of(layer):
        reason = _MAMBA if "mamba_selective_scan" in names else _layers.obstacle(layer)
        if reason is None:
            _change_class(module, _layers.served_class(layer))
            layers.served[name] = kinds
        else:
            layers.unserved[name] = reason
        return True
    if any(isinstance(part, Conv1d) and part.kernel_size[0] > 1 for part in module.children()):
        layers.unserved[name] = f"{layer.__name__} has a convolution of its own"
        return True
    if layer.__name__ == "Glm5NextTextIndexer":
        layers.unserved[name] = f"{layer.__name__} pools keys itself"
        return True
    if "ALL_ATTENTION_FUNCTIONS" in names:
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if chosen == "jattn":
            layers.served[name] = (SOFTMAX,)
        else:
            layers.unserved[name] = f"transformers keeps it on attn_implementation={chosen!r}"
    elif any(map(_RECURRENT.search, (layer.__name__, *(x for x in names if x.islower())))):
        layers.unserved[name] = f"{layer.__name__} has a recurrence of its own"
        return True
    elif layer.__name__.endswith("Attention"):
        layers.unserved[name] = f"{layer.__name__} computes attention itself"
    return False


def _change_class(module: Any, served: type[Any]) -> None:
    """accelerate's hooks keep a module's `forward` on the module itself."""
    module.__class__ = served
    for name in ("_old_forward", "forward"):
        if getattr(vars(module).get(name), "__func__", None) is _layers.served_base(served).forward:
            setattr(module, name, served.forward.__get__(module))


def _is_within(name: str, outer: str) -> bool:
    return outer in _outer(name)


def _outer(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts))]
