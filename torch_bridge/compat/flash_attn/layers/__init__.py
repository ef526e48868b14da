"""Of flash_attn's layers, only rotary embedding."""

from torch_bridge.compat.flash_attn.layers import rotary

__all__ = ["rotary"]
