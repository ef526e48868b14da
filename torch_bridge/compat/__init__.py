"""Drop-ins for other libraries' attention functions. docs/migration.md lists how they differ from the originals."""

from torch_bridge.compat import (
    causal_conv1d,
    fla,
    flash_attn,
    flash_attn_3,
    flashinfer,
    flex_attention,
    mamba_ssm,
    sdpa,
    seg_la,
)

__all__ = [
    "causal_conv1d",
    "fla",
    "flash_attn",
    "flash_attn_3",
    "flashinfer",
    "flex_attention",
    "mamba_ssm",
    "sdpa",
    "seg_la",
]
