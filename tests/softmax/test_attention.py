"""The contract that dense, packed and paged attention share."""

import dataclasses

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
    offsets_of,
    packed,
    padded,
)


@pytest.mark.parametrize(
    ("form", "causal", "dtype"),
    [
        ("dense", True, BF16),
        FURTHER("dense", False, FP16),
        FURTHER("packed", True, FP16),
        SLOW_TO_INTERPRET("packed", False, BF16),
    ],
)
def test_uneven_lengths(backend, form, causal, dtype):
    Batch.random([130, 0, 70, 5, 3], [300, 9, 33, 128, 0], dtype=dtype).check(form, backend, causal=causal)


@pytest.mark.slow("interpreter")
def test_no_lengths_and_no_lse(backend):
    batch = Batch.random([129] * 2, [260] * 2, heads=(1, 1), dims=(128, 128))
    out = jattn.attention(*map(np.stack, (batch.q, batch.k, batch.v)), causal=True, backend=backend)
    for b in range(2):
        oracle.check(out[b], *(batch.expected(b, dtype, causal=True)[0] for dtype in (None, BF16)))


@pytest.mark.parametrize("form", ["dense", SLOW("packed"), SLOW("paged"), "paged-packed"])
def test_float32(form):
    Batch.random([150, 1, 0], [700, 90, 4], dtype=FP32, heads=(4, 2)).check(form, "xla", causal=True)


OPTIONS = {
    "scale": {"scale": 0.3},
    "negative scale": {"scale": -0.2},
    "zero scale": {"scale": 0},
    "window": {"window": (140, 3)},
    "left window": {"window": (20, None)},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": [0.5, 0.02]},
    "alibi by request": {"alibi_slopes": [[0.5, 0.02], [0.01, 0.25], [1, 1]]},
    "sinks": {"sinks": [6.0, -np.inf]},
    "kv_starts": {"kv_starts": [131, 2, 0]},
    "q_offset": {"q_offset": -3, "causal": True},
    "q_offset by request": {"q_offset": [200, 1000, 0], "window": (64, 0)},
}


@pytest.mark.compiled
@pytest.mark.parametrize("form", ["dense", FURTHER("paged-packed")])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matters(backend, form, name):
    batch = Batch.random([70, 2, 1], [400, 700, 0])
    out = batch.check(form, backend, **OPTIONS[name])[0]
    without = batch.expected(0, causal=OPTIONS[name].get("causal", False))[0]
    assert abs(oracle.wide(out) - without).max() > 0.05


@pytest.mark.parametrize(
    ("form", "causal"),
    [FURTHER("dense", False), SLOW_TO_INTERPRET("packed", True), FURTHER("paged", True), ("paged-packed", False)],
)
@pytest.mark.slow("interpreter")
def test_all_options_together(backend, form, causal):
    batch, rng = Batch.random([40, 2, 9], [420, 700, 3], heads=(4, 2)), np.random.default_rng(0)
    batch.hide(0, slice(133))
    batch.hide(1, slice(400))
    options = {
        "alibi_slopes": rng.random((3, 4)) / 20,
        "sinks": rng.random(4),
        "kv_starts": [133, 5, 0],
        "q_offset": [300, 690, -4],
    }
    batch.check(form, backend, causal=causal, scale=0.2, window=(290, 7), softcap=4.0, out_dtype=FP32, **options)


@pytest.mark.slow("interpreter")
def test_scale_and_softcap_as_arrays(backend):
    batch = Batch.random([20], [150])
    batch.compare(*batch.run("dense", backend, scale=jnp.float32(0.3), softcap=jnp.float32(2)), scale=0.3, softcap=2)


@pytest.mark.slow("interpreter")
def test_other_16_bit_output(backend):
    Batch.random([70], [70]).check("dense", backend, out_dtype=FP16)


@pytest.mark.parametrize(
    "dims",
    [
        (59, 59),
        SLOW_TO_INTERPRET((136, 72)),
        FURTHER((192, 128)),
        SLOW_TO_INTERPRET((256, 256)),
        *(
            FURTHER(dims)
            for dims in [
                (1, 3),
                (8, 8),
                (72, 72),
                (80, 80),
                (96, 96),
                (136, 136),
                (64, 256),
                (256, 64),
                (256, 128),
                (192, 192),
            ]
        ),
    ],
    ids=str,
)
def test_head_dims_with_signal_in_the_last_columns(backend, dims):
    batch = Batch.random([70, 3], [200, 65], dims=dims)
    for x in (*batch.q, *batch.k, *batch.v):
        x[..., :-8] = 0
    batch.check("packed", backend, causal=True, scale=0.5)


