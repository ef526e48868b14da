"""FlashInfer's kernels."""

import functools

import jax.numpy as jnp
import numpy as np

from benchmarks.calls import Call
from benchmarks.latent import LATENT, ROPE, SCALE, Absorbed
from benchmarks.peers.common import tensors
from benchmarks.serving import Paged
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs, Merge, Softmax


def _fp8_decode_scales(workload: Paged, inputs: Inputs) -> dict[str, float]:
    """Empty for any other workload. FlashInfer has one scale for all heads, and gets the checked head's."""
    if workload.dtype != "float8_e4m3fn" or max(workload.base.q_lens) > 1:
        return {}
    return {"k_scale": float(inputs[1].k_scale[-1]), "v_scale": float(inputs[1].v_scale[-1])}


def flashinfer(workload: Workload, inputs: Inputs) -> Call | None:
    if isinstance(workload, Absorbed):
        return _flashinfer_latent(workload, inputs) if workload.dtype == "bfloat16" else None
    scales = {}
    if isinstance(workload, Paged) and (scales := _fp8_decode_scales(workload, inputs)):
        q, cache, *pages = inputs
        workload = workload.base
        inputs = (q, cache.k, cache.v, jnp.arange(len(q) + 1), *pages)
    if not isinstance(workload, Softmax | Merge) or getattr(workload, "dim", 128) not in (64, 128, 256):
        return None
    import flashinfer as library
    import torch

    if isinstance(workload, Merge):
        outs, lses = tensors(inputs[0].swapaxes(0, 1), inputs[1].swapaxes(0, 1) * np.log2(np.e))
        return lambda: library.merge_states(outs, lses)[0]
    sizes = workload.heads, workload.kv_heads, workload.dim
    q, k, v, offsets = tensors(inputs[0].reshape(-1, workload.heads, workload.dim), *inputs[1:4])
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    options = {"q_data_type": q.dtype, "window_left": (workload.window or 0) - 1}
    if not workload.page_size:
        ragged = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")
        ragged.plan(offsets, offsets, *sizes, causal=workload.causal, **options)
        return functools.partial(ragged.run, q, k.view(-1, *sizes[1:]), v.view(-1, *sizes[1:]))
    whole, last = np.divmod(np.array(workload.kv_lens) - 1, workload.page_size)
    used = np.asarray(inputs[4])[np.arange(inputs[4].shape[1]) <= whole[:, None]]
    pages = tensors(*(jnp.asarray(x, jnp.int32) for x in (np.cumsum([0, *(whole + 1)]), used, last + 1)))
    if max(workload.q_lens) == 1:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
        wrapper.plan(*pages, *sizes, workload.page_size, kv_data_type=k.dtype, **options)
    else:
        few = sum(workload.q_lens) * workload.heads < 128 * 132 or max(workload.q_lens) <= 16  # only fa2 splits keys
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2" if few else "fa3")
        wrapper.plan(offsets, *pages, *sizes, workload.page_size, causal=workload.causal, **options)
    return lambda: wrapper.run(q, (k, v), **scales).view(inputs[0].shape)


def _flashinfer_latent(workload: Absorbed, inputs: Inputs) -> Call:
    import torch
    from flashinfer import mla

    q_latent, q_rope, cache, table, lengths = inputs
    counts = -(-np.array(workload.kv_lens) // inputs[2].page_size)
    q, kv = tensors(jnp.concatenate([q_latent, q_rope], axis=-1).reshape(-1, workload.heads, LATENT + ROPE), cache.kv)
    used = np.asarray(table)[np.arange(table.shape[1]) < counts[:, None]]
    indices = np.arange(len(table) + 1) * workload.tokens, np.cumsum([0, *counts]), used, lengths
    wrapper = mla.BatchMLAPagedAttentionWrapper(torch.zeros(512 << 20, dtype=torch.uint8, device="cuda"), backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*tensors(*(jnp.asarray(x, jnp.int32) for x in indices))),
        num_heads=workload.heads,
        head_dim_ckv=LATENT,
        head_dim_kpe=ROPE,
        page_size=cache.page_size,
        causal=workload.tokens > 1,
        sm_scale=SCALE,
        q_data_type=q.dtype,
        kv_data_type=kv.dtype,
    )
    return functools.partial(wrapper.run, query=q, kv_cache=kv)


def xqa(workload: Workload, inputs: Inputs) -> Call | None:
    """FlashInfer's other kernel for decode on an fp8 cache, which is faster and less accurate."""
    if not isinstance(workload, Paged) or not (scales := _fp8_decode_scales(workload, inputs)):
        return None
    import torch
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as decode

    base = workload.base
    q, k, v, table, lengths = tensors(inputs[0][:, 0], inputs[1].k, inputs[1].v, *inputs[2:])
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    factors = scales["k_scale"] * base.dim**-0.5, scales["v_scale"]
    return lambda: decode(q, (k, v), workspace, table, lengths, max(base.kv_lens), *factors)[:, None]
