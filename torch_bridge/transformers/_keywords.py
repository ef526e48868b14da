"""Tells the keywords that a layer means for its attention from those that only pass through it."""

import ast
import functools
import inspect
import sys
import textwrap
from typing import Any

import torch
from torch import Tensor

_HONOURED = frozenset(
    {"scaling", "dropout", "is_causal", "sliding_window", "softcap", "s_aux", "sinks", "position_bias", "indices"}
    | {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "deterministic"}
)
_WITHOUT_EFFECT = frozenset(
    {"max_length_q", "max_length_k", "cache_position", "seq_idx", "num_items_in_batch", "use_cache", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "labels", "shift_labels", "logits_to_keep"}
)
IDLE_IN_DECODE = _WITHOUT_EFFECT | {"position_ids", "is_causal", "sliding_window"}
"""They change nothing for a single query whose mask is given."""

_WITH_EFFECT = frozenset({"block_indices", "head_mask", "alibi", "alibi_slopes"})
_OF_TOWERS = "patch_size", "image_size", "num_mel_bins"


def require_known(layer: Any, given: dict[str, Any]) -> None:
    """A model hands every keyword of its own call down to each layer, so an unknown one need not be for attention."""
    for name, value in given.items():
        if value is None or value is False or name in _HONOURED or name in _WITHOUT_EFFECT:
            continue
        meant = _meant_by(type(layer))
        if name in _WITH_EFFECT or (name in meant if meant else isinstance(value, Tensor)):
            raise NotImplementedError(
                f"jattn does not know what {name!r} does to the attention of {type(layer).__name__}: load this model "
                "with another attn_implementation, such as 'eager'"
            )


def is_in_tower(layer: Any) -> bool:
    """Whether a layer reads images or sound. The offsets of the text's documents reach those layers too."""
    return is_of_tower(getattr(layer, "config", None))


def is_of_tower(config: Any) -> bool:
    if getattr(config, "base_config_key", "") in ("vision_config", "audio_config"):
        return True
    return not hasattr(config, "vocab_size") and any([hasattr(config, name) for name in _OF_TOWERS])  # noqa: C419


@torch.compiler.assume_constant_result
def _meant_by(kind: type) -> tuple[str, ...]:
    return _read_source(kind)


@functools.cache
def _read_source(kind: Any) -> tuple[str, ...]:
    """Returns the keywords that a layer passes by name, and those that its eager attention reads, if it can tell."""
    names: set[str] = set()
    for call in _calls(getattr(kind, "forward", None)):
        if isinstance(call.func, ast.Name) and "interface" in call.func.id:
            names.update(keyword.arg for keyword in call.keywords if keyword.arg)
    eager = getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None)
    if inspect.isfunction(eager):
        names.update(inspect.signature(eager).parameters)
        names.update(constant for constant in eager.__code__.co_consts if isinstance(constant, str))
    return tuple(names)


def _calls(function: Any) -> list[ast.Call]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
