"""Calls from PyTorch on which a kernel that takes its sizes at launch is compared with one compiled for them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_bridge
from benchmarks.host import Call
from benchmarks.suite import HYBRID, WORKLOADS

_normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
_ints = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")


def _offsets(lengths: tuple[int, ...]) -> Tensor:
    return _ints([0, *itertools.accumulate(lengths)])


def _flash(workload: Any) -> Call:
    qkv = [_normal(len(workload.q_lens), workload.q_lens[0], heads, 128) for heads in (32, 8, 8)]
    return lambda: torch_bridge.attention(*qkv, causal=True)


def _both_passes(workload: Any) -> Call:
    lengths = workload.forward.q_lens
    qkv = [_normal(len(lengths), lengths[0], heads, 128, requires_grad=True) for heads in (32, 8, 8)]
    return lambda: torch.autograd.grad(torch_bridge.attention(*qkv, causal=True), qkv, qkv[0].detach())


def _packed(workload: Any) -> Call:
    qkv = [_normal(sum(workload.q_lens), heads, 128) for heads in (32, 8, 8)]
    offsets = _offsets(workload.q_lens)
    return lambda: torch_bridge.varlen_attention(*qkv, offsets, offsets, causal=True)


def _paged(workload: Any) -> Call:
    requests = len(workload.kv_lens)
    pages = sum(workload.kv_lens) // workload.page_size
    cache = torch_bridge.PagedKVCache(*(_normal(pages, workload.page_size, 8, 128) for _ in "kv"))
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(requests, -1)
    lengths = _ints(workload.kv_lens)
    is_decode = max(workload.q_lens) == 1
    q = _normal(requests, 1, 32, 128) if is_decode else _normal(sum(workload.q_lens), 32, 128)
    offsets = None if is_decode else _offsets(workload.q_lens)
    return lambda: torch_bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets)


def _delta_rule(workload: Any) -> Call:
    tokens = workload.batch, workload.length
    k = _normal(*tokens, 16, 128)
    v = _normal(*tokens, 32, 128)
    gate = torch.rand(*tokens, 32, device="cuda")
    states = torch.zeros(workload.batch, 32, 128, 128, device="cuda")
    slots = _ints(range(workload.batch))
    return lambda: torch_bridge.segmented_linear_attention(k, k, v, gate, states, slots, beta=gate, normalize=True)


CALLS: dict[str, Callable[[Any], Call]] = {
    "F1": _flash,
    "F1b": _both_passes,
    "F4": _packed,
    **dict.fromkeys(("P1/16", "P2", "P6"), _paged),
    **dict.fromkeys(("D1", "D2", "D3"), _delta_rule),
}


def contenders(name: str) -> dict[str, Call]:
    """Returns a call on the shapes of a workload, with `bucketing` and without."""
    call = CALLS[name]((WORKLOADS | HYBRID)[name])

    def with_bucketing(bucketing: bool) -> Any:
        with torch_bridge.configure(bucketing=bucketing):
            return call()

    return {"Any size": lambda: with_bucketing(True), "Exact size": lambda: with_bucketing(False)}
