"""What the drop-ins add to the host time of the ops beneath them."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import torch_bridge as bridge
from benchmarks.host import Call, host_microseconds

type Pairs = dict[str, tuple[Call, Call]]
"""A drop-in's call, and the same work by the bridge's own ops, with their arguments ready."""

flash_attn: Any = bridge.compat.flash_attn
flashinfer: Any = bridge.compat.flashinfer
seg_la: Any = bridge.compat.seg_la

_normal: Callable[..., Any] = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
_ints: Callable[..., Any] = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
_SCALE = 128**-0.5


def _flash_attn() -> Pairs:
    (q, k, v), qkv, offsets = (
        (_normal(1, 128, heads, 128) for heads in (32, 8, 8)),
        _normal(1, 128, 3, 8, 128),
        _ints([0, 100, 128]),
    )
    leaves, parts, rows = [x.clone().requires_grad_() for x in (q, k, v)], qkv.unbind(2), (q[0], k[0], v[0])
    options = None, 0.0, _SCALE, True, -1, -1, 0.0, False, None
    (out, lse, *_), buffers = flash_attn.fwd(q, k, v, None, *options), list(map(torch.empty_like, (q, k, v)))
    attend, trained = functools.partial(bridge.attention, causal=True), bridge.attention(*leaves, causal=True)
    packed = *rows, None, offsets, offsets, None, None, None, None, 100, 100, 0.0, _SCALE, False, *options[3:]

    def pull_back() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(trained, leaves, q, retain_graph=True)

    return {
        "flash_attn_func": (lambda: flash_attn.flash_attn_func(q, k, v, causal=True), lambda: attend(q, k, v)),
        "  with a window": (
            lambda: flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(64, 0)),
            lambda: attend(q, k, v, window=(64, None)),
        ),
        "  with dropout": (
            lambda: flash_attn.flash_attn_func(q, k, v, 0.1, causal=True),
            lambda: attend(q, k, v, dropout_rate=0.1),
        ),
        "  requiring grad": (lambda: flash_attn.flash_attn_func(*leaves, causal=True), lambda: attend(*leaves)),
        "flash_attn_qkvpacked_func": (
            lambda: flash_attn.flash_attn_qkvpacked_func(qkv, causal=True),
            lambda: attend(*parts),
        ),
        "flash_attn_varlen_func": (
            lambda: flash_attn.flash_attn_varlen_func(*rows, offsets, offsets, 100, 100, causal=True),
            lambda: bridge.varlen_attention(*rows, offsets, offsets, causal=True),
        ),
        "fwd": (lambda: flash_attn.fwd(q, k, v, None, *options), lambda: attend(q, k, v, return_lse=True)),
        "varlen_fwd": (
            lambda: flash_attn.varlen_fwd(*packed),
            lambda: bridge.varlen_attention(*rows, offsets, offsets, causal=True, return_lse=True),
        ),
        "bwd": (lambda: flash_attn.bwd(q, q, k, v, out, lse, *buffers, *options, None), pull_back),
    }


def _kvcache() -> Pairs:
    q, new, caches = _normal(4, 1, 32, 128), _normal(4, 1, 8, 128), _normal(2, 4, 256, 8, 128).unbind()
    cache, table, lengths = bridge.PagedKVCache(*caches), _ints([[0], [1], [2], [3]]), _ints([200] * 4)
    tables, decode = bridge.rotary_tables(256, 128, device="cuda"), flash_attn.flash_attn_with_kvcache
    backend = None, None, lengths, *[None] * 7, _SCALE, True, -1, -1, 0.0, False, 0
    qkv = _normal(4, 1, 48, 128)

    def step() -> Any:
        turned, _ = bridge.rotary_append_kv(cache, q, new, new, *tables, table, lengths)
        return bridge.paged_attention(turned, cache, table, lengths)

    return {
        "flash_attn_with_kvcache": (
            lambda: decode(q, *caches, cache_seqlens=lengths, causal=True),
            lambda: bridge.paged_attention(q, cache, table, lengths),
        ),
        "  with rotary and append": (lambda: decode(q, *caches, new, new, *tables, lengths, block_table=table), step),
        "fwd_kvcache": (
            lambda: flash_attn.fwd_kvcache(q, *caches, *backend),
            lambda: bridge.paged_attention(q, cache, table, lengths, return_lse=True),
        ),
        "append_attention": (
            lambda: bridge.append_attention(qkv, cache, table, lengths, cos=tables[0], sin=tables[1]),
            step,
        ),
    }


def _seg_la() -> Pairs:
    qkv, pool, caches = (
        _normal(3, 16, 8, 128).unbind(),
        _normal(4, 8, 128, 128).float(),
        _normal(4, 4, 8, 128, 128).float(),
    )
    offsets, slots, ones, decay = _ints([0, 4, 8, 12, 16]), _ints([0, 1, 2, 3]), _ints([1] * 4), torch.ones(8).cuda()
    meta, scales = seg_la.SegLaMeta(4, None, offsets, slots, offsets.diff(), ones), decay.view(8, 1, 1)
    tree = seg_la.SegLaMeta(4, None, offsets, slots, offsets.diff(), ones, mask=_ints([[[1] * 4] * 4] * 4).tril())
    operands, options = (*qkv, decay, pool, slots), {"cu_seqlens": offsets, "has_state": ones}
    return {
        "seg_la_fwd": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, meta),
            lambda: bridge.segmented_linear_attention(*operands, **options),
        ),
        "  on chains": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, meta, caches, slots),
            lambda: bridge.verify_linear_attention(*operands, **options, snapshots=caches, snapshot_rows=slots),
        ),
        "  on trees": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, tree),
            lambda: bridge.verify_linear_attention(*operands, **options, tree_mask=tree.mask),
        ),
    }


def _flashinfer() -> Pairs:
    q, pages, table = _normal(128, 8, 128), _normal(2, 16, 8, 16, 128).unbind(), _ints(range(16)).view(2, 8)
    wide, v, offsets, lengths = (
        _normal(2, 128, 8, 192).unbind(),
        _normal(128, 8, 128),
        _ints([0, 100, 128]),
        _ints([100, 28]),
    )
    cache, step, padded = bridge.PagedKVCache(*pages, layout="HND"), _normal(2, 1, 8, 128), lengths.view(2, 1, 1, 1)
    common: dict[str, Any] = {"max_sequence_kv": 128, "actual_seq_lens_kv": padded}
    prefill = common | {"max_token_per_sequence": 100, "actual_seq_lens_q": padded, "causal": True, "return_lse": True}
    paged = prefill | {"block_tables": table} | dict.fromkeys(("batch_offsets_q", "batch_offsets_o"), offsets * 1024)
    ragged = prefill | {"batch_offsets_q": offsets * 8 * 192, "batch_offsets_k": offsets * 8 * 192}
    ragged |= {"batch_offsets_v": offsets * 8 * 128, "batch_offsets_o": offsets * 8 * 128}
    row, decode = step[:, 0], common | {"block_tables": table, "out": torch.empty_like(step[:, 0])}
    options: dict[str, Any] = {"scale": _SCALE, "causal": True, "return_lse": True}
    buffers = {"out": torch.empty_like(q), "lse": torch.empty(128, 8, device="cuda")}

    def into_buffers() -> None:
        results = bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets, **options)
        for buffer, result in zip(buffers.values(), results, strict=True):
            buffer.copy_(result)

    return {
        "cuDNN prefill, paged": (
            lambda: flashinfer.cudnn_batch_prefill_with_kv_cache(q, *pages, _SCALE, None, **paged),
            lambda: bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets, **options),
        ),
        "  without offsets": (
            lambda: flashinfer.cudnn_batch_prefill_with_kv_cache(
                q, *pages, _SCALE, None, block_tables=table, **prefill
            ),
            lambda: bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets, **options),
        ),
        "  into buffers": (
            lambda: flashinfer.cudnn_batch_prefill_with_kv_cache(q, *pages, _SCALE, None, **paged, **buffers),
            into_buffers,
        ),
        "cuDNN prefill, ragged": (
            lambda: flashinfer.cudnn_batch_prefill_with_kv_cache(*wide, v, _SCALE, None, **ragged),
            lambda: bridge.varlen_attention(*wide, v, offsets, offsets, kv_lens=lengths, **options),
        ),
        "cuDNN decode": (
            lambda: flashinfer.cudnn_batch_decode_with_kv_cache(row, *pages, _SCALE, None, **decode),
            lambda: bridge.paged_attention(step, cache, table, lengths, scale=_SCALE),
        ),
    }


def measure() -> dict[str, dict[str, float]]:
    """The median of three rounds, in which the two calls take turns."""
    results = {}
    with bridge.configure(bucketing=False):
        for name, calls in (_flash_attn() | _kvcache() | _seg_la() | _flashinfer()).items():
            rounds = [list(map(host_microseconds, calls)) for _ in range(3)]
            ours, beneath = map(statistics.median, zip(*rounds, strict=True))
            results[name] = {"drop-in": ours, "beneath": beneath, "added": ours - beneath}
    return results
