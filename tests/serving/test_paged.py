"""Paged attention and appending."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support.batches import (
    BF16,
    FP16,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    channel0,
    filled,
    lengths_of,
    offsets_of,
    on_device,
    packed,
    padded,
    paged,
)


@pytest.mark.parametrize(
    ("form", "page_size", "layout"),
    [
        FURTHER("paged", 16, "NHD"),
        SLOW_TO_INTERPRET("paged-packed", 64, "HND"),
        SLOW_TO_INTERPRET("paged-packed", 12, "NHD"),
        *(
            FURTHER("paged-packed", size, layout)
            for size, layout in [
                (1, "NHD"),
                (1, "HND"),
                (7, "HND"),
                (8, "NHD"),
                (24, "HND"),
                (256, "NHD"),
                (1000, "NHD"),
            ]
        ),
    ],
)
def test_prompts_continued_prompts_and_decodes_in_one_call(backend, form, page_size, layout):
    batch = Batch.random([70, 1, 0, 9, 8], [70, 600, 5, 150, 6], heads=(4, 2))
    batch.check(form, backend, causal=True, pages={"page_size": page_size, "layout": layout})


@pytest.mark.parametrize(
    "dims",
    [SLOW_TO_INTERPRET((128, 128)), (72, 40), *map(FURTHER, [(8, 8), (192, 128), (256, 256), (64, 256)])],
    ids=str,
)
def test_a_long_decode_is_split_and_merged(backend, dims):
    batch = Batch.random([1, 1], [1100, 40], heads=(4, 1), dims=dims, dtype=FP16)
    batch.check("paged", backend, causal=True, sinks=[7.0, 0, -1, 3])


@pytest.mark.compiled
@pytest.mark.slow
def test_many_uneven_requests(backend):
    rng = np.random.default_rng(0)
    kv_lens = np.where(rng.random(300) < 0.03, 3000, rng.integers(0, 200, 300))
    Batch.random(rng.choice([0, 1, 1, 1, 4, 20], 300), kv_lens, dims=(32, 32)).check(
        "paged-packed", backend, causal=True
    )


@pytest.mark.slow("interpreter")
def test_without_query_lengths(backend):
    for tokens in (1, 20):
        batch = Batch.random([tokens] * 2, [100, 31])
        results = jattn.paged_attention(
            np.stack(batch.q), *paged(batch.k, batch.v, 32), [100, 31], return_lse=True, backend=backend
        )
        batch.compare(*results, causal=True)


@pytest.mark.slow("interpreter")
def test_empty_requests_between_decodes(backend):
    Batch.random([0, 1, 0, 1], [0, 3, 0, 5], heads=(9, 3)).check("paged-packed", backend, causal=True)


@pytest.mark.parametrize("tokens", [1, SLOW_TO_INTERPRET(13)])
def test_bytes_past_the_length_do_not_count(backend, tokens):
    batch = Batch([channel0([1] * tokens)], [channel0([0] * 13)], [filled([1] * 13)])
    outs = [batch.run("paged", backend, pages={"fill": fill})[0][0] for fill in (0, np.nan, np.inf)]
    assert (outs[0] == 1).all()
    assert_same_bits(outs[1:], [outs[0]] * 2)


@pytest.mark.slow("interpreter")
def test_pages_before_the_window_may_be_missing(backend):
    batch = Batch.random([1, 20], [500, 300])
    batch.hide(0, slice(499 - 70))
    batch.hide(1, slice(280 - 70))
    batch.check("paged-packed", backend, causal=True, window=(70, None))


def test_each_request_reads_its_own_pages(backend):
    values = np.repeat([0, 1], 32).astype(BF16).reshape(4, 16, 1, 1) * np.ones(16, BF16)
    out = jattn.paged_attention(
        np.ones((2, 1, 1, 16), BF16), jattn.PagedKVCache(values, values), [[0, 1], [2, 3]], [17, 17], backend=backend
    )
    assert out[:, 0, 0, 0].tolist() == [0, 1]


def test_no_pages(backend):
    cache, new = jattn.PagedKVCache.empty(0, 16, 1, 16, BF16), np.ones((1, 1, 1, 16), BF16)
    cache = jattn.append_kv(cache, new, new, [[]], on_device([1]), backend=backend)
    assert not jattn.paged_attention(new, cache, [[]], [0], backend=backend).any()
    assert jnp.isnan(jattn.paged_attention(new, cache, [[]], on_device([1]), backend=backend)).all()


@pytest.mark.parametrize(
    ("lay_out", "layout", "page_size", "dims"),
    [(padded, "NHD", 16, (64, 64)), (packed, "HND", 5, (192, 128)), (packed, "NHD", 1, (8, 24))],
)
def test_append_changes_only_the_new_rows(backend, lay_out, layout, page_size, dims):
    batch, old = Batch.random([0] * 4, [40, 7, 17, 0], heads=(3, 3), dims=dims), [3, 7, 16, 0]
    geometry = {"page_size": page_size, "layout": layout, "entries": 40}
    want, table = paged(batch.k, batch.v, **geometry)
    before, _ = paged(*([x[:n] for x, n in zip(xs, old, strict=True)] for xs in (batch.k, batch.v)), **geometry)
    k, v = ([x[n:] for x, n in zip(xs, old, strict=True)] for xs in (batch.k, batch.v))
    tokens = {"q_lens": lengths_of(k)} if lay_out is padded else {"cu_seqlens": offsets_of(k)}
    k, v = (np.where(np.isnan(x), np.asarray(5, BF16), x) for x in (lay_out(k)[0], lay_out(v)[0]))
    got = jattn.append_kv(before, k, v, table, lengths_of(batch.k), **tokens, backend=backend)
    assert got.layout == layout
    jax.tree.map(assert_same_bits, got, want)
    assert np.isnan(before.k).sum() > np.isnan(got.k).sum()  # the argument is not changed


def test_append_writes_nothing_that_has_no_place(backend):
    """The last request has more new tokens than keys, so nothing says which of them is its key."""
    cache, new = jattn.PagedKVCache.empty(4, 2, 1, 8, BF16), np.stack([filled([1, 2], 8)] * 5)
    table, lengths = on_device([[-1], [4], [2**32 + 1], [2], [0]]), on_device([2, 2, 2, 3, 1])
    cache = jattn.append_kv(cache, new, new, table, lengths, backend=backend)
    np.testing.assert_array_equal(np.float32(cache.k[:, :, 0, 0]), [[np.nan, 0], [0, 0], [0, 1], [0, 0]])


@pytest.mark.compiled
def test_a_donated_cache_keeps_its_memory(backend):
    cache, new = jattn.PagedKVCache.empty(8, 16, 2, 64, BF16), jnp.ones((1, 3, 2, 64), BF16)
    addresses = {x.unsafe_buffer_pointer() for x in (cache.k, cache.v)}
    cache = jax.jit(lambda cache: jattn.append_kv(cache, new, new, [[5]], [3], backend=backend), donate_argnums=0)(
        cache
    )
    assert {x.unsafe_buffer_pointer() for x in (cache.k, cache.v)} == addresses
    assert cache.k.sum() == new.size


@pytest.mark.gpu
def test_a_cache_past_2_to_the_32_elements():
    pages = 2**16 + 8
    new, table = jnp.full((1, 64, 8, 128), 3, BF16), [[pages - 1]]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache):
        cache = jattn.append_kv(cache, new, new, table, [64], backend="mosaic")
        return cache, [jattn.paged_attention(q, cache, table, [64], backend="mosaic") for q in (new, new[:, :1])]

    cache, outs = step(jattn.PagedKVCache.empty(pages, 64, 8, 128, BF16))
    assert cache.k.size > 2**32
    assert all((out == 3).all() for out in outs)
    assert (cache.v[-1] == 3).all() and not cache.v[:16].any()


def test_the_layouts_are_as_documented():
    for layout, shape in (("NHD", (5, 16, 2)), ("HND", (5, 2, 16))):
        cache = jattn.PagedKVCache.empty(5, 16, 2, 24, FP16, v_head_dim=8, layout=layout)
        assert [x.shape for x in jax.tree.leaves(cache)] == [(*shape, 24), (*shape, 8)]
        assert (cache.num_pages, cache.page_size, cache.num_kv_heads, cache.k.dtype) == (5, 16, 2, FP16)
