"""Both entry points."""

from torch_bridge.compat.flashinfer.decode import cudnn_batch_decode_with_kv_cache
from torch_bridge.compat.flashinfer.prefill import cudnn_batch_prefill_with_kv_cache

__all__ = ["cudnn_batch_decode_with_kv_cache", "cudnn_batch_prefill_with_kv_cache"]
