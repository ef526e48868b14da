"""Models whose layers compute attention themselves, and never ask transformers for an implementation."""

import functools
import logging
import sys
from typing import Any

from torch_bridge.transformers import _towers

_logger = logging.getLogger("transformers.jattn")  # so it follows transformers' verbosity


@functools.cache
def serve_own_attention(base: Any) -> None:
    """Such a model runs its eager code. Under another name it would fail to find its layers, or skip its mask."""
    original = base.get_correct_attn_implementation

    @functools.wraps(original)
    def choose(model: Any, requested_attention: str | None, *arguments: Any, **keywords: Any) -> str:
        chosen: str = original(model, requested_attention, *arguments, **keywords)
        if chosen != "jattn":
            return chosen
        module = sys.modules.get(type(model).__module__)
        if module is None:
            return chosen
        if module.__name__.startswith("transformers.models.") and not model._can_set_attn_implementation():
            _report(module.__name__.split(".")[2])
            return "eager"
        _towers.take_the_packed_call(module)
        for name, layers in vars(module).items():  # in a model of which only some parts have their own
            if name.endswith("_ATTENTION_CLASSES") and isinstance(layers, dict) and "eager" in layers:
                layers.setdefault("jattn", layers["eager"])
        return chosen

    base.get_correct_attn_implementation = choose


@functools.cache
def _report(model: str) -> None:
    _logger.warning("%s computes attention itself, so it runs with attn_implementation='eager' and not on jattn", model)
