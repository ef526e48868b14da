"""Towers for images and sound whose layers attend within each image or window.

Such a layer has a loop with a call for each, and beside it one packed call that only flash attention gets.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

from torch_bridge.transformers import _keywords

_QUESTION = "is_flash_attention_requested"
_OF_THE_TEXT = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


@functools.cache
def take_the_packed_call(module: ModuleType) -> None:
    """Changes a module of transformers, but only for the towers that are on jattn."""
    layers = [x for x in vars(module).values() if _has_packed_call(x, module)]
    if not layers:
        return
    ask = getattr(module, _QUESTION)

    def wants_packed_call(config: Any = None, *arguments: Any, **keywords: Any) -> bool:
        return (_is_on_jattn(config) and _keywords.is_of_tower(config)) or ask(config, *arguments, **keywords)

    setattr(module, _QUESTION, wants_packed_call)
    for layer in layers:
        layer.forward = _without_the_texts_offsets(layer.forward)
        layer.jattn_packs = True


def _has_packed_call(layer: Any, module: ModuleType) -> bool:
    if not isinstance(layer, type) or layer.__module__ != module.__name__ or "forward" not in vars(layer):
        return False
    code = getattr(inspect.unwrap(vars(layer)["forward"]), "__code__", None)
    return code is not None and "cu_seqlens" in code.co_varnames and {_QUESTION, "split"} <= set(code.co_names)


def _is_on_jattn(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == "jattn"


def _without_the_texts_offsets(forward: Any) -> Any:
    """A model hands those down to its towers too, where they would meet the layer's own of the same names."""

    @functools.wraps(forward)
    def own_forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_on_jattn(self.config):
            keywords = {name: x for name, x in keywords.items() if name not in _OF_THE_TEXT}
        return forward(self, *arguments, **keywords)

    return own_forward
