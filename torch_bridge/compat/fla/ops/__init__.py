"""FLA's ops. q, k and v are [batch, length, heads, dim], and a gate `g` is the logarithm of what a token leaves."""

from torch_bridge.compat.fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from torch_bridge.compat.fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from torch_bridge.compat.fla.ops.gla import chunk_gla, fused_recurrent_gla
from torch_bridge.compat.fla.ops.kda import chunk_kda, fused_recurrent_kda
from torch_bridge.compat.fla.ops.lightning_attn import chunk_lightning_attn, fused_recurrent_lightning_attn
from torch_bridge.compat.fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_lightning_attn",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "fused_recurrent_simple_gla",
]
