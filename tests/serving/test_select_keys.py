"""The indexer's choice of keys. With small integers every score is exact, and many tie."""

import functools

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    FP16,
    FP32,
    FURTHER,
    normal,
    offsets_of,
    on_device,
    packed,
    padded,
)
from tests.support.latents import latent_cache

NO_RESULT = 2**31 - 1


def small_integers(tokens, keys, heads=3, dim=16, dtype=BF16, seed=0):
    rng = np.random.default_rng(seed)
    q, k = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((tokens, heads, dim), (keys, dim)))
    return q, k, rng.integers(-2, 4, (tokens, heads)).astype(FP32)


@pytest.mark.parametrize(
    ("tokens", "keys", "count", "heads", "dim", "dtype"),
    [
        (3, 150, 20, 3, 16, BF16),
        FURTHER(70, 9000, 2048, 64, 128, BF16),
        FURTHER(33, 700, 1, 1, 8, FP16),
        FURTHER(9, 300, 513, 128, 256, BF16),
        FURTHER(50, 4097, 4096, 20, 72, BF16),
        FURTHER(1, 70000, 512, 32, 128, BF16),
    ],
)
def test_packed_keys(backend, tokens, keys, count, heads, dim, dtype):
    inputs = small_integers(tokens, keys, heads, dim, dtype)
    rng = np.random.default_rng(1)
    starts, ends = rng.integers(-5, keys // 2, tokens), rng.integers(-1, keys, tokens)
    starts[0], ends[0] = 0, keys
    got = jattn.select_keys(*inputs, count, starts=starts, ends=ends, backend=backend)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, oracle.select_keys(*inputs, count, starts, ends))


@pytest.mark.parametrize(
    ("form", "q_lens", "page_size"),
    [
        ("packed", (2, 0, 1), 16),
        FURTHER("packed", (1, 1, 0, 37, 1, 2), 64),
        FURTHER("padded", (1,) * 5, 1),
        FURTHER("padded", (11, 3), 24),
        FURTHER("dense", (11, 0, 3), None),
    ],
)
def test_each_request_has_its_own_keys(backend, form, q_lens, page_size):
    requests = [small_integers(n, n + 30 + 45 * b, seed=b) for b, n in enumerate(q_lens)]
    qs, ks, weights = zip(*requests, strict=True)
    ends = [np.arange(len(k) - len(q), len(k)) + 1.0 for q, k in zip(qs, ks, strict=True)]
    lay_out = packed if form == "packed" else padded
    q, places = lay_out(qs)
    options = {"cu_seqlens_q": offsets_of(qs)} if form == "packed" else {}
    if page_size:
        cache, options["page_table"] = latent_cache([k[:, None] for k in ks], page_size, 0)
    k = cache.kv if page_size else padded(ks)[0]
    options["ends"] = np.nan_to_num(lay_out(ends)[0], nan=10**6 if form == "packed" else 0).astype(int)
    got = np.array(jattn.select_keys(q, k, lay_out(weights)[0], 32, **options, backend=backend))
    for place, request, own in zip(places, requests, ends, strict=True):
        np.testing.assert_array_equal(got[place], oracle.select_keys(*request, 32, [0] * len(own), own.astype(int)))
        got[place] = -1
    assert (got == -1).all()


@pytest.mark.compiled
def test_real_scores_are_the_best_up_to_rounding(backend):
    rng = np.random.default_rng(0)
    inputs = normal(rng, 9, 16, 128), normal(rng, 3000, 128), normal(rng, 9, 16)
    got = np.asarray(jattn.select_keys(*inputs, 1500, ends=3000, backend=backend))
    assert (np.diff(got) > 0).all() and got.min() >= 0
    for scores, own in zip(oracle.key_scores(*inputs), got, strict=True):
        assert scores[own].min() >= np.delete(scores, own).max() - 1e-4


