"""`fp8_weights`: attention on fp8 inputs with its second product in fp8 too."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP8, FP32, FURTHER, Batch, assert_same_bits, normal, unpack
from tests.support.caches import in_fp8

WEIGHT_ERROR = 2**-4  # half a unit in fp8's last place


def error_bound(values, b, **options):
    """Each weight is off by that share at most, and the output is rounded to bfloat16."""
    sizes = Batch(values.q, values.k, [abs(x) for x in values.v])
    return (WEIGHT_ERROR + 2**-7) * sizes.expected(b, None, **options)[0]


@pytest.mark.parametrize(
    ("form", "dims", "options"),
    [
        ("packed", (128, 128), {"causal": True}),
        FURTHER("dense", (64, 64), {"sinks": [1.0, 2, 3, 4]}),
        FURTHER("dense", (80, 40), {"window": (150, 9), "kv_starts": [131, 0, 1, 0]}),
        FURTHER("packed", (16, 104), {"scale": 3.0, "sinks": [1.0, 2, 3, 4], "q_offset": -30, "causal": True}),
    ],
    ids=str,
)
def test_only_the_weights_are_rounded(backend, form, dims, options):
    batch = Batch.random([70, 0, 3, 5], [520, 5, 2, 0], heads=(4, 2), dims=dims)
    batch.hide(0, slice(131 if "kv_starts" in options else 0))
    stored, descales, values = in_fp8(batch, 4)
    call, inputs, places, _ = stored.lay_out(form)
    out, lse = call(**inputs, **descales, **options, fp8_weights=True, return_lse=True, backend=backend)
    for b, (got, got_lse) in enumerate(zip(unpack(out, places, 0), unpack(lse, places, -np.inf), strict=True)):
        exact, naive = (values.expected(b, dtype, **options) for dtype in (None, BF16))
        assert (abs(oracle.wide(got) - exact[0]) <= error_bound(values, b, **options)).all()
        assert np.linalg.norm(oracle.wide(got) - exact[0]) <= 0.03 * np.linalg.norm(exact[0])
        oracle.check_lse(got_lse, exact[1], naive[1])


@pytest.mark.compiled
def test_it_changes_the_result_on_a_hopper_alone(backend):
    q, k, v = normal(np.random.default_rng(0), 3, 1, 256, 2, 64).astype(FP8)
    with_it, without = (jattn.attention(q, k, v, fp8_weights=x, backend=backend) for x in (True, False))
    assert (with_it != without).any() == (backend == "mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("heavy_key", [0, -1])
def test_a_long_context_keeps_its_light_keys(heavy_key):
    """One key has as much weight as all others, each of which has too little for fp8 beside it."""
    length = 2**19
    q, k, v = (np.zeros((1, rows, heads, 16), FP32) for rows, heads in ((512, 64), (length, 1), (length, 1)))
    q[..., 0], k[0, heavy_key, 0, 0] = 1, 13
    v[..., 0], v[0, heavy_key] = 1.375, 0
    out = jattn.attention(*(x.astype(FP8) for x in (q, k, v)), scale=1, fp8_weights=True, backend="mosaic")
    np.testing.assert_allclose(oracle.wide(out[..., 0]), 1.375 * length / (length + np.exp(13)), rtol=2**-8)


@pytest.mark.compiled
@pytest.mark.parametrize(
    "options", [{"softcap": 3.0}, FURTHER({"mask": lambda b, h, i, j: i >= j}), FURTHER({"return_max_logit": True})]
)
def test_options_that_the_loop_has_no_room_for_keep_their_accuracy(backend, options):
    q, k, v = normal(np.random.default_rng(0), 3, 1, 256, 2, 64).astype(FP8)
    with_it, without = (jattn.attention(q, k, v, **options, fp8_weights=x, backend=backend) for x in (True, False))
    jax.tree.map(assert_same_bits, with_it, without)


def test_it_needs_fp8_inputs():
    q = np.zeros((1, 8, 2, 16), BF16)
    with pytest.raises(ValueError, match="fp8_weights needs q, k and v in float8_e4m3fn, or round_to_fp8=True"):
        jattn.attention(q, q, q, fp8_weights=True)
