"""Gradients of linear attention, with states passed in and in a pool."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP16, FP32, FURTHER, normal, packed, padded
from tests.support.recurrences import Sequences


def test_the_oracle_agrees_with_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"q": (5, 4, 3), "k": (5, 2, 3), "v": (5, 2, 6), "decay": (2,), "state": (2, 3, 6)}
    inputs = {name: rng.random(shape) for name, shape in shapes.items()}
    cotangents = {"d_out": rng.standard_normal((5, 4, 6)), "d_final": rng.standard_normal((2, 3, 6))}
    got = oracle.recurrence_gradients(**inputs, **cotangents)
    for name, value in inputs.items():
        step = 1e-6 * rng.standard_normal(value.shape)
        above, below = (oracle.recurrence(**inputs | {name: value + x}) for x in (step, -step))
        change = sum(np.vdot(a - b, d) for a, b, d in zip(above, below, cotangents.values(), strict=True))
        assert 2 * np.vdot(got[name], step) == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize(("lay_out", "dtype"), [(padded, BF16), FURTHER(packed, FP16), FURTHER(packed, BF16)])
def test_prompts_steps_and_empty_requests(backend, lay_out, dtype):
    Sequences.random([140, 1, 0], dtype=dtype, heads=(2, 1), dims=(32, 48)).check_gradients(lay_out, backend)


@pytest.mark.compiled
@pytest.mark.parametrize("lay_out", [packed, FURTHER(padded)])
def test_a_pool(backend, lay_out):
    sequences = Sequences.random([70, 1, 0, 5, 1, 9, 1, 0], heads=(4, 2), dims=(32, 32))
    sequences.check_gradients(lay_out, backend, slots=[3, 0, 7, 5, 6, -1, -1, 2], has_state=[1, 1, 1, 0, 0, 1, 1, 0])


@pytest.mark.slow
def test_float32():
    Sequences.random([150, 1, 0], dtype=FP32, heads=(4, 2)).check_gradients(packed, "xla")


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (192, 32), (20, 59), (72, 136), (3, 2)], ids=str)
def test_heads_and_dims(backend, dims):
    Sequences.random([131, 1], heads=(6, 2), dims=dims).check_gradients(packed, backend, scale=0.3)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("name", ["q", "k", "v", "decay", "state"])
def test_one_gradient(backend, name):
    Sequences.random([1, 1]).check_gradients(padded, backend, slots=[2, 0], wanted=[name])


@pytest.mark.parametrize(
    ("lay_out", "lengths", "heads", "dim", "dtype"),
    [
        pytest.param(packed, [700, 1, 0, 70], (1, 1), 16, BF16, marks=pytest.mark.slow("interpreter")),
        FURTHER(packed, [3, 2500, 1, 0, 1030, 256], (4, 2), 128, BF16),
        FURTHER(padded, [2000, 700, 0], (4, 2), 72, FP16),
        FURTHER(padded, [2048], (2, 2), 128, BF16),
    ],
)
def test_a_long_sequence_that_is_cut_into_spans(backend, lay_out, lengths, heads, dim, dtype):
    sequences = Sequences.random(lengths, heads=heads, dims=(dim, dim), dtype=dtype, least_decay=1e-3)
    sequences.check_pool(lay_out, backend, slots=range(len(lengths), 0, -1))
    sequences.check_gradients(lay_out, backend, wanted=["k", "state"] if dim == 16 else None)


def last_channel(backend, tokens, decay):
    """The gradients of one channel of the last row, summed over heads, for inputs of ones."""

    def loss(q, k, v, decay):
        return jattn.linear_attention(q, k, v, decay, backend=backend)[0][0, -1, :, 0].astype(FP32).sum()

    return jax.grad(loss, (0, 1, 2, 3))(*[np.ones((1, tokens, np.size(decay), 32), BF16)] * 3, np.asarray(decay, FP32))


@pytest.mark.compiled
def test_any_decay(backend):
    decay = np.array([0, 0.84, 3, 100, np.inf])
    *others, d_decay = last_channel(backend, 256, decay)
    assert all(np.isfinite(x).all() for x in others)
    age = np.arange(1, 256)[:, None]
    np.testing.assert_allclose(d_decay, -np.sqrt(32) * (age * np.exp(-decay * age)).sum(axis=0), rtol=1e-4, atol=1e-30)
    assert last_channel(backend, 2, np.log(2))[3] == pytest.approx(-2.828, abs=1e-3)


@pytest.mark.compiled
def test_a_sequence_trained_in_pieces_and_its_scale(backend):
    q, k, v, d_out = normal(np.random.default_rng(0), 4, 1, 100, 2, 16)

    def loss(q, k, v, decay, scale):
        total, state = 0, None
        for part in (slice(50), slice(50, 100)):
            pieces = (x[:, part] for x in (q, k, v))
            out, state = jattn.linear_attention(*pieces, decay, initial_state=state, scale=scale, backend=backend)
            total += jnp.vdot(out.astype(FP32), d_out[:, part].astype(FP32))
        return total

    *got, d_decay, d_scale = jax.grad(loss, range(5))(q, k, v, 0.05, 0.5)
    operands = q[0], k[0], v[0], 0.05, None, d_out[0], np.zeros((2, 16, 16))
    exact, naive = (oracle.recurrence_gradients(*operands, scale=0.5, dtype=dtype) for dtype in (None, BF16))
    for name, gradient in zip("qkv", got, strict=True):
        oracle.check_gradient(gradient[0], exact[name], naive[name], name)
    assert d_decay == pytest.approx(exact["decay"].sum(), abs=3e-4 * abs(exact["decay"]).sum())
    terms = oracle.recurrence(*operands[:4], scale=1)[0] * oracle.wide(d_out[0])
    assert d_scale == pytest.approx(terms.sum(), abs=2**-7 * np.linalg.norm(terms))


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("q", "k", "v", "d_out", "scale"),
    [(128, 128, 2**-10, 2**-8, 1 / 8), (2**-10, 2**-10, 128, 128, 1 / 8), (2**-12, 2**-12, 2**-6, 4096, 32)],
    ids=["q.k", "d_out.v", "scale * d_out"],
)
def test_float16_with_a_product_beyond_its_range(backend, q, k, v, d_out, scale):
    q, k, v, d_out = (np.full((1, 70, 1, 64), x, FP16) for x in (q, k, v, d_out))
    _, back = jax.vjp(lambda *qkv: jattn.linear_attention(*qkv, 0, scale=scale, backend=backend)[0], q, k, v)
    exact = oracle.recurrence_gradients(
        q[0], k[0], v[0], np.zeros(1), None, d_out[0], np.zeros((1, 64, 64)), scale=scale
    )
    for name, gradient in zip("qkv", back(d_out), strict=True):
        np.testing.assert_allclose(oracle.wide(gradient[0]), exact[name], rtol=2**-9, err_msg=name)