@pytest.mark.parametrize(
    ("keys", "count"), [(16384, 100), FURTHER(40000, 1), FURTHER(200001, 2048), FURTHER(20000, 19000)]
)
def test_long_rows_are_chosen_from_in_parts(backend, keys, count):
    """Each head reads one digit of a key, so the scores are exact in all four bytes. One digit alone gives ties."""
    k = np.random.default_rng(0).integers(0, 64, (keys, 16)).astype(BF16)
    k[-2] = np.nan
    q = np.broadcast_to(np.eye(4, 16, dtype=BF16), (4, 4, 16))
    weights = np.array([[1, 2**-6, 2**-12, 2**-18], [1, 0, 0, 0], [-1, 1, 0, 0], [1, 1, 1, 1]], FP32)
    for sign, starts, ends in [
        (1, [7, 0, 900, 0], [keys - 2, keys - 3, 970, keys]),
        (-1, [0, 9, 5, 0], [keys - 2, 8999, 5, keys - 1]),
    ]:
        got = jattn.select_keys(q, k, sign * weights, count, starts=starts, ends=ends, backend=backend)
        np.testing.assert_array_equal(
            got[:3], oracle.select_keys(q[:3], k, sign * weights[:3], count, starts[:3], ends[:3])
        )
        assert (got[3] == NO_RESULT).all()


@pytest.mark.gpu
def test_a_call_with_more_scores_than_are_kept_at_once(kernels):
    inputs = small_integers(1100, 70001)
    ends = np.linspace(1, 70001, 1100).astype(int)
    select = functools.partial(jattn.select_keys, *inputs, 100, ends=ends)
    np.testing.assert_array_equal(select(backend=kernels), select(backend="xla"))


@pytest.mark.compiled
def test_a_token_with_no_right_choice_gets_indices_that_spoil_its_attention(backend):
    q, k, weights = small_integers(5, 64, dim=64)
    q[1, 0, 0] = np.nan
    pages = k.reshape(4, 16, 64)
    places = {"page_table": on_device([[0, 1, 2, -1]]), "backend": backend}
    got = jattn.select_keys(q[None], pages, weights[None], 4, ends=on_device([[48, 48, 49, 65, 2]]), **places)
    np.testing.assert_array_equal(got[0, ::4], oracle.select_keys(q[::4], k, weights[::4], 4, [0, 0], [48, 2]))
    assert (got[0, 1:4] == NO_RESULT).all()
    cache = jattn.LatentCache(pages, rope_dim=0)
    out = jattn.mla_attention(np.nan_to_num(q[None]), None, cache, kv_lens=[48], scale=1, indices=got, **places)
    assert np.isnan(oracle.wide(out[0])).any(axis=(1, 2)).tolist() == [False, True, True, True, False]


@pytest.mark.compiled
def test_it_works_under_vmap_and_grad(backend):
    q, k, weights = small_integers(4, 90)
    select = functools.partial(jattn.select_keys, count=7, ends=90, backend=backend)
    want = oracle.select_keys(q, k, weights, 7, [0] * 4, [90] * 4)
    np.testing.assert_array_equal(jax.vmap(select, (0, None, None))(np.stack([-q, q]), k, weights)[1], want)
    np.testing.assert_array_equal(jax.vmap(select, (None, 0, None))(q, np.stack([-k, k]), weights)[1], want)
    gradient = jax.grad(lambda weights: (weights[:, :1] * select(q, k, weights)).sum())(weights)
    np.testing.assert_array_equal(gradient, np.pad(want.sum(axis=1, keepdims=True), [(0, 0), (0, 2)]))


def test_mistakes_are_named():
    q, k, weights = small_integers(2, 32)
    select = functools.partial(jattn.select_keys, q=q, k=k, weights=weights, count=4, ends=32)
    on_pages = {"k": k.reshape(2, 16, 16), "cu_seqlens_q": [0, 2], "page_table": [[0, -1]]}
    in_batch = {"q": np.stack([q, q]), "k": np.stack([k, k]), "weights": np.stack([weights, weights])}
    mistakes = {
        r"ends\[1\] is 33, but must not be above the 32 keys": {"ends": [1, 33]},
        r"page_table\[0, 1\] is -1, but must be >= 0 for a page with keys to choose": on_pages,
        "cu_seqlens_q needs a page_table": {"cu_seqlens_q": [0, 2]},
        r"k must have shape \[keys, 16\], got \[32, 1, 16\]": {"k": k[:, None]},
        r"weights must have shape \[2, 3\]": {"weights": weights[0]},
        r"ends must have shape \[2, 2\] or \[1, 2\] or \[2, 1\]": in_batch | {"ends": [7, 32]},
        "count must be an integer >= 1": {"count": 0},
        "pass the cache's kv": {"k": jattn.LatentCache(k[None], rope_dim=0)},
    }
    for message, arguments in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            select(**arguments)
    assert (select(k=k[:0], ends=0) == -1).all() and select(q=q[:0], weights=weights[:0]).shape == (0, 4)
