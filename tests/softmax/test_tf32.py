"""float32 attention on the tensor cores, which the matmul precision allows or forbids."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._inputs.precision import allows_tf32
from tests.support import oracle
from tests.support.batches import COMPILED, FP16, FP32, FURTHER, Batch, normal
from tests.support.gradients import cotangents_for, gradients


@pytest.fixture
def tf32():
    with jax.default_matmul_precision(None):  # JAX's own default
        yield


def check(batch, outs, lses, **options):
    """TF32 has the mantissa of float16."""
    for b, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        exact, naive = (batch.expected(b, dtype, **options) for dtype in (None, FP16))
        oracle.check(out, exact[0], naive[0])
        oracle.check_lse(lse, exact[1], naive[1])


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize(
    ("form", "dims", "options"),
    [
        ("packed", (32, 32), {"causal": True}),
        FURTHER("dense", (128, 128), {"causal": True}),
        FURTHER("dense", (72, 40), {"window": (40, 3), "softcap": 3.0}),
        FURTHER("packed", (64, 128), {"bias": None}),
        COMPILED("paged-packed", (128, 128), {"causal": True}),
        COMPILED("paged", (64, 64), {"causal": True}),
    ],
)
def test_values_and_gradients(kernels, form, dims, options):
    batch = Batch.random([100, 0, 1, 3], [130, 9, 600, 0], heads=(4, 2), dims=dims, dtype=FP32)
    wanted = ["q", "k", "v"]
    if "bias" in options:
        form, wanted = "dense", [*wanted, "bias"]
        options = {"bias": normal(np.random.default_rng(2), 4, 4, 100, 600, dtype=FP32)}
    check(batch, *batch.run(form, kernels, **options), **options)
    *_, got = gradients(batch, form, kernels, wanted, **options)
    for b, sequence in enumerate(zip(batch.q, batch.k, batch.v, *cotangents_for(batch), strict=True)):
        own = batch.own_options(b, **options)
        exact, naive = (oracle.attention_gradients(*sequence, dtype=dtype, **own) for dtype in (None, FP16))
        for name in wanted:
            gradient = got[name][b]
            gradient = gradient[:, : len(batch.q[b]), : len(batch.k[b])] if name == "bias" else gradient
            oracle.check_gradient(gradient, exact[name], naive[name], name)


def test_an_append_and_its_gradient_keep_every_bit(kernels):
    k, v, d_k, d_v = (normal(np.random.default_rng(i), 2, 16, 2, 64, dtype=FP32) for i in range(4))
    empty = jattn.PagedKVCache.empty(2, 16, 2, 64, FP32)

    def appended(k, v):
        cache = jattn.append_kv(empty, k, v, [[1], [0]], [16, 16], backend=kernels)
        return cache.k[::-1], cache.v[::-1]

    pages, pull_back = jax.vjp(appended, k, v)
    np.testing.assert_array_equal([*pages, *pull_back((d_k, d_v))], [k, v, d_k, d_v])


@pytest.mark.gpu("mosaic")
@pytest.mark.usefixtures("tf32")
def test_values_keep_the_range_of_float32_and_are_rounded_without_bias(kernels):
    batch = Batch.random([64], [256], dtype=FP32)
    batch.v[0] = (1 + abs(batch.v[0])) * np.float32(1e30)
    (out,), _ = batch.run("dense", kernels)
    error = out / batch.expected(0)[0] - 1
    assert 1e-6 < abs(error).max() < 5e-4 and abs(error.mean()) < 3e-5


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::jattn.FallbackWarning")
def test_one_jitted_function_follows_the_setting():
    q, k, v = (normal(np.random.default_rng(i), 1, 200, 2, 64, dtype=FP32) for i in range(3))
    exact = oracle.attention(q[0], k[0], v[0])[0]

    def error(function, precision):
        with jax.default_matmul_precision(precision):
            return abs(function(q, k, v)[0] - exact).max()

    attend = jax.jit(jattn.attention)
    assert error(attend, "highest") < 5e-6 < error(attend, None) == error(attend, "tensorfloat32") < 2e-3
    assert error(attend, "float32") < 5e-6
    assert error(lambda *qkv: jattn.flax_attention(*qkv, precision=jax.lax.Precision.HIGHEST), None) < 5e-6
    assert error(lambda *qkv: jattn.flax_attention(*qkv, precision="default"), "highest") == error(attend, None)


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32")
@pytest.mark.filterwarnings("error::jattn.FallbackWarning")
def test_flax_at_its_defaults_gets_the_kernels():
    x = normal(np.random.default_rng(0), 2, 300, 256, dtype=FP32)
    own, theirs = (
        flax.linen.MultiHeadAttention(4, attention_fn=attend)
        for attend in (jattn.flax_attention, flax.linen.dot_product_attention)
    )
    weights = theirs.init(jax.random.key(0), x)
    assert "prefill_mma" in jax.jit(own.apply).lower(weights, x).as_text()
    oracle.check_share(np.asarray(own.apply(weights, x)), oracle.wide(theirs.apply(weights, x)), 2e-3)


@pytest.mark.parametrize(
    ("precision", "allowed"),
    [
        ("default", True),
        ("high", True),
        (jax.lax.Precision.HIGH, True),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, True),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3, False),
        ("highest", False),
        ("F32_F32_F32", False),
        (("default", "highest"), False),
    ],
)
def test_the_settings(precision, allowed):
    assert allows_tf32(precision) == allowed
    if isinstance(precision, str):
        with jax.default_matmul_precision(precision):
            assert allows_tf32() == allowed


@pytest.mark.parametrize(
    ("precision", "dim", "message"),
    [("highest", 64, "a matmul precision that allows TF32"), (None, 136, "up to 128 in float32, got 136")],
)
def test_a_named_backend_says_what_it_lacks(precision, dim, message):
    q = jnp.zeros((1, 4, 1, dim))
    with jax.default_matmul_precision(precision), pytest.raises(ValueError, match=message):
        jattn.attention(q, q, q, backend="mosaic")
