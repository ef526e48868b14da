"""Caches in fp8, int8 and int4: attending to them, appending to them, and calibrating them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import caches, oracle
from tests.support.batches import (
    BF16,
    FP8,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    channel0,
    filled,
    lengths_of,
    normal,
    offsets_of,
    packed,
    padded,
    random_trees,
)
from tests.support.caches import Quantised

E4M3 = "float8_e4m3fn"


@pytest.mark.parametrize(
    ("kind", "specs", "dims", "dtype", "pages"),
    [
        SLOW_TO_INTERPRET(E4M3, "head head", (128, 128), BF16, {"page_size": 64}),
        SLOW_TO_INTERPRET("int8", "token+zero channel+zero", (64, 128), FP16, {"layout": "HND"}),
        ("int4", "channel+zero token+zero", (64, 32), BF16, {"page_size": 64}),
        FURTHER(E4M3, "none none", (64, 64), FP16, {"page_size": 1}),
        FURTHER(E4M3, "token channel", (80, 16), BF16, {"page_size": 12}),
        FURTHER(E4M3, "channel token", (256, 256), BF16, {"page_size": 256, "layout": "HND"}),
        FURTHER("int8", "head tensor", (128, 128), BF16, {}),
        FURTHER("int8", "tensor+zero head+zero", (192, 48), BF16, {"page_size": 7}),
        FURTHER("int4", "head+zero tensor+zero", (128, 128), BF16, {}),
        FURTHER("int4", "token token", (256, 96), FP16, {"page_size": 3, "layout": "HND"}),
    ],
    ids=str,
)
def test_prompts_and_decodes_match_the_dequantised_values(backend, kind, specs, dims, dtype, pages):
    lengths = [70, 1, 0, 8], [150, 600, 5, 6]
    Quantised.random(kind, specs, *lengths, heads=(6, 2), dims=dims, dtype=dtype, pages=pages).check(packed, backend)


@pytest.mark.compiled
@pytest.mark.parametrize("tokens", [1, 16], ids=["decode", "prefill"])
@pytest.mark.parametrize("dtype", [BF16, FURTHER(FP16)])
@pytest.mark.parametrize("stored", [FP8, np.int8, np.uint8])
def test_every_stored_byte_is_read_exactly(backend, stored, dtype, tokens):
    """Each request has one key, which holds a byte at every place in a word. Its LSE and its output give that back."""
    pages = ((np.arange(256)[:, None] + np.arange(32) % 5) % 256).astype(np.uint8).view(stored).reshape(256, 1, 1, 32)
    want = oracle.stored_values(pages)
    q = np.zeros((256, tokens, 8, want.shape[-1]), dtype)
    q[:, :, range(8), range(8)] = 1
    keys = np.where(np.isnan(want).any(axis=-1, keepdims=True), np.zeros_like(pages), pages)
    cache = jattn.PagedKVCache(keys, pages, k_scale=1.0, v_scale=1.0)
    options = {"causal": False, "scale": 2**-10, "return_lse": True, "backend": backend}
    out, lse = jattn.paged_attention(q, cache, np.arange(256)[:, None], [1] * 256, **options)
    np.testing.assert_array_equal(oracle.wide(out), np.broadcast_to(want, out.shape))
    want_lse = oracle.stored_values(keys)[:, :, 0, :8] * 2**-10
    np.testing.assert_allclose(lse, np.broadcast_to(want_lse, lse.shape), atol=1e-6)


@pytest.mark.parametrize("heads", [FURTHER((1, 1)), FURTHER((16, 2)), FURTHER((40, 2)), FURTHER((71, 1))], ids=str)
def test_any_group_of_heads(backend, heads):
    Quantised.random("int8", "head token", [1, 3, 2], [3000, 130, 1], heads=heads).check(padded, backend)


@pytest.mark.parametrize("kind", [SLOW_TO_INTERPRET(E4M3), FURTHER("int4")])
def test_options_and_garbage_before_the_window(backend, kind):
    data = Quantised.random(kind, "token token", [2, 20], [700, 300], hidden=[698 - 190, 280 - 190])
    options = {"softcap": 2.0, "alibi_slopes": [0.01, 0.1], "sinks": [3.0, -1], "scale": 0.2}
    data.check(padded, backend, window=(190, None), **options)


@pytest.mark.compiled
@pytest.mark.slow
def test_dropout_and_trees(backend):
    data = Quantised.random("int8", "head+zero head+zero", [5, 20], [200, 150], heads=(4, 1))
    data.check(padded, backend, dropout_rate=0.3, dropout_key=jax.random.key(0))
    data.check(packed, backend, tree_mask=random_trees([5, 20]), alibi_slopes=[0.1] * 4)


@pytest.mark.slow("interpreter")
@pytest.mark.parametrize(("q", "k", "v"), [(1e20, 1e-21, 1e30), FURTHER(1e-20, 1e19, 1e-30)])
def test_values_beyond_float16_and_small_weights(backend, q, k, v):
    """The second key has a weight of exp(-18), and the only value."""
    keys, values = channel0([100, -80], dtype=np.int8)[None], filled([0, 100], dtype=np.int8)[None]
    cache = jattn.PagedKVCache(keys, values, k_scale=k, v_scale=np.full((1, 2, 1), v))
    out = jattn.paged_attention(channel0([q])[None], cache, [[0]], [2], scale=1, backend=backend)
    np.testing.assert_allclose(oracle.wide(out), 100 * v * np.exp(-180 * k * float(BF16(q))), rtol=0.05)


@pytest.mark.compiled
def test_a_row_of_zeros_among_tiny_values(backend):
    v, q = filled([0, 3e-12])[None], filled([0])[None]
    cache = jattn.PagedKVCache.empty(1, 2, 1, 16, "int8", k_scale="per_token", v_scale="per_token")
    out = jattn.paged_attention(
        q, jattn.append_kv(cache, np.zeros_like(v), v, [[0]], [2], backend=backend), [[0]], [2], backend=backend
    )
    assert_same_bits(out, v[:, 1:] / BF16(2))


def appended(kind, specs, dims, layout, backend, lay_out=packed):
    """Returns a batch, and the cache before and after its keys were appended to 3 tokens of each request."""
    rng, batch, codings = np.random.default_rng(0), Batch.random([0] * 3, [20, 0, 5], heads=(3, 3), dims=dims), {}
    batch.k[0][1] = batch.v[0][2, :, 0] = 0
    for name, spec, dim in zip("kv", specs.split(), dims, strict=True):
        for suffix, x in zip(("scale", "zero"), caches.random_coding(rng, kind, spec, 3, dim, 1), strict=True):
            codings[f"{name}_{suffix}"] = "per_token" if x is not None and "token" in spec else x
    before = jattn.PagedKVCache.empty(16, 5, 3, dims[0], kind, v_head_dim=dims[1], layout=layout, **codings)
    before = jax.tree.map(lambda x: np.full_like(x, 3) if x.ndim > 2 else x, before)
    table, lengths = rng.permutation(15).reshape(3, 5), np.add(lengths_of(batch.k), 3)
    tokens = {"q_lens": lengths_of(batch.k)} if lay_out is padded else {"cu_seqlens": offsets_of(batch.k)}
    after = jattn.append_kv(before, lay_out(batch.k)[0], lay_out(batch.v)[0], table, lengths, **tokens, backend=backend)
    return batch, table, before, after


@pytest.mark.parametrize(
    ("kind", "specs", "dims", "layout"),
    [
        (E4M3, "channel token", (64, 48), "NHD"),
        FURTHER("int8", "token+zero tensor+zero", (128, 256), "HND"),
        ("int4", "head+zero token+zero", (96, 32), "HND"),
        FURTHER("int4", "token channel+zero", (128, 128), "NHD"),
        FURTHER("int8", "none head", (16, 16), "NHD"),
    ],
    ids=str,
)
def test_append_rounds_to_nearest_and_changes_only_the_new_rows(backend, kind, specs, dims, layout):
    batch, table, before, after = appended(kind, specs, dims, layout, backend)
    for name, spec in zip("kv", specs.split(), strict=True):
        for b, new in enumerate(map(oracle.wide, getattr(batch, name))):
            stored, scale, zero = (
                x[3:] if np.ndim(x) == 3 else x for x in caches.read(after, name, table[b], len(new) + 3)
            )
            oracle.check_quantised(stored, new / scale + zero, kind)
            if "token" in spec:  # each row fills the type's range, and saturates nowhere
                low, high = oracle.LIMITS[kind]
                span = np.ptp(np.pad(new, ((0, 0), (0, 0), (0, 1))), axis=-1) / (high - low)
                want = span if "zero" in spec else abs(new).max(axis=-1) / high
                np.testing.assert_allclose(scale[..., 0], np.maximum(want, 2.0**-120), rtol=1e-6)
                assert (abs(new / scale + zero - (low + high) / 2) <= (high - low) / 2 + 1e-3).all()
    untouched = np.ones((16, 5), bool)
    for pages, length in zip(table, lengths_of(batch.k), strict=True):
        untouched[pages[np.arange(3, 3 + length) // 5], np.arange(3, 3 + length) % 5] = False
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        old, new = (
            x if x.ndim < 3 else np.moveaxis(x, 1 + (layout == "HND"), 1)[untouched] for x in (old, np.asarray(new))
        )
        assert_same_bits(new, old)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        (FP8, [448, 465, 1000, -1000, np.inf, 17], [448, 448, 448, -448, 448, 16]),
        (jnp.int8, [127.5, -1000, 0.5, 1.5, -np.inf, np.nan], [127, -128, 0, 2, -128, 0]),
        FURTHER(jnp.int4, [7.5, -9, 2.5, -1.5, np.inf, np.nan], [7, -8, 2, -2, 7, 0]),
    ],
)
def test_stores_saturate(backend, dtype, given, stored):
    new = filled(given, 32)[None]
    cache = jattn.PagedKVCache.empty(1, 6, 1, 32, dtype, k_scale=1, v_scale=1)
    cache = jattn.append_kv(cache, new, new, [[0]], [6], backend=backend)
    np.testing.assert_array_equal(oracle.stored_values(cache.k), filled(stored, 32, float)[None])


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int4])
def test_an_integer_cache_keeps_small_values_by_default(backend, dtype):
    k, v = filled([0] * 4, 32)[None], filled([0.1, 0.2, 0.3, 0.4], 32)[None]
    cache = jattn.append_kv(jattn.PagedKVCache.empty(2, 2, 1, 32, dtype), k, v, [[0, 1]], [4], backend=backend)
    assert cache.k_scale.shape == cache.v_scale.shape == (2, 2, 1)
    out = jattn.paged_attention(k, cache, [[0, 1]], [4], backend=backend)
    np.testing.assert_allclose(oracle.wide(out[0, :, 0, 0]), [0.1, 0.15, 0.2, 0.25], rtol=2**-6)


def test_the_layouts_are_as_documented():
    cache = jattn.PagedKVCache.empty(5, 16, 2, 24, jnp.int4, layout="HND", k_scale=0.5, v_scale="per_token")
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(cache)] == [
        *[((5, 2, 16, 12), np.uint8)] * 2,
        ((), FP32),
        ((5, 2, 16), FP32),
    ]
    pages = jnp.array([[[[1, -2, -8, 7]]]], jnp.int4)
    assert jattn.PagedKVCache(pages, pages, k_scale=1, v_scale=1).k.ravel().tolist() == [0xE1, 0x78]


def test_a_donated_cache_keeps_its_memory_and_leaves_the_callers_scales():
    scale, new = jnp.ones(2), jnp.ones((1, 3, 2, 64), BF16)
    cache = jattn.PagedKVCache.empty(8, 16, 2, 64, jnp.int8, k_scale=scale, k_zero=scale, v_scale="per_token")
    addresses = {x.unsafe_buffer_pointer() for x in (cache.k, cache.v, cache.v_scale)}
    cache = jax.jit(lambda cache: jattn.append_kv(cache, new, new, [[5]], [3]), donate_argnums=0)(cache)
    assert {x.unsafe_buffer_pointer() for x in (cache.k, cache.v, cache.v_scale)} == addresses
    assert scale.tolist() == [1, 1] and cache.k.sum(dtype=int) == 2 * new.size


@pytest.mark.parametrize(
    ("kind", "per", "zero_points", "shape"),
    [(E4M3, "tensor", False, ()), ("int8", "head", True, (3,)), ("int4", "channel", True, (3, 8))],
)
def test_calibration_fills_the_range(kind, per, zero_points, shape):
    samples, (low, high) = normal(np.random.default_rng(0), 2, 50, 3, 8, dtype=FP32) + 1, oracle.LIMITS[kind]
    samples[:, 0], samples[0, 1] = np.inf, np.nan
    found = jattn.calibrate_kv(samples, 2 * samples, kind, per=per, zero_points=zero_points)
    assert {x.shape for x in found.values()} == {shape} and len(found) == 2 + 2 * zero_points
    scale, zero = (np.reshape(found.get(name, 0), (3, -1) if shape else ()) for name in ("k_scale", "k_zero"))
    stored, axes = samples[:, 2:] / scale + zero, (0, 1, *range(2 + len(shape), 4))
    assert stored.min() >= low - 1e-3 and stored.max() <= high + 1e-3
    np.testing.assert_allclose(np.nanmax(samples[:, 1:] / scale + zero, axis=axes), high, rtol=1e-5)
    np.testing.assert_allclose(
        found["v_scale"],
        jattn.calibrate_kv(samples, samples, kind, per=per, zero_points=zero_points, margin=2)["k_scale"],
    )
    assert jattn.PagedKVCache.empty(1, 1, 3, 8, kind, **found).v_scale.shape == shape
