"""FlashAttention-2, 3 and 4, and torch's other kernel for SDPA."""

from typing import Any

from benchmarks.calls import Call
from benchmarks.masks import Masked
from benchmarks.peers import with_masks
from benchmarks.peers.common import also_training, both_passes, forward_of, jitted, on_tensors, tensors
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs, Softmax


def sdpa(workload: Workload, inputs: Inputs, dtype: str, kernel: str) -> Call | None:
    """Only the flash kernel takes fewer heads of k than of q, so for the other they are repeated beforehand."""
    forward = forward_of(workload)
    if not isinstance(forward, Softmax) or forward.dtype != dtype:
        return None
    if forward.packed or forward.page_size or forward.window or forward.deterministic:
        return None
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = tensors(*inputs[:3])
    repeats = 1 if kernel == "FLASH_ATTENTION" else forward.heads // forward.kv_heads
    k, v = (x.repeat_interleave(repeats, dim=2) for x in (k, v))

    @sdpa_kernel(getattr(SDPBackend, kernel))
    def output() -> Any:
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=forward.causal, enable_gqa=repeats == 1).transpose(1, 2)

    if workload is forward:
        return output
    call = both_passes(output, [q, k, v], *tensors(inputs[-1]))
    return call if repeats == 1 else lambda: call()[:2]  # the others are the gradients of other arrays than jattn's


@also_training
def fa3(workload: Workload, inputs: Inputs) -> Call | None:
    if not isinstance(workload, Softmax) or workload.dim != 128 or (workload.page_size and workload.packed):
        return None
    import flash_attn3_jax as flash

    q, k, v, offsets, *pages = inputs
    mask = {"is_causal": workload.causal, "window_size": (workload.window - 1, 0) if workload.window else (-1, -1)}
    if pages:
        # Splitting is what fills the chip for a few long contexts.
        tiles = len(q) * workload.kv_heads * -(-q.shape[1] * workload.heads // workload.kv_heads // 128)
        splits = max(1, min(132 // tiles, max(workload.kv_lens) // 256))
        splits = 16 if len(set(workload.kv_lens)) > 1 and max(workload.kv_lens) > 16384 else splits

        def paged(q: Any, k: Any, v: Any, table: Any, lengths: Any) -> Any:
            options = {"cache_seqlens": lengths, "page_table": table, "num_splits": splits}
            return flash.flash_mha_with_kvcache(q, k, v, **options, **mask)

        return jitted(paged, q, k, v, *pages)
    if workload.packed:
        longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(workload.q_lens))
        return jitted(flash.flash_mha_varlen, q, k, v, offsets, offsets, **mask, **longest)
    return jitted(flash.flash_mha, q, k, v, **mask)


def fa4(workload: Workload, inputs: Inputs) -> Call | None:
    forward = forward_of(workload)
    if isinstance(forward, Masked):
        return with_masks.fa4(workload, inputs)
    if not isinstance(forward, Softmax) or forward.backend != "mosaic" or forward.dim > 256 or forward.page_size:
        return None
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    window = (forward.window - 1, 0) if forward.window else (None, None)
    options: dict[str, Any] = {"causal": forward.causal, "window_size": window, "deterministic": forward.deterministic}
    attend = flash_attn_func
    if forward.packed:
        attend = flash_attn_varlen_func
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), *tensors(inputs[3]))
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(forward.q_lens))
    return on_tensors(lambda *qkv: attend(*qkv, **options)[0], workload, inputs)