@pytest.mark.parametrize("ratio", [3, *map(FURTHER, (7, 16)), *map(FURTHER, (5, 8, 12, 71))])
@pytest.mark.parametrize("form", [SLOW_TO_INTERPRET("dense"), "paged"])
def test_head_ratios(backend, ratio, form):
    batch = Batch.random([2], [20], heads=(2 * ratio, 2), dims=(16, 16))
    batch.v[0][:] = np.arange(2)[:, None]
    out = batch.check(form, backend)[0]
    np.testing.assert_allclose(oracle.wide(out[0, :, 0]), np.arange(2 * ratio) // ratio, rtol=2**-8)


@pytest.mark.slow("interpreter")
def test_few_queries_on_a_long_contiguous_cache(backend):
    Batch.random([2, 1, 0], [900, 300, 5], heads=(6, 2), dims=(40, 20)).check("dense", backend, causal=True)


@pytest.mark.slow("interpreter")
def test_packed_lengths_and_starts_count_from_each_offset(backend):
    batch = Batch.random([5, 9], [30, 150])
    batch.hide(1, slice(4))
    q, places = packed([np.full_like(batch.q[0], np.nan), *batch.q])
    k, v = (padded(x, 160)[0].reshape(320, 1, 64) for x in (batch.k, batch.v))
    out, lse = jattn.varlen_attention(
        q,
        k,
        v,
        offsets_of(batch.q) + 5,
        [0, 160, 320],
        causal=True,
        kv_lens=[30, 150],
        kv_starts=[0, 4],
        return_lse=True,
        backend=backend,
    )
    batch.compare(*([x[place] for place in places[1:]] for x in (out, lse)), causal=True, kv_starts=[0, 4])
    assert not out[:5].any() and (lse[:5] == -np.inf).all()


def test_a_sequence_of_nan_leaves_its_neighbours_alone(backend):
    batch = Batch.random([33, 11, 20], [33, 11, 20])
    clean = batch.check("packed", backend)
    for x in (batch.q, batch.k, batch.v):
        x[1][:] = np.nan
    outs, _ = batch.run("packed", backend)
    assert np.isnan(outs[1]).all()
    for b in (0, 2):
        assert_same_bits(outs[b], clean[b])


def small(backend, q, k, v, dtype=BF16, **options):
    """Returns channel 0 of the output, and the LSE, for one head of scalars."""
    arrays = channel0(q, dtype=dtype), channel0(k, dtype=dtype), filled(v, dtype=dtype)
    out, lse = jattn.attention(*(x[None] for x in arrays), scale=1, return_lse=True, backend=backend, **options)
    return oracle.wide(out)[0, :, 0, 0].tolist(), np.asarray(lse)[0, :, 0].tolist()


def test_more_queries_than_keys(backend):
    assert small(backend, [0, 0, 0], [0], [5], causal=True) == ([0, 0, 5], [-np.inf, -np.inf, 0])


def test_a_masked_key_has_no_weight_beside_a_very_low_logit(backend):
    assert small(backend, [250], [-240, 0], [1, 7], FP16, causal=True, q_offset=0)[0] == [1]


@pytest.mark.slow("interpreter")
def test_huge_logits_do_not_overflow(backend):
    q = [3e5, -7e5, 1.1e6, 1.3e9, -1.7e12, 1.9e17]
    assert small(backend, q, [3.3e6, 1.7e6], [2, 3])[0] == [2, 3, 2, 2, 3, 2]


@pytest.mark.slow("interpreter")
def test_softcap_of_one(backend):
    assert small(backend, [1], [2, 4], [0, 1], softcap=1, out_dtype=FP32)[0] == pytest.approx([0.5088], abs=1e-3)


@pytest.mark.slow("interpreter")
def test_a_window_of_one_key(backend):
    assert small(backend, [0, 0, 0], [0, 0, 0], [1, 2, 6], window=(0, 0))[0] == [1, 2, 6]


def test_kv_lens_and_kv_starts(backend):
    assert small(backend, [0], [0, 0], [1, 3], kv_lens=[1], kv_starts=[0])[0] == [1]
    assert small(backend, [0], [0, 0], [1, 3], kv_lens=[2], kv_starts=[1])[0] == [3]


def test_an_empty_row_has_its_sink_as_lse(backend):
    assert small(backend, [0, 0], [0], [4], causal=True, sinks=[0.0]) == (
        [0, 2],
        pytest.approx([0, np.log(2)], abs=1e-6),
    )


@pytest.mark.slow("interpreter")
def test_lengths_around_a_tile(backend):
    lengths = [1, 63, 65, 192]
    batch = Batch([channel0([0])] * 4, [channel0([1] * n) for n in lengths], [filled(range(n)) for n in lengths])
    assert [out[0, 0, 0] for out in batch.run("packed", backend)[0]] == [(n - 1) / 2 for n in lengths]


@pytest.mark.slow("interpreter")
def test_sides_and_offsets_of_any_size(backend):
    batch, huge = Batch.random([4, 4], [9, 9]), 2**40
    batch.check("dense", backend, window=(huge, huge), q_offset=[2, 2])
    batch.check("dense", backend, window=(huge, 0), q_offset=[-huge, 2**28])


@pytest.mark.parametrize(("q_shape", "k_shape"), [((0, 4), (0, 5)), ((2, 0), (2, 5)), ((2, 3), (2, 0))], ids=str)
def test_empty_axes(backend, q_shape, k_shape):
    q, k = np.ones((*q_shape, 2, 16), BF16), np.ones((*k_shape, 1, 16), BF16)
    out, lse = jattn.attention(q, k, k, sinks=[1, 2], return_lse=True, backend=backend)
    assert out.shape == q.shape and not out.any()
    np.testing.assert_allclose(lse, np.broadcast_to([1, 2], q.shape[:-1]), rtol=1e-6)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("form", "dims"),
    [
        SLOW("packed", (64, 64)),
        FURTHER("paged-packed", (128, 128)),
        FURTHER("packed", (192, 128)),
        FURTHER("paged", (256, 256)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("optimised")
def test_long_sequences_repeat_bit_for_bit(backend, form, dims):
    """There are more tiles than a GPU has multiprocessors, so blocks take several, in any order."""
    batch = Batch.random([1500, 1, 700, 3], [2100, 9000, 700, 4000], heads=(12, 2), dims=dims)
    first = np.concatenate(batch.check(form, backend, causal=True))
    for _ in range(3):
        assert_same_bits(np.concatenate(batch.run(form, backend, causal=True)[0]), first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "dims", "options"),
    [
        ("dense", (128, 128), {"causal": True}),
        ("dense", (256, 256), {"window": (70, 3)}),
        ("packed", (64, 64), {}),
        ("packed", (192, 128), {"causal": True, "window": (100, None)}),
        ("paged", (72, 72), {"causal": True}),
        ("paged-packed", (128, 128), {"causal": True, "sinks": np.linspace(-1, 3, 4)}),
    ],
    ids=str,
)
def test_a_small_call_has_the_bits_of_one_that_fills_the_chip(kernels, form, dims, options):
    """The small one has one consumer in a block, and the large one two."""
    q_lens, kv_lens = [130, 0, 70, 33, 65], [300, 9, 33, 128, 0]
    large = Batch.random(q_lens * 16, kv_lens * 16, heads=(4, 2), dims=dims)
    small = dataclasses.replace(large, q=large.q[:5], k=large.k[:5], v=large.v[:5])
    got = large.run(form, kernels, **options)[0][:5]
    assert_same_bits(np.concatenate(got), np.concatenate(small.check(form, kernels, **options)))


@pytest.mark.slow("interpreter")
def test_hidden_tiles_are_skipped(backend):
    """A value that was read and given no weight would still spread its NaN."""
    batch = Batch.random([640], [640], heads=(1, 1), dims=(16, 16))
    batch.v[0][[0, -1]] = np.nan
    (out,), _ = batch.run("dense", backend, causal=True, window=(100, None))
    assert np.isnan(out[[0, -1]]).all() and np.isfinite(out[256:512]).all()


@pytest.mark.parametrize("queries", [COMPILED(3), FURTHER(200)])
def test_a_window_side_of_minus_one_is_open_and_a_cap_of_zero_is_none(backend, queries):
    batch = Batch.random([queries], [300], dims=(32, 32))
    q, k, v = (x[0][None] for x in (batch.q, batch.k, batch.v))

    def attend(side, cap):
        return jattn.attention(q, k, v, window=(side, side), softcap=cap, return_lse=True, backend=backend)

    for function in (attend, jax.jit(attend)):
        batch.compare(*function(-1, 0.0))


@pytest.mark.parametrize("queries", [COMPILED(2), FURTHER(130)])
@pytest.mark.parametrize("fill", [-1e9, float(jnp.finfo(BF16).min), float(jnp.finfo(jnp.float32).min)])
def test_a_row_that_a_bias_fills_is_the_mean_of_the_values(backend, queries, fill):
    """The fill absorbs the logits, and the logarithm of each part's count of keys too."""
    q, k = (np.zeros((1, length, 1, 64), BF16) for length in (queries, 1100))
    v = filled(np.arange(1100) >= 1024, 64)[None]
    bias = np.zeros((queries, 1100), np.float32)
    bias[0] = fill
    out = jattn.attention(q, k, v, bias=bias, backend=backend)
    np.testing.assert_allclose(oracle.wide(out), 76 / 1100, rtol=2**-8)
