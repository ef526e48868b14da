"""The options that act on single pairs of a query and a key, in both passes."""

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
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    dropout_pattern,
    normal,
)
from tests.support.gradients import check_gradients

KEY = jax.random.key(7)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 4, 70, 131), FP32),
        FURTHER((2, 1, 1, 131), BF16),
        COMPILED((4, 70, 1), FP32),
        *(FURTHER(shape, BF16) for shape in [(2, 4, 70, 131), (70, 130), (130,), (2, 1, 70, 130), (2, 4, 1, 1)]),
        FURTHER((2, 4, 70, 130), FP32),
        FURTHER((4, 1, 130), FP16),
    ],
    ids=str,
)
def test_a_bias_of_any_shape(backend, shape, dtype):
    batch = Batch.random([70, 33], [max(130, shape[-1]), 64], heads=(4, 2), dims=(32, 32))
    bias = normal(np.random.default_rng(5), *shape, dtype=dtype)
    check_gradients(batch, "dense", backend, ["q", "k", "v", "bias"], bias=bias, causal=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        SLOW_TO_INTERPRET((2, 1, 70, 130), bool),
        FURTHER((70, 131), jnp.int8),
        FURTHER((2, 2, 70, 131), bool),
        FURTHER((2, 1, 1, 130), jnp.int32),
        FURTHER((1, 2, 70, 130), jnp.uint8),
        FURTHER((70, 1), jnp.uint16),
        FURTHER((130,), jnp.int16),
    ],
    ids=str,
)
def test_a_mask_of_any_shape_and_type(backend, shape, dtype):
    batch, mask = (
        Batch.random([70, 33], [max(130, shape[-1]), 64], dims=(80, 80)),
        np.random.default_rng(5).random(shape),
    )
    if mask.ndim > 1 and shape[-2] > 1:
        mask[..., 3, :] = 1  # a row that sees nothing
    check_gradients(batch, "dense", backend, mask=jnp.asarray(mask < 0.6, dtype))


@pytest.mark.parametrize(("q_len", "dim"), [FURTHER(2, 64), FURTHER(200, 128), FURTHER(70, 256)])
def test_every_option_with_nan_in_the_padding_and_under_the_mask(backend, q_len, dim):
    batch, rng = Batch.random([q_len, 1], [400, 300], heads=(4, 2), dims=(dim, dim)), np.random.default_rng(5)
    bias, mask = normal(rng, 2, 4, q_len, 400, dtype=FP32), rng.random((q_len, 400)) < 0.8
    bias[1, :, 1:] = bias[1, ..., 300:] = bias[:, :, ~mask] = np.nan
    bias[0, :, 0, :200] = -np.inf
    options = {"bias": bias, "mask": mask, "dropout_rate": 0.3, "dropout_key": KEY, "softcap": 3.0, "window": (350, 9)}
    options |= {"alibi_slopes": rng.random(4) / 50, "sinks": rng.random(4)}
    batch.check("dense", backend, **options)
    check_gradients(batch, "dense", backend, ["q", "k", "v", "bias"], **options)


@pytest.mark.compiled
def test_a_row_whose_bias_swamps_its_lse(backend):
    """Additive masks make such rows. Their weights are equal, and the LSE has no bits left for log(keys)."""
    q, v = np.zeros((1, 3, 1, 16), BF16), np.ones((1, 8, 1, 16), BF16)
    bias = np.broadcast_to(np.array([[-1e9], [np.finfo(FP32).min], [0]], FP32), (3, 8))
    out, back = jax.vjp(lambda v: jattn.attention(q, 0 * v, v, bias=bias, backend=backend), v)
    assert (out == 1).all() and (back(jnp.ones_like(out))[0] == 3 / 8).all()


@pytest.mark.slow("interpreter")
def test_every_backend_draws_the_same_pattern(backend):
    shape = 2, 2, 70, 136
    assert (dropout_pattern(shape, 0.4, KEY, backend) == dropout_pattern(shape, 0.4, KEY, "xla")).all()


def test_the_pattern_depends_on_the_key_and_on_nothing_else():
    whole = dropout_pattern((2, 2, 70, 136), 0.4, KEY, "xla")
    assert (dropout_pattern((1, 1, 9, 20), 0.4, KEY, "xla") == whole[:1, :1, :9, :20]).all()
    assert (dropout_pattern(whole.shape, jnp.float32(0.4), jax.random.key_data(KEY), "xla") == whole).all()
    assert (dropout_pattern(whole.shape, 0.4, jax.random.key(7, impl="rbg"), "xla") != whole).any()


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_weights_are_dropped_independently_at_the_rate(rate):
    kept = np.stack([dropout_pattern((4, 4, 128, 128), rate, jax.random.key(i), "xla") for i in range(4)])
    centred, noise = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate)), 4.5 / np.sqrt(kept.size)
    assert abs(centred.mean()) < noise
    for shift, axes in [*((1, axis) for axis in range(5)), (8, 4), ((1, 1), (3, 4)), ((1, -1), (3, 4))]:
        assert abs((centred * np.roll(centred, shift, axes)).mean()) < noise
    assert abs((centred * centred.swapaxes(3, 4)).mean() - 1 / 128) < 2 * noise
    for axes in ((3, 4), (2, 3), (2, 4), (1, 2)):  # a product of two hashes must not show in a rectangle's corners
        sides = centred * np.roll(centred, 1, axes[0])
        assert abs((sides * np.roll(sides, 1, axes[1])).mean()) < noise


@pytest.mark.parametrize(
    ("form", "dim", "deterministic"),
    [
        FURTHER("dense", 64, False),
        FURTHER("packed", 128, False),
        FURTHER("packed", 128, True),
        FURTHER("paged", 64, False),
    ],
)
def test_dropout_in_both_passes(backend, form, dim, deterministic):
    batch = Batch.random([140, 1], [200, 300], dims=(dim, dim))
    options = {"dropout_rate": 0.25, "dropout_key": KEY, "causal": True}
    outs = batch.check(form, backend, **options)
    assert abs(oracle.wide(outs[0]) - batch.expected(0, causal=True)[0]).max() > 0.05
    check_gradients(batch, form, backend, deterministic=deterministic, **options)


@pytest.mark.compiled
def test_options_that_change_nothing(backend):
    x = normal(np.random.default_rng(0), 1, 9, 2, 16)
    want = jattn.attention(x, x, x, backend=backend)
    assert_same_bits(jattn.attention(x, x, x, dropout_key=KEY, backend=backend), want)
    got = jattn.attention(x, x, x, bias=0, mask=[[1]], dropout_rate=jnp.float32(0), dropout_key=KEY, backend=backend)
    np.testing.assert_allclose(oracle.wide(got), oracle.wide(want), rtol=2**-7)
