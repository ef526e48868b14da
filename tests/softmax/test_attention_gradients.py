"""Gradients of dense, packed and paged attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    COMPILED,
    FP16,
    FP32,
    FURTHER,
    SLOW,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    channel0,
    filled,
    normal,
    paged,
)
from tests.support.gradients import check_gradients, cotangents_for, gradients, pull_back


def test_the_oracle_agrees_with_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"q": (5, 4, 3), "k": (7, 2, 3), "v": (7, 2, 2), "bias": (4, 5, 7), "slopes": (4,), "sinks": (4,)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()} | {"scale": 0.7, "softcap": 1.3}
    fixed = {"window": (3, 1), "mask": rng.random((5, 7)) < 0.7, "kept": 2.0 * (rng.random((4, 5, 7)) < 0.5)}
    cotangents = {"d_out": rng.standard_normal((5, 4, 2)), "d_lse": rng.standard_normal((5, 4))}
    got = oracle.attention_gradients(**inputs, **fixed, **cotangents)
    for name, value in inputs.items():
        step = 1e-6 * rng.standard_normal(np.shape(value))
        above, below = (oracle.attention(**inputs | {name: value + x}, **fixed) for x in (step, -step))
        change = sum(np.vdot(a - b, d) for a, b, d in zip(above, below, cotangents.values(), strict=True))
        assert 2 * np.vdot(got[name.replace("slopes", "alibi_slopes")], step) == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize(
    ("form", "causal", "dtype", "dim", "deterministic"),
    [
        ("packed", True, BF16, 128, False),
        SLOW_TO_INTERPRET("dense", False, FP16, 64, False),
        FURTHER("packed", False, FP16, 64, True),
        COMPILED("paged-packed", True, BF16, 64, False),
        FURTHER("paged", False, FP16, 128, True),
        FURTHER("dense", True, BF16, 128, True),
        FURTHER("dense", False, FP16, 128, False),
        FURTHER("packed", True, BF16, 64, False),
    ],
)
def test_uneven_lengths(backend, form, causal, dtype, dim, deterministic):
    batch = Batch.random([150, 0, 70, 3], [200, 9, 33, 0], dtype=dtype, dims=(dim, dim))
    check_gradients(batch, form, backend, causal=causal, deterministic=deterministic)


@pytest.mark.parametrize("form", ["packed", SLOW("paged")])
def test_float32(form):
    check_gradients(Batch.random([150, 1, 0], [700, 90, 4], dtype=FP32, heads=(4, 2)), form, "xla", causal=True)


OPTIONS = {
    "negative scale": {"scale": -0.2},
    "zero scale": {"scale": 0},
    "window": {"window": (140, 3)},
    "left window": {"window": (20, None), "q_offset": [350, 0, 0]},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": [0.5, 0.02]},
    "sinks": {"sinks": [6.0, -np.inf]},
    "kv_starts": {"kv_starts": [131, 2, 0]},
    "q_offset": {"q_offset": -3, "causal": True},
    "float32 output": {"out_dtype": FP32},
}


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("form", "dim"), [("dense", 128), ("paged-packed", 64)])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, form, dim, name):
    check_gradients(Batch.random([270, 2, 1], [400, 700, 0], dims=(dim, dim)), form, backend, **OPTIONS[name])


@pytest.mark.parametrize(
    ("form", "wanted"),
    [
        ("packed", "q k v alibi_slopes sinks scale softcap"),
        FURTHER("packed", "q k v sinks"),
        FURTHER("paged-packed", "q k v alibi_slopes sinks scale softcap"),
        FURTHER("dense", "q k v alibi_slopes sinks scale softcap"),
    ],
)
@pytest.mark.slow("interpreter")
def test_all_options_together(backend, form, wanted):
    batch, rng = Batch.random([40, 2, 9], [150, 200, 3], heads=(4, 2), dims=(32, 32)), np.random.default_rng(0)
    batch.hide(0, slice(33))
    batch.hide(1, slice(100))
    batch.q[2][:2] = np.nan  # they see no key
    options = {"alibi_slopes": rng.random((3, 4)) / 20, "sinks": rng.random(4), "kv_starts": [33, 5, 0]}
    options |= {"q_offset": [100, 190, -9], "dropout_rate": 0.2, "dropout_key": jax.random.key(3)}
    check_gradients(batch, form, backend, wanted.split(), scale=0.2, window=(90, 7), softcap=2.0, **options)


@pytest.mark.parametrize(("form", "dims"), [("packed", (192, 128)), FURTHER("paged-packed", (256, 256))], ids=str)
@pytest.mark.slow("interpreter")
def test_options_where_two_warpgroups_share_the_keys(backend, form, dims):
    batch = Batch.random([140, 9], [150, 3], heads=(2, 1), dims=dims)
    batch.hide(0, slice(33))
    batch.q[1][:2] = np.nan  # they see no key
    options = {"kv_starts": [33, 0], "q_offset": [30, -9], "dropout_rate": 0.2, "dropout_key": jax.random.key(3)}
    check_gradients(batch, form, backend, scale=0.1, window=(90, 7), softcap=2.0, **options)


@pytest.mark.parametrize("wanted", ["v", FURTHER("q"), *map(FURTHER, ["k", "kv", "qk", "qv"])])
def test_some_gradients(backend, wanted):
    check_gradients(Batch.random([70], [150], heads=(1, 1), dims=(80, 80)), "dense", backend, wanted, causal=True)


@pytest.mark.parametrize("name", ["alibi_slopes", "sinks"])
@pytest.mark.compiled
def test_only_the_gradient_of_an_option(backend, name):
    batch = Batch.random([70, 9], [90, 5], heads=(8, 2), dims=(16, 16))
    check_gradients(batch, "dense", backend, [name], **{name: np.linspace(0.01, 0.5, 8)})


@pytest.mark.parametrize(
    "dims",
    [
        SLOW_TO_INTERPRET((200, 136)),
        FURTHER((59, 59)),
        *map(FURTHER, [(1, 3), (72, 72), (80, 80), (96, 96), (136, 136), (128, 40), (40, 128), (192, 128), (192, 64)]),
        *map(FURTHER, [(64, 256), (256, 64), (192, 192), (256, 256)]),
    ],
    ids=str,
)
def test_head_dims_with_signal_in_the_last_columns(backend, dims):
    batch = Batch.random([140, 3], [140, 65], dims=dims, heads=(1, 1))
    for x in (*batch.q, *batch.k, *batch.v):
        x[..., :-8] = 0
    check_gradients(batch, "packed", backend, causal=True, scale=0.5)
    if max(dims) <= 128:  # above that, there is one backward pass
        check_gradients(batch, "packed", backend, causal=True, scale=0.5, deterministic=True)


@pytest.mark.parametrize(("ratio", "deterministic"), [FURTHER(3, False), *(FURTHER(n, n != 5) for n in (5, 7, 16, 71))])
def test_head_ratios(backend, ratio, deterministic):
    batch = Batch.random([70], [90], heads=(2 * ratio, 2), dims=(16, 16))
    check_gradients(batch, "dense", backend, causal=True, deterministic=deterministic)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "layout", "dim"), [(1, "NHD", 64), (24, "HND", 80), (256, "HND", 256)])
def test_page_sizes_and_layouts(backend, page_size, layout, dim):
    batch = Batch.random([70, 1], [300, 130], heads=(4, 2), dims=(dim, dim))
    check_gradients(batch, "paged", backend, causal=True, pages={"page_size": page_size, "layout": layout})


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "layout"), [(5, "NHD"), (201, "HND")])
def test_one_page_for_each_request(backend, page_size, layout):
    """Its copies run past the end of the page."""
    batch = Batch.random([page_size, 1, 2], [page_size, page_size, 3], heads=(4, 2))
    pages = {"page_size": page_size, "layout": layout, "entries": 1}
    check_gradients(batch, "paged-packed", backend, causal=True, pages=pages)


@pytest.mark.parametrize("deterministic", [FURTHER(False), True])
@pytest.mark.slow("interpreter")
def test_a_shared_page_gets_the_sum(backend, deterministic):
    batch = Batch.random([5, 1, 2], [40, 33, 37], heads=(1, 1), dims=(16, 16))
    for x in (*batch.k[1:], *batch.v[1:]):
        x[:32] = np.nan
    cache, table = paged(batch.k, batch.v, 16)
    table[1:, :2] = table[0, :2]
    for xs in (batch.k, batch.v):
        xs[1][:32] = xs[2][:32] = xs[0][:32]
    d_outs, d_lses = cotangents_for(batch)
    options = {"page_table": table, "kv_lens": [40, 33, 37], "cu_seqlens_q": [0, 5, 6, 8], "return_lse": True}
    inputs = {"q": np.concatenate(batch.q), "cache": cache, "deterministic": deterministic, "backend": backend}
    got = pull_back(jattn.paged_attention, inputs | options, ["cache"], tuple(map(np.concatenate, (d_outs, d_lses))))[1]

    def pages(name, dtype):
        total = np.zeros(cache.k.shape)
        for b, one in enumerate(zip(batch.q, batch.k, batch.v, d_outs, d_lses, strict=True)):
            entry, row = np.divmod(np.arange(len(batch.k[b])), 16)
            total[table[b, entry], row] += oracle.attention_gradients(*one, causal=True, dtype=dtype)[name]
        return total

    for name in "kv":
        gradient = getattr(got["cache"], name)
        oracle.check_gradient(gradient, pages(name, None), pages(name, BF16))
        assert not gradient[np.isnan(cache.k)].any()


def test_append_sends_each_cotangent_to_the_row_that_it_came_from(backend):
    rng = np.random.default_rng(0)
    pages, new, d_pages = normal(rng, 3, 4, 2, 8), normal(rng, 2, 3, 2, 8), normal(rng, 2, 3, 4, 2, 8)
    inputs = {"cache": jattn.PagedKVCache(pages, pages), "k": new, "v": new}
    options = {"page_table": [[2, 0], [-1, 1]], "kv_lens": [5, 1], "q_lens": [2, 1], "backend": backend}
    got = pull_back(jattn.append_kv, inputs | options, inputs, jattn.PagedKVCache(*d_pages))[1]
    for name, cotangent in zip("kv", d_pages, strict=True):
        d_new, d_old = np.zeros_like(new), cotangent.copy()
        d_new[0, :2], d_old[[2, 0], [3, 0]] = cotangent[[2, 0], [3, 0]], 0
        assert_same_bits(got[name], d_new)
        assert_same_bits(getattr(got["cache"], name), d_old)


@pytest.mark.compiled
@pytest.mark.parametrize("layout", ["NHD", FURTHER("HND")])
def test_append_then_attend_has_the_gradient_of_attention(backend, layout):
    batch = Batch.random([20, 1], [30, 17], heads=(2, 2), dims=(16, 24))
    cache, table = paged(batch.k, batch.v, 16, layout=layout)  # its rows of the new tokens get overwritten
    old, (d_outs, d_lses), places = [10, 16], cotangents_for(batch), batch.lay_out("paged", pages={"layout": layout})[3]

    def call(q, k, v, cache):
        cache = jattn.append_kv(cache, k, v, table, [30, 17], cu_seqlens=[0, 20, 21], backend=backend)
        return jattn.paged_attention(q, cache, table, [30, 17], cu_seqlens_q=[0, 20, 21], backend=backend)

    new = {name: np.concatenate([x[n:] for x, n in zip(getattr(batch, name), old, strict=True)]) for name in "kv"}
    inputs = new | {"q": np.concatenate(batch.q), "cache": cache}
    got = pull_back(call, inputs, inputs, np.concatenate(d_outs))[1]
    for b, rows in enumerate((slice(20), slice(20, 21))):
        operands = batch.q[b], batch.k[b], batch.v[b], d_outs[b], 0 * d_lses[b]
        exact, naive = (oracle.attention_gradients(*operands, causal=True, dtype=dtype) for dtype in (None, BF16))
        oracle.check_gradient(got["q"][rows], exact["q"], naive["q"])
        for name in "kv":
            cached = getattr(got["cache"], name)[places[b]]
            oracle.check_gradient(np.concatenate([cached[: old[b]], got[name][rows]]), exact[name], naive[name])
            assert not cached[old[b] :].any()


@pytest.mark.compiled
@pytest.mark.parametrize(("dim", "deterministic"), [(64, False), FURTHER(128, False), FURTHER(128, True)])
def test_a_sequence_of_nan_leaves_its_neighbours_alone(backend, dim, deterministic):
    batch = Batch.random([33, 11, 20], [33, 11, 20], dims=(dim, dim))
    clean = check_gradients(batch, "packed", backend, deterministic=deterministic)
    for x in (batch.q, batch.k, batch.v):
        x[1][:] = np.nan
    got = gradients(batch, "packed", backend, deterministic=deterministic)[2]
    for name in "qkv":
        assert np.isnan(got[name][1]).all()
        for b in (0, 2):
            assert_same_bits(got[name][b], clean[name][b])


def small(backend, q, k, v, loss, dtype=BF16, **options):
    """Returns channel 0 of the gradients of q, k and v, for one head of scalars and a loss on (out, LSE)."""

    def run(*arrays):
        out, lse = jattn.attention(*arrays, scale=1, return_lse=True, backend=backend, **options)
        return loss(out[0, :, 0, 0].astype(FP32), lse[0, :, 0]).sum()

    arrays = channel0(q, dtype=dtype), channel0(k, dtype=dtype), filled(v, dtype=dtype)
    return [oracle.wide(x)[0, :, 0, 0].tolist() for x in jax.grad(run, (0, 1, 2))(*(x[None] for x in arrays))]


@pytest.mark.compiled
def test_small_cases_with_known_gradients(backend):
    def output(out, _):
        return out

    assert small(backend, [1] * 3, [2], [5], jnp.add, causal=True) == [[0, 0, 2], [1], [1]]
    assert small(backend, [1], [2], [5], lambda _, lse: lse)[0] == [2]
    assert small(backend, [1], [2, 4], [0, 1], output, FP16, softcap=1)[0] == pytest.approx([-0.0340], abs=1e-4)
    assert small(backend, [250], [-240, 0], [1, 7], output, FP16, causal=True, q_offset=0) == [[0], [0, 0], [1, 0]]
    assert small(backend, [3e5, -1.7e12], [3.3e6, 1.7e6], [2, 3], output) == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.compiled
@pytest.mark.parametrize(("q_shape", "k_shape"), [((0, 4), (0, 5)), ((2, 3), (2, 0))], ids=str)
def test_empty_axes(backend, q_shape, k_shape):
    q, k = np.ones((*q_shape, 2, 16), BF16), np.ones((*k_shape, 1, 16), BF16)
    inputs = {"q": q, "k": k, "v": k, "sinks": np.ones(2, FP32), "bias": np.ones((q_shape[1], k_shape[1]), FP32)}
    call = functools.partial(jattn.attention, return_lse=True, backend=backend)
    got = pull_back(call, inputs, inputs, (q, np.ones(q.shape[:-1], FP32)))[1]
    assert got.pop("sinks").tolist() == [np.prod(q_shape)] * 2
    assert all(x.shape == inputs[name].shape and not x.any() for name, x in got.items())


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("form", "dim"), [("packed", 64), ("packed", 128), ("paged-packed", 128)])
def test_more_tiles_than_the_chip_takes_at_once(backend, form, dim, deterministic):
    batch = Batch.random([1100, 1, 700, 3], [1300, 2000, 700, 900], heads=(8, 4), dims=(dim, dim))
    check_gradients(batch, form, backend, causal=True, deterministic=deterministic)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "q_lens", "kv_lens", "heads", "dims", "options"),
    [
        ("dense", [250], [60], (19, 1), (16, 16), {"window": (None, 0), "q_offset": -180}),
        ("dense", [40], [3], (1, 1), (64, 64), {}),
        ("packed", [700, 0, 1, 333], [900, 9, 130, 0], (14, 2), (128, 128), {"causal": True}),
        ("dense", [3100, 70], [77, 5], (2, 2), (72, 40), {"deterministic": True}),
        ("dense", [600], [600], (8, 1), (256, 256), {"causal": True}),
        ("paged-packed", [500, 2], [600, 300], (8, 1), (128, 128), {"causal": True}),
    ],
)
def test_few_keys_share_their_queries_among_blocks(backend, form, q_lens, kv_lens, heads, dims, options):
    check_gradients(Batch.random(q_lens, kv_lens, heads=heads, dims=dims), form, backend, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend_name", ["mosaic", "xla"])
def test_deterministic_gradients_repeat_bit_for_bit(backend_name):
    q, k, v, d_out = jnp.asarray(normal(np.random.default_rng(0), 4, 4, 2048, 8, 128))
    options = {"causal": True, "deterministic": True, "backend": backend_name}

    def dense(q, k, v, slopes):
        return jattn.attention(q, k, v, alibi_slopes=slopes, **options)

    def one_kv_head(q, k, v, _):
        return jattn.attention(q, k[:, :, :1], v[:, :, :1], **options)

    def on_shared_pages(q, k, v, _):
        cache = jattn.PagedKVCache(*(x.reshape(-1, 16, 8, 128) for x in (k, v)))
        return jattn.paged_attention(q, cache, np.tile(np.arange(128), (4, 1)), [2048] * 4, **options)

    def packed_in_a_window(q, k, v, _):
        offsets = [0, 3001, 3001, 3070, 8190]
        flat = (x.reshape(-1, 8, 128) for x in (q, k, v))
        return jattn.varlen_attention(*flat, offsets, offsets, window=(700, None), **options).reshape(q.shape)

    def full(q, k, v, _):
        return jattn.attention(q, k, v, **options | {"causal": False}, kv_starts=[0, 130, 1000, 2047])

    plain = ((x, None) for x in (dense, one_kv_head, on_shared_pages, packed_in_a_window, full))
    for function, slopes in ((dense, jnp.full(8, 0.01)), *plain):
        run = jax.jit(lambda d_out, *inputs, function=function: jax.vjp(function, *inputs)[1](d_out))
        first = run(d_out, q, k, v, slopes)
        for _ in range(30):
            same = jax.tree.map(jnp.array_equal, run(d_out, q, k, v, slopes), first)
            assert all(jax.tree.leaves(same))
