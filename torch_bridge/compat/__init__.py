"""Drop-ins for other libraries' attention functions. docs/migration.md lists how they differ from the originals."""

from torch_bridge.compat import causal_conv1d, fla, flash_attn, flashinfer, mamba_ssm, seg_la

__all__ = ["causal_conv1d", "fla", "flash_attn", "flashinfer", "mamba_ssm", "seg_la"]
