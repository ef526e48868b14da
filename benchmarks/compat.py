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
    q, k, v = (_normal(1, 128, heads, 128) for heads in (32, 8, 8))
    qkv = _normal(1, 128, 3, 8, 128)
    offsets = _ints([0, 100, 128])
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    parts = qkv.unbind(2)
    rows = (q[0], k[0], v[0])
    options = None, 0.0, _SCALE, True, -1, -1, 0.0, False, None
    out, lse, *_ = flash_attn.fwd(q, k, v, None, *options)
    buffers = list(map(torch.empty_like, (q, k, v)))
    attend = functools.partial(bridge.attention, causal=True)
    trained = bridge.attention(*leaves, causal=True)
    packed = (offsets, offsets, *[None] * 4, 100, 100, 0.0, _SCALE, False, *options[3:])
    packed_out = out[0]

    narrow = [x.to(torch.float8_e4m3fn) for x in (q, k, v)]
    descales = [_normal(1, 8).float().exp() for _ in "qkv"]
    named = {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}

    def varlen() -> Any:
        return bridge.varlen_attention(*rows, offsets, offsets, causal=True, return_lse=True)

    def pull_back() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(trained, leaves, q, retain_graph=True)

    return {
        "flash_attn_func": (lambda: flash_attn.flash_attn_func(q, k, v, causal=True), lambda: attend(q, k, v)),
        "… with a window": (
            lambda: flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(64, 0)),
            lambda: attend(q, k, v, window=(64, None)),
        ),
        "… with dropout": (
            lambda: flash_attn.flash_attn_func(q, k, v, 0.1, causal=True),
            lambda: attend(q, k, v, dropout_rate=0.1),
        ),
        "… requiring grad": (lambda: flash_attn.flash_attn_func(*leaves, causal=True), lambda: attend(*leaves)),
        "flash_attn_qkvpacked_func": (
            lambda: flash_attn.flash_attn_qkvpacked_func(qkv, causal=True),
            lambda: attend(*parts),
        ),
        "flash_attn_varlen_func": (
            lambda: flash_attn.flash_attn_varlen_func(*rows, offsets, offsets, 100, 100, causal=True),
            lambda: bridge.varlen_attention(*rows, offsets, offsets, causal=True),
        ),
        "fwd": (lambda: flash_attn.fwd(q, k, v, None, *options), lambda: attend(q, k, v, return_lse=True)),
        "fwd, into out": (lambda: flash_attn.fwd(q, k, v, out, *options), lambda: attend(q, k, v, return_lse=True)),
        "fwd, in fp8": (
            lambda: flash_attn.fwd(*narrow, None, *options, *descales),
            lambda: attend(*narrow, return_lse=True, **named),
        ),
        "varlen_fwd": (lambda: flash_attn.varlen_fwd(*rows, None, *packed), varlen),
        "varlen_fwd, into out": (lambda: flash_attn.varlen_fwd(*rows, packed_out, *packed), varlen),
        "bwd": (lambda: flash_attn.bwd(q, q, k, v, out, lse, *buffers, *options, None), pull_back),
    }


