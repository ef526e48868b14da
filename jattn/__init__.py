"""Attention for hybrid language models: softmax attention, linear attention and merges, as JAX ops."""

from jattn._attention import attention, paged_attention, varlen_attention
from jattn._backend import FallbackWarning
from jattn._cache import PagedKVCache, append_kv
from jattn._checking import checking
from jattn._linear import linear_attention, segmented_linear_attention
from jattn._merge import merge_states

__all__ = [
    "FallbackWarning",
    "PagedKVCache",
    "append_kv",
    "attention",
    "checking",
    "linear_attention",
    "merge_states",
    "paged_attention",
    "segmented_linear_attention",
    "varlen_attention",
]
