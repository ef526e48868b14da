"""flash_attn 2.8's functions, and those of its compiled backend."""

from torch_bridge.compat.flash_attn import bert_padding, flash_attn_interface, layers, ops
from torch_bridge.compat.flash_attn._backend import bwd, fwd, fwd_kvcache, varlen_bwd, varlen_fwd
from torch_bridge.compat.flash_attn._install import VERSION, install
from torch_bridge.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = VERSION

__all__ = [
    "bert_padding",
    "bwd",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fwd",
    "fwd_kvcache",
    "install",
    "layers",
    "ops",
    "varlen_bwd",
    "varlen_fwd",
]