def _kvcache() -> Pairs:
    q = _normal(4, 1, 32, 128)
    new = _normal(4, 1, 8, 128)
    caches = _normal(2, 4, 256, 8, 128).unbind()
    cache = bridge.PagedKVCache(*caches)
    table = _ints([[0], [1], [2], [3]])
    lengths = _ints([200] * 4)
    tables = bridge.rotary_tables(256, 128, device="cuda")
    decode = flash_attn.flash_attn_with_kvcache
    inputs = (q, *caches, None, None, lengths, *[None] * 6)
    options = (_SCALE, True, -1, -1, 0.0, False, 0)
    qkv = _normal(4, 1, 48, 128)
    rows = _normal(128, 32, 128)
    offsets = _ints([0, 32, 64, 96, 128])
    packed = (rows, *caches, offsets, _ints([0, 200, 400, 600, 800]), 32, 200)
    out = torch.empty_like(q)

    def step() -> Any:
        turned, _ = bridge.rotary_append_kv(cache, q, new, new, *tables, table, lengths)
        return bridge.paged_attention(turned, cache, table, lengths)

    return {
        "flash_attn_varlen_func, paged": (
            lambda: flash_attn.flash_attn_varlen_func(*packed, causal=True, block_table=table),
            lambda: bridge.paged_attention(rows, cache, table, lengths, cu_seqlens_q=offsets),
        ),
        "flash_attn_with_kvcache": (
            lambda: decode(q, *caches, cache_seqlens=lengths, causal=True),
            lambda: bridge.paged_attention(q, cache, table, lengths),
        ),
        "… with rotary and append": (lambda: decode(q, *caches, new, new, *tables, lengths, block_table=table), step),
        "fwd_kvcache": (
            lambda: flash_attn.fwd_kvcache(*inputs, None, *options),
            lambda: bridge.paged_attention(q, cache, table, lengths, return_lse=True),
        ),
        "fwd_kvcache, into out": (
            lambda: flash_attn.fwd_kvcache(*inputs, out, *options),
            lambda: bridge.paged_attention(q, cache, table, lengths, return_lse=True),
        ),
        "append_attention": (
            lambda: bridge.append_attention(qkv, cache, table, lengths, cos=tables[0], sin=tables[1]),
            step,
        ),
    }


def _seg_la() -> Pairs:
    qkv = _normal(3, 16, 8, 128).unbind()
    pool = _normal(4, 8, 128, 128).float()
    caches = _normal(4, 4, 8, 128, 128).float()
    offsets = _ints([0, 4, 8, 12, 16])
    slots = _ints([0, 1, 2, 3])
    ones = _ints([1] * 4)
    decay = torch.ones(8).cuda()
    meta = seg_la.SegLaMeta(4, None, offsets, slots, offsets.diff(), ones)
    scales = decay.view(8, 1, 1)
    tree = seg_la.SegLaMeta(4, None, offsets, slots, offsets.diff(), ones, mask=_ints([[[1] * 4] * 4] * 4).tril())
    operands = (*qkv, decay, pool, slots)
    options = {"cu_seqlens": offsets, "has_state": ones}
    return {
        "seg_la_fwd": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, meta),
            lambda: bridge.segmented_linear_attention(*operands, **options),
        ),
        "… on chains": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, meta, caches, slots),
            lambda: bridge.verify_linear_attention(*operands, **options, snapshots=caches, snapshot_rows=slots),
        ),
        "… on trees": (
            lambda: seg_la.seg_la_fwd(*qkv, pool, scales, tree),
            lambda: bridge.verify_linear_attention(*operands, **options, tree_mask=tree.mask),
        ),
    }


