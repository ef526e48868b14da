"""Every op on a real model's q, k and v, which have large outliers and peaked attention."""

from itertools import pairwise

import numpy as np
import pytest

import jattn
from tests import ROOT
from tests.support import caches
from tests.support.batches import BF16, FP16, FP32, Batch, lengths_of, offsets_of, packed, paged
from tests.support.gradients import check_gradients
from tests.support.recurrences import Sequences

FILE = ROOT / "activations.npz"

pytestmark = [pytest.mark.compiled, pytest.mark.skipif(not FILE.exists(), reason="needs `make activations.npz`")]


@pytest.fixture(params=[(0, BF16), (1, BF16), (2, BF16), (1, FP16)], ids=["first", "middle", "last", "middle-fp16"])
def batch(request):
    index, dtype = request.param
    with np.load(FILE) as data:
        arrays = (data[f"{name}{data['layers'][index]}"].view(BF16).astype(dtype) for name in "qkv")
        return Batch(*(np.split(x, np.cumsum(data["lengths"])[:-1]) for x in arrays))


def test_packed_attention(backend, batch):
    batch.check("packed", backend, causal=True)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients(backend, batch, deterministic):
    check_gradients(batch, "packed", backend, causal=True, deterministic=deterministic)


@pytest.mark.compiled
@pytest.mark.slow
def test_linear_gradients(backend, batch):
    Sequences(batch.q, batch.k, batch.v).check_gradients(packed, backend)


def test_append_then_paged_prefill_and_decode(backend, batch):
    _, table = paged(batch.k, batch.v, 16)
    cache = jattn.PagedKVCache(*[np.full((table.size, 16, *batch.k[0].shape[1:]), np.nan, batch.k[0].dtype)] * 2)
    lengths = np.array(lengths_of(batch.k))
    cuts = [lengths * 0, lengths // 2, lengths - 1, lengths]
    for starts, ends in pairwise(cuts):
        q, k, v = ([x[a:b] for x, a, b in zip(xs, starts, ends, strict=True)] for xs in (batch.q, batch.k, batch.v))
        offsets = offsets_of(q)
        cache = jattn.append_kv(
            cache, np.concatenate(k), np.concatenate(v), table, ends, cu_seqlens=offsets, backend=backend
        )
        results = jattn.paged_attention(
            np.concatenate(q), cache, table, ends, cu_seqlens_q=offsets, return_lse=True, backend=backend
        )
        so_far = Batch(q, *([x[:end] for x, end in zip(xs, ends, strict=True)] for xs in (batch.k, batch.v)))
        so_far.compare(*(np.split(np.asarray(x), offsets[1:-1]) for x in results), causal=True)


def test_split_and_merge(backend, batch):
    q, offsets, lengths = np.concatenate(batch.q), offsets_of(batch.q), np.array(lengths_of(batch.q))
    inputs, options = (
        (q, np.concatenate(batch.k), np.concatenate(batch.v), offsets, offsets),
        {"causal": True, "q_offset": 0},
    )
    parts = [
        jattn.varlen_attention(
            *inputs,
            kv_starts=lengths * i // 3,
            kv_lens=lengths * (i + 1) // 3,
            out_dtype=FP32,
            return_lse=True,
            backend=backend,
            **options,
        )
        for i in range(3)
    ]
    results = jattn.merge_states(*zip(*parts, strict=True), out_dtype=q.dtype, backend=backend)
    batch.compare(*(np.split(np.asarray(x), offsets[1:-1]) for x in results), **options)


def test_linear_attention(backend, batch):
    sequences = Sequences(*([*xs, xs[0][100:101]] for xs in (batch.q, batch.k, batch.v)))
    sequences.check_pool(packed, backend, slots=range(len(sequences.q)))


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "per", "zero_points"),
    [("float8_e4m3fn", "head", False), ("int8", "head", True), ("int4", "channel", True)],
)
def test_a_calibrated_cache(backend, batch, kind, per, zero_points):
    (_, table), lengths, k, v = (
        paged(batch.k, batch.v, 16),
        lengths_of(batch.k),
        *map(np.concatenate, (batch.k, batch.v)),
    )
    codings = jattn.calibrate_kv(k, v, kind, per=per, zero_points=zero_points)
    cache = jattn.PagedKVCache.empty(table.size, 16, *k.shape[1:], kind, **codings)
    cache = jattn.append_kv(cache, k, v, table, lengths, cu_seqlens=offsets_of(batch.k), backend=backend)
    k, v = ([caches.values(cache, name, *own) for own in zip(table, lengths, strict=True)] for name in "kv")
    queries = [q[-count:] for q, count in zip(batch.q, (4, 200, 8, 129, 2, 3), strict=True)]
    caches.Quantised(Batch(queries, k, v), cache, table).check(packed, backend)
