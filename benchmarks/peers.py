"""Other libraries on the same inputs.

Each function returns a call to time, or None for a workload that its library has no kernel for, and raises
ImportError if the library is not installed. Conversions and planning happen before the call, and are not timed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import mask_peers, sparse
from benchmarks.hybrid import Gated
from benchmarks.latent import LATENT, ROPE, SCALE, Absorbed
from benchmarks.serving import Drafts, Paged
from benchmarks.suite import Workload, on_backend
from benchmarks.workloads import Inputs, Linear, Merge, Softmax, Training, with_gradients

type Call = Callable[[], Any]
type Peer = Callable[[Workload, Inputs], Call | None]


def _jitted(function: Callable[..., Any], *arrays: Any, **options: Any) -> Call:
    return functools.partial(jax.jit(functools.partial(function, **options)), *arrays)


def _also_training(peer: Peer) -> Peer:
    """For a peer in JAX, whose call takes q, k and v first. None of them is timed in a deterministic mode."""

    def prepare(workload: Workload, inputs: Inputs) -> Call | None:
        if not isinstance(workload, Training):
            return peer(workload, inputs)
        forward: Any = (
            None if getattr(workload.forward, "deterministic", False) else peer(workload.forward, inputs[:-1])
        )
        return forward and _jitted(
            functools.partial(with_gradients, forward.func, (0, 1, 2)), *forward.args, inputs[-1]
        )

    return prepare


def _tensors(*arrays: Any) -> list[Any]:
    import torch

    return [torch.from_dlpack(jax.block_until_ready(array)).clone() for array in arrays]


def _jax_mask(workload: Softmax) -> dict[str, Any]:
    return {"is_causal": workload.causal, "local_window_size": workload.window and (workload.window - 1, 0)}


@_also_training
def cudnn(workload: Workload, inputs: Inputs) -> Call | None:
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
        return _jitted(fused.paged_attention, *arrays, mask_type=fused.MaskType.PADDING, **options)
    if not workload.packed:
        return _jitted(jax.nn.dot_product_attention, q, k, v, implementation="cudnn", **_jax_mask(workload))

    def packed(q: Any, k: Any, v: Any, lengths: Any, offsets: Any) -> Any:
        mask = fused.MaskType.PADDING_CAUSAL if workload.causal else fused.MaskType.PADDING
        sizes = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        return fused.dot_product_attention(q, k, v, mask_type=mask, **sizes, **options)

    return _jitted(packed, *(x[None] for x in (q, k, v, jnp.diff(offsets), offsets)))


@_also_training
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

        return _jitted(paged, q, k, v, *pages)
    if workload.packed:
        longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(workload.q_lens))
        return _jitted(flash.flash_mha_varlen, q, k, v, offsets, offsets, **mask, **longest)
    return _jitted(flash.flash_mha, q, k, v, **mask)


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
        outs, lses = _tensors(inputs[0].swapaxes(0, 1), inputs[1].swapaxes(0, 1) * np.log2(np.e))
        return lambda: library.merge_states(outs, lses)[0]
    sizes = workload.heads, workload.kv_heads, workload.dim
    q, k, v, offsets = _tensors(inputs[0].reshape(-1, workload.heads, workload.dim), *inputs[1:4])
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    options = {"q_data_type": q.dtype, "window_left": (workload.window or 0) - 1}
    if not workload.page_size:
        ragged = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")
        ragged.plan(offsets, offsets, *sizes, causal=workload.causal, **options)
        return functools.partial(ragged.run, q, k.view(-1, *sizes[1:]), v.view(-1, *sizes[1:]))
    whole, last = np.divmod(np.array(workload.kv_lens) - 1, workload.page_size)
    used = np.asarray(inputs[4])[np.arange(inputs[4].shape[1]) <= whole[:, None]]
    pages = _tensors(*(jnp.asarray(x, jnp.int32) for x in (np.cumsum([0, *(whole + 1)]), used, last + 1)))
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
    q, kv = _tensors(jnp.concatenate([q_latent, q_rope], axis=-1).reshape(-1, workload.heads, LATENT + ROPE), cache.kv)
    used = np.asarray(table)[np.arange(table.shape[1]) < counts[:, None]]
    indices = np.arange(len(table) + 1) * workload.tokens, np.cumsum([0, *counts]), used, lengths
    wrapper = mla.BatchMLAPagedAttentionWrapper(torch.zeros(512 << 20, dtype=torch.uint8, device="cuda"), backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*_tensors(*(jnp.asarray(x, jnp.int32) for x in indices))),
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
    q, k, v, table, lengths = _tensors(inputs[0][:, 0], inputs[1].k, inputs[1].v, *inputs[2:])
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    factors = scales["k_scale"] * base.dim**-0.5, scales["v_scale"]
    return lambda: decode(q, (k, v), workspace, table, lengths, max(base.kv_lens), *factors)[:, None]


@_also_training
def tokamax(workload: Workload, inputs: Inputs) -> Call | None:
    if not isinstance(workload, Softmax) or workload.page_size:
        return None
    import tokamax as library
    from tokamax._src.ops.attention import api, base  # its public function takes no range of keys for each query

    if not workload.packed:
        return _jitted(library.dot_product_attention, *inputs[:3], implementation="mosaic", **_jax_mask(workload))

    def packed(q: Any, k: Any, v: Any, starts: Any) -> Any:
        return api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, mask=base.Mask(k_start=starts, is_causal=True))

    return _jitted(packed, *(x[None] for x in inputs[:3]), jnp.repeat(inputs[3][:-1], np.array(workload.q_lens)))


def _both_passes(output: Call, trained: Sequence[Any], d_out: Any) -> Call:
    import torch

    for tensor in trained:
        tensor.requires_grad_()

    def call() -> Any:
        # The profiler splits kernels into calls by their order, so all must come from one thread.
        with torch.autograd.set_multithreading_enabled(False):
            out = output()
            return out.detach(), *torch.autograd.grad(out, trained, d_out)

    return call


def _gated_fla(workload: Gated, inputs: Inputs) -> Call:
    """FLA's simple GLA has no weights and no groups, so Mamba-2's v is weighted and its q and k repeated beforehand.

    With a cotangent as a ninth input, the call takes the backward pass too.
    """
    from fla.ops import gated_delta_rule, kda, simple_gla

    q, k, v, decay, strength, states, _, offsets, *d_out = _tensors(*inputs)
    form = "fused_recurrent" if workload.length == 1 else "chunk"
    options = {"initial_state": states, "output_final_state": True, "state_v_first": workload.transposed}
    if workload.packed:
        q, k, v, decay, strength = (x[None] for x in (q, k, v, decay, strength))
        options["cu_seqlens"] = offsets.long()
    if workload.family == "mamba2":
        q, k = (x.repeat_interleave(workload.heads // workload.key_heads, dim=2) for x in (q, k))
        run = getattr(simple_gla, f"{form}_simple_gla")
        v = (v * strength[..., None]).to(v.dtype)
    else:
        run = (
            getattr(kda, f"{form}_kda")
            if workload.family == "kda"
            else getattr(gated_delta_rule, f"{form}_gated_delta_rule")
        )
        options |= {"beta": strength, "use_qk_l2norm_in_kernel": True}
    options["g"] = -decay

    def output() -> Any:
        return run(q, k, v, **options)[0].view(inputs[2].shape)

    if not d_out:
        return output
    trained = [q, k, v, options["g"], states] + [strength] * ("beta" in options)
    call = _both_passes(output, trained, *d_out)

    def comparable_results() -> Any:
        """The others are the gradients of other arrays than jattn's."""
        out, *gradients = call()
        return (
            [out]
            if workload.family == "mamba2"
            else [out, *(x.view(y.shape) for x, y in zip(gradients[:3], inputs, strict=False))]
        )

    return comparable_results


