"""Says what changes in the classes of transformers' layers that attend to latents or to chosen keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_bridge.transformers import _blocks, _indexers, _latents, _packing
from torch_bridge.transformers._indexers import INDEXER

LATENT = "latent attention"
CHOSEN = "attention on chosen keys"
GROUPS = "attention on groups of keys"

type Rebind = Callable[[Any, dict[str, Any]], Callable[..., Any]]
"""Copies a function, with other values for some of its globals."""


class Change(NamedTuple):
    kind: str
    members: dict[str, Any]


def change_of(layer: Any, rebind: Rebind) -> Change | None:
    """Returns None for any other class, and for one whose code has a form that jattn does not know."""
    if not layer.__module__.startswith("transformers.models."):
        return None
    match layer.__name__:
        case "DeepseekV3Attention" if hasattr(layer, "expand_kv"):
            return Change(LATENT, _absorbing(layer))
        case "DeepseekV32Attention" | "GlmMoeDsaAttention" if hasattr(layer, "expand_kv"):
            return Change(CHOSEN, _absorbing(layer) | {"forward": _on_indices(layer, rebind)})
        case "DeepseekV32Indexer" | "GlmMoeDsaIndexer":
            known = (x for x in (_indexers.by_counts, _indexers.by_pairs) if _names(x) == _names(layer.forward))
            return next((Change(INDEXER, {"forward": forward}) for forward in known), None)
        case "DeepseekV4IndexerScorer" if _names(_indexers.lazy_scores) == _names(layer.forward):
            return Change(INDEXER, {"forward": _indexers.lazy_scores})
        case "DeepseekV4Attention":
            return Change(GROUPS, {"forward": _handing_on_mask(layer), "jattn_serve": _latents.compressed})
        case "MiniMaxM3VLAttention":
            return Change(GROUPS, {"forward": _handing_on_mask(layer), "jattn_serve": _blocks.with_layer_mask})
    return None


def _names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _absorbing(layer: Any) -> dict[str, Any]:
    return {"expand_kv": _latents.keep_latents, "jattn_expand": layer.expand_kv, "jattn_serve": _latents.absorbed}


def _on_indices(layer: Any, rebind: Rebind) -> Callable[..., Any]:
    """The indices say all about the keys, so no mask is made of them."""
    without_mask = rebind(layer.forward, {"build_attention_mask_from_topk": lambda *_, **__: None})

    @functools.wraps(layer.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.config._attn_implementation != "jattn":
            return layer.forward(self, *arguments, **keywords)
        documents = _packing.rows_for(CHOSEN, keywords)
        mask = keywords.get("attention_mask")
        if documents is not None and isinstance(mask, Tensor) and mask.ndim == 4:
            keywords["attention_mask"] = _indexers.with_documents(mask, documents)
        return without_mask(self, *arguments, **keywords)

    return forward


def _handing_on_mask(layer: Any) -> Callable[..., Any]:
    @functools.wraps(layer.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.config._attn_implementation == "jattn":
            keywords[_latents.LAYER_MASK] = keywords.get("attention_mask")
        return layer.forward(self, *arguments, **keywords)

    return forward
