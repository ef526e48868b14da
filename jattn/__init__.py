"""Attention for hybrid language models: softmax attention, linear attention and merges, as JAX ops."""

from jattn._append import append_kv, commit_kv, rotary_append_kv
from jattn._append_attention import append_attention
from jattn._attention import attention, paged_attention, varlen_attention
from jattn._backend import FallbackWarning
from jattn._cache import PagedKVCache
from jattn._calibrate import calibrate_kv
from jattn._checks import checking
from jattn._collective._attention import ring_attention
from jattn._collective._linear import ring_linear_attention
from jattn._collective._spread import local_page_table, spread_paged_attention
from jattn._conventions import dot_product_attention, flax_attention
from jattn._drafts import commit_linear_attention, commit_snapshots, verify_linear_attention
from jattn._latent import mla_append, mla_attention
from jattn._latent_cache import LatentCache
from jattn._linear import linear_attention, segmented_linear_attention
from jattn._merge import merge_states
from jattn._rotary import apply_rotary, rotary_tables

__version__ = "0.2.0"

__all__ = [
    "FallbackWarning",
    "LatentCache",
    "PagedKVCache",
    "append_attention",
    "append_kv",
    "apply_rotary",
    "attention",
    "calibrate_kv",
    "checking",
    "commit_kv",
    "commit_linear_attention",
    "commit_snapshots",
    "dot_product_attention",
    "flax_attention",
    "linear_attention",
    "local_page_table",
    "merge_states",
    "mla_append",
    "mla_attention",
    "paged_attention",
    "ring_attention",
    "ring_linear_attention",
    "rotary_append_kv",
    "rotary_tables",
    "segmented_linear_attention",
    "spread_paged_attention",
    "varlen_attention",
    "verify_linear_attention",
]
