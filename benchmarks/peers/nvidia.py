"""cuDNN, through JAX and through its own frontend."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.calls import Call
from benchmarks.latent import SCALE
from benchmarks.peers.common import also_training, forward_of, jax_mask, jitted, tensors
from benchmarks.serving import Fp8
from benchmarks.sparse import Chosen
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs, Softmax

_FP8_WEIGHT_SCALE = 448.0  # a weight of 1 becomes the largest number


@also_training
def cudnn(workload: Workload, inputs: Inputs) -> Call | None:
    if isinstance(workload, Fp8):
        return _cudnn_fp8(workload, inputs)
    if not isinstance(workload, Softmax) or (workload.page_size and max(workload.q_lens) > 1):
        return None
    if workload.page_size and (len(set(workload.kv_lens)) > 1 or workload.window):
        return None  # it needs a page for every entry of the table, and its window starts at key 0
    from jax._src.cudnn import fused_attention_stablehlo as fused  # the packed and paged forms are not public

    q, k, v, offsets, *pages = inputs
    options: dict[str, Any] = {"scale": workload.dim**-0.5}
    if pages:
        table = pages[0][:, None, :, None]
        lengths = pages[1]
        arrays = q, k, v, jnp.ones_like(lengths), lengths, table, table
        return jitted(fused.paged_attention, *arrays, mask_type=fused.MaskType.PADDING, **options)
    if not workload.packed:
        return jitted(jax.nn.dot_product_attention, q, k, v, implementation="cudnn", **jax_mask(workload))

    def packed(q: Any, k: Any, v: Any, lengths: Any, offsets: Any) -> Any:
        mask = fused.MaskType.PADDING_CAUSAL if workload.causal else fused.MaskType.PADDING
        sizes = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        return fused.dot_product_attention(q, k, v, mask_type=mask, **sizes, **options)

    return jitted(packed, *(x[None] for x in (q, k, v, jnp.diff(offsets), offsets)))


def _cudnn_fp8(workload: Fp8, inputs: Inputs) -> Call:
    """It has one descale for all heads, and gives its output in fp8 too. That is checked after its scale is undone."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    descale = float(inputs[3][0, 0])
    numbers = dict.fromkeys(fused.fp8_params_keys, 1.0) | dict.fromkeys(
        ("descale_q", "descale_k", "descale_v"), descale
    )
    numbers |= {"scale_s": _FP8_WEIGHT_SCALE, "descale_s": 1 / _FP8_WEIGHT_SCALE, "scale_o": workload.output_scale}
    mask = fused.MaskType.CAUSAL if workload.base.causal else fused.MaskType.NO_MASK

    def attend(q: Array, k: Array, v: Array, scales: dict[str, Array]) -> Array:
        options: dict[str, Any] = {"scale": workload.base.dim**-0.5, "use_fp8": True, "fp8_params": scales}
        return fused.dot_product_attention(q, k, v, mask_type=mask, **options)[0]

    return jitted(attend, *inputs[:3], {name: jnp.full((1, 1, 1, 1), number) for name, number in numbers.items()})


def cudnn_frontend(workload: Workload, inputs: Inputs) -> Call | None:
    """It takes q in one piece, and the cache's rows in their order."""
    forward = forward_of(workload)
    if not isinstance(forward, Chosen) or forward.count is None or forward.dtype != "bfloat16":
        return None
    import torch
    from cudnn import deepseek_sparse_attention as dsa

    q_latent, q_rope, cache, table, _, indices = inputs[:6]
    arrays = jnp.concatenate([q_latent, q_rope], -1)[0], cache.kv[table[0]].reshape(forward.keys, -1), indices[0]
    q, kv, indices, last = tensors(*arrays, inputs[-1][0])
    no_sinks = torch.full((forward.heads,), -1e4, device=q.device)

    def call() -> Any:
        made = dsa.sparse_attention_forward_wrapper(q, kv, indices, softmax_scale=SCALE)
        if workload is forward:
            return made["out"]
        back = dsa.sparse_attention_backward_wrapper(q, kv, made["out"], last, made["lse"], no_sinks, indices, SCALE)
        return made["out"], back["dq"], back["dkv"]

    return call