def _cudnn_prefill() -> Pairs:
    q = _normal(128, 8, 128)
    pages = _normal(2, 16, 8, 16, 128).unbind()
    table = _ints(range(16)).view(2, 8)
    wide = _normal(2, 128, 8, 192).unbind()
    v = _normal(128, 8, 128)
    offsets = _ints([0, 100, 128])
    lengths = _ints([100, 28])
    factor = torch.ones((), device="cuda")
    narrow_q, *narrow = (x.to(torch.float8_e4m3fn) for x in (q, *pages))
    cache = bridge.PagedKVCache(*pages, layout="HND")
    prefill = flashinfer.cudnn_batch_prefill_with_kv_cache
    narrow_cache = bridge.PagedKVCache(*narrow, layout="HND", k_scale=factor, v_scale=factor)
    plain: dict[str, Any] = dict.fromkeys(("actual_seq_lens_q", "actual_seq_lens_kv"), lengths.view(2, 1, 1, 1))
    plain |= {"max_token_per_sequence": 100, "max_sequence_kv": 128, "causal": True, "return_lse": True}
    tight = plain | {"block_tables": table}
    strides = {"q": 8 * 192, "k": 8 * 192, "v": 8 * 128, "o": 8 * 128}
    paged = tight | {f"batch_offsets_{name}": offsets * 8 * 128 for name in "qo"}
    ragged = plain | {f"batch_offsets_{name}": offsets * stride for name, stride in strides.items()}
    scaled = paged | {f"{name}_scale": factor.view(1, 1, 1, 1) for name in "qkv"} | {"o_data_type": q.dtype}
    buffers = {"out": torch.empty_like(q), "lse": torch.empty(2, 100, 8, device="cuda")}
    paged_into = paged | buffers
    ragged_into = ragged | buffers
    options: dict[str, Any] = {"scale": _SCALE, "causal": True, "return_lse": True}

    def on_pages() -> Any:
        return bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets, **options)

    def varlen() -> Any:
        return bridge.varlen_attention(*wide, v, offsets, offsets, kv_lens=lengths, **options)

    return {
        "cuDNN paged": (lambda: prefill(q, *pages, _SCALE, None, **paged), on_pages),
        "cuDNN paged, no offsets": (lambda: prefill(q, *pages, _SCALE, None, **tight), on_pages),
        "cuDNN paged, into buffers": (lambda: prefill(q, *pages, _SCALE, None, **paged_into), on_pages),
        "cuDNN paged, in fp8": (
            lambda: prefill(narrow_q, *narrow, _SCALE, None, **scaled),
            lambda: bridge.paged_attention(q, narrow_cache, table, lengths, cu_seqlens_q=offsets, **options),
        ),
        "cuDNN ragged": (lambda: prefill(*wide, v, _SCALE, None, **ragged), varlen),
        "cuDNN ragged, no offsets": (lambda: prefill(*wide, v, _SCALE, None, **plain), varlen),
        "cuDNN ragged, into buffers": (lambda: prefill(*wide, v, _SCALE, None, **ragged_into), varlen),
    }


def _cudnn_decode() -> Pairs:
    pages = _normal(2, 16, 8, 16, 128).unbind()
    table = _ints(range(16)).view(2, 8)
    lengths = _ints([100, 28])
    cache = bridge.PagedKVCache(*pages, layout="HND")
    decode = flashinfer.cudnn_batch_decode_with_kv_cache
    step, steps = (_normal(2, count, 8, 128) for count in (1, 2))
    row, rows = (x.flatten(0, 1) for x in (step, steps))
    plain = {"max_sequence_kv": 128, "actual_seq_lens_kv": lengths.view(2, 1, 1, 1), "block_tables": table}
    into = plain | {"out": torch.empty_like(row)}
    twice = plain | {"q_len_per_req": 2}
    placed = plain | {f"batch_offsets_{name}": _ints([0, 1024, 2048]) for name in "qo"}

    def attend() -> Any:
        return bridge.paged_attention(step, cache, table, lengths, scale=_SCALE)

    return {
        "cuDNN decode, into out": (lambda: decode(row, *pages, _SCALE, None, **into), attend),
        "cuDNN decode, with offsets": (lambda: decode(row, *pages, _SCALE, None, **placed), attend),
        "cuDNN decode, two steps": (
            lambda: decode(rows, *pages, _SCALE, None, **twice),
            lambda: bridge.paged_attention(steps, cache, table, lengths, scale=_SCALE),
        ),
    }


def measure() -> dict[str, dict[str, float]]:
    """The median of three rounds, in which the two calls take turns."""
    results = {}
    for name, calls in (_flash_attn() | _kvcache() | _seg_la() | _cudnn_prefill() | _cudnn_decode()).items():
        rounds = [list(map(host_microseconds, calls)) for _ in range(3)]
        ours, beneath = map(statistics.median, zip(*rounds, strict=True))
        results[name] = {"Drop-in": ours, "Ops beneath": beneath, "Added": ours - beneath}
    return results
