"""flash_attn keeps its rotary kernel under this name. Nothing here uses Triton."""

from torch_bridge.compat.flash_attn.ops.triton import rotary

__all__ = ["rotary"]
