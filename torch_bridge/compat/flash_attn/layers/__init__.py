"""Of flash_attn's layers, only the rotary function."""

from torch_bridge.compat.flash_attn.layers import rotary

__all__ = ["rotary"]
