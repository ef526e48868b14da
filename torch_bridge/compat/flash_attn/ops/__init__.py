"""Of flash_attn's other ops, only rotary embedding."""

from torch_bridge.compat.flash_attn.ops import triton

__all__ = ["triton"]
