"""jattn's ops, and any JAX function, as differentiable torch functions that copy nothing."""

from collections.abc import Callable

try:
    from torch import Tensor
except ImportError as error:
    raise ImportError("torch_bridge needs PyTorch: pip install 'jattn[torch]'", name="torch") from error

from torch_bridge import compat as compat
from torch_bridge import transformers as transformers
from torch_bridge._cache import PagedKVCache, calibrate_kv
from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops import result_types
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge._ops.precompile import precompile
from torch_bridge._ops.rotary import rotary_tables
from torch_bridge._tensors import context, settings
from torch_bridge._tensors.dlpack import to_jax, to_torch
from torch_bridge._tensors.settings import configure
from torch_bridge._wrap.api import wrap

attention: result_types.Attention = FUNCTIONS["attention"]
varlen_attention: result_types.Attention = FUNCTIONS["varlen_attention"]
paged_attention: result_types.Attention = FUNCTIONS["paged_attention"]
append_kv: Callable[..., PagedKVCache] = FUNCTIONS["append_kv"]
append_attention: result_types.AppendAttention = FUNCTIONS["append_attention"]
merge_states: Callable[..., tuple[Tensor, Tensor]] = FUNCTIONS["merge_states"]
linear_attention: Callable[..., tuple[Tensor, Tensor]] = FUNCTIONS["linear_attention"]
segmented_linear_attention: Callable[..., tuple[Tensor, Tensor]] = FUNCTIONS["segmented_linear_attention"]
causal_conv: Callable[..., tuple[Tensor, Tensor]] = FUNCTIONS["causal_conv"]
segmented_causal_conv: Callable[..., tuple[Tensor, Tensor]] = FUNCTIONS["segmented_causal_conv"]
apply_rotary: Callable[..., Tensor] = FUNCTIONS["apply_rotary"]
rotary_append_kv: Callable[..., tuple[Tensor, PagedKVCache]] = FUNCTIONS["rotary_append_kv"]
commit_kv: Callable[..., PagedKVCache] = FUNCTIONS["commit_kv"]
verify_linear_attention: result_types.Verify = FUNCTIONS["verify_linear_attention"]
commit_linear_attention: Callable[..., Tensor] = FUNCTIONS["commit_linear_attention"]
commit_snapshots: Callable[..., Tensor] = FUNCTIONS["commit_snapshots"]
mla_append: result_types.LatentAppend = FUNCTIONS["mla_append"]
mla_attention: result_types.Attention = FUNCTIONS["mla_attention"]
append_latents: Callable[..., LatentCache] = FUNCTIONS["append_latents"]
select_keys: Callable[..., Tensor] = FUNCTIONS["select_keys"]

__all__ = [
    "LatentCache",
    "PagedKVCache",
    "append_attention",
    "append_kv",
    "append_latents",
    "apply_rotary",
    "attention",
    "calibrate_kv",
    "causal_conv",
    "commit_kv",
    "commit_linear_attention",
    "commit_snapshots",
    "configure",
    "linear_attention",
    "merge_states",
    "mla_append",
    "mla_attention",
    "paged_attention",
    "precompile",
    "rotary_append_kv",
    "rotary_tables",
    "segmented_causal_conv",
    "segmented_linear_attention",
    "select_keys",
    "to_jax",
    "to_torch",
    "varlen_attention",
    "verify_linear_attention",
    "wrap",
]

settings.leave_memory_to_torch()
context.obey_visible_devices()
