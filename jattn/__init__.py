"""Attention for hybrid language models: softmax attention, linear attention and merges, as JAX ops."""

from jattn._backends.dispatch import FallbackWarning
from jattn._cache import PagedKVCache
from jattn._calibrate import calibrate_kv
from jattn._collective.ring_attention import ring_attention
from jattn._collective.ring_convolution import ring_causal_conv
from jattn._collective.ring_linear import ring_linear_attention
from jattn._collective.spread import local_page_table, spread_paged_attention
from jattn._inputs.checks import checking
from jattn._latent_cache import LatentCache
from jattn._linear.api import linear_attention, segmented_linear_attention
from jattn._linear.convolution import causal_conv, segmented_causal_conv
from jattn._linear.drafts import commit_linear_attention, commit_snapshots, verify_linear_attention
from jattn._masks.block_mask import BlockMask, block_mask
from jattn._serving.append import append_kv, commit_kv, rotary_append_kv
from jattn._serving.append_attention import append_attention
from jattn._serving.latent import mla_attention
from jattn._serving.latent_append import append_latents, mla_append
from jattn._serving.rotary import apply_rotary, rotary_tables
from jattn._serving.selection import select_keys
from jattn._softmax.api import attention, paged_attention, varlen_attention
from jattn._softmax.jax_and_flax import dot_product_attention, flax_attention
from jattn._softmax.merge import merge_states

__version__ = "0.2.0"

__all__ = [
    "BlockMask",
    "FallbackWarning",
    "LatentCache",
    "PagedKVCache",
    "append_attention",
    "append_kv",
    "append_latents",
    "apply_rotary",
    "attention",
    "block_mask",
    "calibrate_kv",
    "causal_conv",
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
    "ring_causal_conv",
    "ring_linear_attention",
    "rotary_append_kv",
    "rotary_tables",
    "segmented_causal_conv",
    "segmented_linear_attention",
    "select_keys",
    "spread_paged_attention",
    "varlen_attention",
    "verify_linear_attention",
]