def fla(workload: Workload, inputs: Inputs) -> Call | None:
    forward = workload.forward if isinstance(workload, Training) else workload
    if isinstance(forward, Gated):
        return _gated_fla(forward, inputs)
    if not isinstance(forward, Linear) or forward.packed:
        return None
    from fla.ops import simple_gla

    q, k, v, rate, states = _tensors(*inputs[:3], -inputs[3], inputs[4])
    run = simple_gla.fused_recurrent_simple_gla if forward.length == 1 else simple_gla.chunk_simple_gla

    def output() -> Any:
        return run(q, k, v, g_gamma=rate, initial_state=states, output_final_state=True)[0]

    return output if workload is forward else _both_passes(output, [q, k, v, states], *_tensors(inputs[-1]))


def sglang(workload: Workload, inputs: Inputs) -> Call | None:
    """Needs SGLang's seg_la.py on the module path. On drafts it writes snapshots, and is not timed on a commit."""
    drafts = isinstance(workload, Drafts) and not workload.tree
    workload = workload.base if isinstance(workload, Drafts) and drafts else workload
    if not isinstance(workload, Linear):
        return None
    import seg_la

    q, k, v = _tensors(*(x.reshape(-1, workload.heads, workload.dim) for x in inputs[:3]))
    decay, pool, slots, offsets = _tensors(*inputs[3:7])
    meta = seg_la.SegLaMeta(workload.batch, workload.length, offsets, slots, offsets.diff(), slots * 0 + 1)
    snapshots = (pool.new_empty(workload.batch, workload.length, *pool.shape[1:]), slots) if drafts else ()
    return functools.partial(seg_la.seg_la_fwd, q, k, v, pool, decay, meta, *snapshots)


