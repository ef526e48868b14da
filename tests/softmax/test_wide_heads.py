"""Softmax attention at head dims above 256, where two warpgroups share the columns."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP8, FP16, FP32, FURTHER, SLOW_TO_INTERPRET, Batch, lengths_of, normal, padded
from tests.support.gradients import check_gradients

MIXED = (70, 0, 1, 9), (200, 5, 90, 4)  # the last request has more queries than keys
PAIRS = normal(np.random.default_rng(0), 4, 1, 70, 200)


@pytest.mark.parametrize(
    ("form", "heads", "dims", "dtype"),
    [
        FURTHER("dense", (8, 1), (512, 512), BF16),
        FURTHER("packed", (6, 2), (512, 512), FP16),
        FURTHER("paged", (2, 2), (320, 320), BF16),
        FURTHER("paged-packed", (4, 1), (384, 448), BF16),
        FURTHER("packed", (2, 1), (512, 64), BF16),
        FURTHER("dense", (2, 1), (30, 500), BF16),
        FURTHER("dense", (2, 1), (257, 258), BF16),
    ],
)
def test_both_passes(backend, form, heads, dims, dtype):
    check_gradients(Batch.random(*MIXED, heads=heads, dims=dims, dtype=dtype), form, backend, causal=True)


@pytest.mark.parametrize("dims", [(384, 320), SLOW_TO_INTERPRET((320, 64))])
def test_a_short_call(backend, dims):
    check_gradients(Batch.random((3,), (70,), dims=dims), "dense", backend, causal=True)


@pytest.mark.parametrize(
    ("wanted", "options"),
    [
        FURTHER(("q", "k", "v", "sinks", "scale"), {"sinks": [0.0, 1, 2, 3], "scale": 0.05, "window": (50, 3)}),
        FURTHER(("q", "k", "softcap", "alibi_slopes"), {"softcap": 2.0, "alibi_slopes": [0.01, 0.02, 0.1, 0]}),
        FURTHER(("k", "v", "bias"), {"bias": PAIRS, "kv_starts": [66, 0, 3, 9]}),
        FURTHER("qkv", {"mask": (PAIRS > 0) & (np.arange(200) // 64 != 1)}),
        FURTHER("qkv", {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}),
        FURTHER("q", {"deterministic": True, "out_dtype": FP32}),
        FURTHER("v", {}),
    ],
)
def test_options(backend, wanted, options):
    check_gradients(Batch.random(*MIXED, heads=(4, 2), dims=(512, 512)), "dense", backend, wanted, **options)


@pytest.mark.parametrize(
    ("form", "q_lens", "page_size", "options"),
    [
        FURTHER("paged", (1, 1, 1), 64, {"sinks": np.arange(16.0)}),
        FURTHER("paged-packed", (1, 40, 2), 1, {}),
        FURTHER("paged", (3, 0, 2), 24, {"split_size": 256, "window": (900, None)}),
        FURTHER("dense", (1, 1, 1), None, {}),
    ],
)
def test_decodes(backend, form, q_lens, page_size, options):
    batch = Batch.random(q_lens, (3000, 700, 5), heads=(16, 2), dims=(512, 512))
    batch.check(form, backend, causal=True, pages={"page_size": page_size}, **options)


@pytest.mark.gpu
def test_more_jobs_than_multiprocessors(backend):
    check_gradients(
        Batch.random((700, 333), (700, 900), heads=(16, 2), dims=(512, 512)), "packed", backend, causal=True
    )


@pytest.mark.parametrize(
    ("dtype", "dim", "per"),
    [FURTHER(BF16, 512, None), FURTHER(FP8, 512, "head"), FURTHER("int8", 320, "token"), FURTHER("int4", 512, "token")],
)
def test_appending_to_a_cache_and_attending(backend, dtype, dim, per):
    batch = Batch.random((20, 1), (300, 130), heads=(4, 2), dims=(dim, dim))
    k, v = (np.nan_to_num(padded(x)[0]) for x in (batch.k, batch.v))
    scales = {
        "head": {"k_scale": [0.02, 0.03], "v_scale": [0.02, 0.01]},
        "token": {"k_scale": "per_token", "v_scale": "per_token"},
        None: {},
    }
    cache = jattn.PagedKVCache.empty(12, 64, 2, dim, dtype, **scales[per])
    places = np.arange(12).reshape(2, 6), lengths_of(batch.k)
    cache = jattn.append_kv(cache, k, v, *places, q_lens=places[1], backend=backend)
    want = jattn.append_kv(cache, k, v, *places, q_lens=places[1], backend="xla")
    held, wanted = (values_of(x) for x in (cache, want))
    np.testing.assert_allclose(held, wanted, rtol=0, atol=0.5 if per else 0)
    assert (abs(held - wanted) > 1e-5).mean() < 1e-3  # a value halfway between two steps may go either way
    q, rows = padded(batch.q)
    out = jattn.paged_attention(q, cache, *places, q_lens=lengths_of(batch.q), backend=backend)
    for b, length in enumerate(places[1]):
        own = held.reshape(2, 2, -1, 2, dim)[:, b, :length]
        exact, naive = (oracle.attention(batch.q[b], *own, causal=True, dtype=x)[0] for x in (None, BF16))
        oracle.check(np.asarray(out)[rows[b]], exact, naive)


def values_of(cache):
    def decoded(pages, scale):
        return oracle.stored_values(pages) * (1 if scale is None else oracle.wide(scale)[..., None])

    return np.stack([decoded(cache.k, cache.k_scale), decoded(cache.v, cache.v_scale)])


@pytest.mark.gpu
def test_fp8_inputs_and_a_quantised_output(backend):
    q, k, v = (normal(np.random.default_rng(i), 1, 100, 2, 512).astype(FP8) for i in range(3))
    shift = np.linspace(-1, 1, 1024).reshape(2, 512)
    out = jattn.attention(q, k, v, out_dtype=np.int8, out_scale=0.02, out_shift=shift, backend=backend)
    exact, _ = oracle.attention(q[0], k[0], v[0])
    oracle.check_quantised(np.asarray(out[0]), (exact + shift) / 0.02, "int8", slack=0.2)


def test_gradients_that_must_repeat_need_xla():
    x = np.ones((1, 2, 1, 512), BF16)
    with pytest.raises(ValueError, match="needs deterministic=False for the gradients of k and v at head dims above"):
        jax.eval_shape(jax.grad(lambda k: jattn.attention(x, k, x, deterministic=True, backend="mosaic").sum()), x)
