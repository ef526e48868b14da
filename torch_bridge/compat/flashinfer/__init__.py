"""FlashInfer's cuDNN entry points. As there, they are in `cudnn`, and also in `prefill` and `decode`."""

from torch_bridge.compat.flashinfer import cudnn, decode, prefill
from torch_bridge.compat.flashinfer.cudnn import cudnn_batch_decode_with_kv_cache, cudnn_batch_prefill_with_kv_cache

__all__ = ["cudnn", "cudnn_batch_decode_with_kv_cache", "cudnn_batch_prefill_with_kv_cache", "decode", "prefill"]