def _sdpa(workload: Workload, inputs: Inputs, dtype: str, kernel: str) -> Call | None:
    """Only the flash kernel takes fewer heads of k than of q, so for the other they are repeated beforehand."""
    forward = workload.forward if isinstance(workload, Training) else workload
    if not isinstance(forward, Softmax) or forward.dtype != dtype:
        return None
    if forward.packed or forward.page_size or forward.window or forward.deterministic:
        return None
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = _tensors(*inputs[:3])
    repeats = 1 if kernel == "FLASH_ATTENTION" else forward.heads // forward.kv_heads
    k, v = (x.repeat_interleave(repeats, dim=2) for x in (k, v))

    @sdpa_kernel(getattr(SDPBackend, kernel))
    def output() -> Any:
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=forward.causal, enable_gqa=repeats == 1).transpose(1, 2)

    if workload is forward:
        return output
    call = _both_passes(output, [q, k, v], *_tensors(inputs[-1]))
    return call if repeats == 1 else lambda: call()[:2]  # the others are the gradients of other arrays than jattn's


def hopper(workload: Workload, inputs: Inputs) -> Call | None:
    """Is jattn itself, on the kernels that a Hopper gets by default."""
    forward: Any = workload.forward if isinstance(workload, Training) else workload
    if getattr(forward, "backend", None) != "mosaic_mma" or getattr(forward, "dtype", None) == "float32":
        return None
    return _jitted(on_backend(workload, "mosaic").call, *inputs)


PEERS: dict[str, Peer] = {
    "cuDNN": cudnn,
    "DSA": sparse.cudnn_frontend,
    "FA2": functools.partial(_sdpa, dtype="bfloat16", kernel="FLASH_ATTENTION"),
    "FA3": fa3,
    "FA4": mask_peers.fa4,
    "Flex": mask_peers.flex,
    "FlashInfer": flashinfer,
    "XQA": xqa,
    "tokamax": tokamax,
    "FLA": fla,
    "SGLang": sglang,
    "SDPA": functools.partial(_sdpa, dtype="float32", kernel="EFFICIENT_ATTENTION"),
    "XLA": sparse.plain_jax,
    "Hopper": hopper,
}
