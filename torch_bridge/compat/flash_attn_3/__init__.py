"""FlashAttention-3's `flash_attn_interface`, and the forks of it in vLLM and SGLang."""

from torch_bridge.compat.flash_attn_3 import flash_attn_interface, sglang, vllm
from torch_bridge.compat.flash_attn_3._install import VERSION, install
from torch_bridge.compat.flash_attn_3.flash_attn_interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__version__ = VERSION

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "install",
    "sglang",
    "vllm",
]
