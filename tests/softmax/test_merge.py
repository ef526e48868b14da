"""Merging partial results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    channel0,
    filled,
    normal,
)
from tests.support.gradients import cotangents_for, pull_back


@pytest.mark.parametrize(
    ("parts", "shape", "dtype"),
    [
        SLOW_TO_INTERPRET(1, (8,), BF16),
        (3, (5, 3, 128), BF16),
        SLOW_TO_INTERPRET(8, (37, 72), FP16),
        (19, (9, 59), FP32),
        (2, (3, 520), FP32),
        (2, (150, 1), BF16),
        SLOW_TO_INTERPRET(2, (70, 2), FP32),
        (2, (70, 12), FP16),
    ],
    ids=str,
)
def test_stacked_and_listed_parts(backend, parts, shape, dtype):
    rng = np.random.default_rng(0)
    outs, lses = normal(rng, parts, *shape, dtype=dtype), normal(rng, parts, *shape[:-1], dtype=FP32) * 3
    empty = rng.random(lses.shape) < 0.3
    outs[empty], lses[empty] = np.nan, -np.inf
    exact = oracle.merge(outs, lses)
    for arguments in ((outs, lses), (list(outs), tuple(lses))):
        out, lse = jattn.merge_states(*arguments, backend=backend)
        assert out.dtype == dtype
        oracle.check(out, exact[0], oracle.merge(outs, lses, dtype=dtype)[0])
        oracle.check_lse(lse, exact[1])


def test_the_identity(backend):
    nothing, seven = (np.zeros((1, 8), BF16), np.float32([-np.inf])), (np.full((1, 8), 7, BF16), np.float32([0]))
    for other in (nothing, seven):
        for got, want in zip(
            jattn.merge_states(*zip(nothing, other, strict=True), backend=backend), other, strict=True
        ):
            assert_same_bits(got, want)


def test_lses_far_apart(backend):
    out, lse = jattn.merge_states(filled([1, 2]), np.float32([[-3e38], [1e30]]), out_dtype=FP32, backend=backend)
    assert out.dtype == FP32 and (out == 2).all() and lse == np.float32(1e30)


def test_no_parts_and_no_rows(backend):
    out, lse = jattn.merge_states(np.zeros((0, 3, 8), BF16), np.zeros((0, 3)), backend=backend)
    assert out.shape == (3, 8) and not out.any() and (lse == -np.inf).all()
    assert jattn.merge_states(np.zeros((2, 0, 8), BF16), np.zeros((2, 0)), backend=backend)[0].shape == (0, 8)


@pytest.mark.slow("interpreter")
@pytest.mark.parametrize(
    ("values", "dtype", "want"),
    [(([1], [0] * 3), BF16, 0.25), (([32] * 1024, [32] * 1024), FP16, 32)],
    ids=["uneven", "large sums"],
)
def test_parts_weigh_by_their_keys(backend, values, dtype, want):
    v = [filled(part, dtype=dtype) for part in values]
    outs, lses = Batch([channel0([0], dtype=dtype)] * 2, v, v).run("packed", backend)
    assert (jattn.merge_states(outs, lses, backend=backend)[0] == want).all()


@pytest.mark.slow("interpreter")
def test_split_then_merge_is_unsplit(backend):
    batch, cuts = Batch.random([30], [200]), [(0, 77), (77, 77), (77, 190), (190, 200)]
    parts = Batch(batch.q * 4, *([x[0][a:b] for a, b in cuts] for x in (batch.k, batch.v)))
    options = {"causal": True, "alibi_slopes": [0.1, 0.01]}
    outs, lses = parts.run("packed", backend, q_offset=[170 - a for a, _ in cuts], out_dtype=FP32, **options)
    out, lse = jattn.merge_states(outs, lses, out_dtype=BF16, backend=backend)
    batch.compare([out], [lse], **options)


@pytest.mark.parametrize(
    ("stacked", "dim", "dtype"),
    [(True, 300, BF16), (False, 20, FP32), FURTHER(True, 128, FP16)],
)
def test_gradients_with_empty_parts(backend, stacked, dim, dtype):
    rng = np.random.default_rng(0)
    outs, lses = normal(rng, 3, 9, dim, dtype=dtype), normal(rng, 3, 9, dtype=FP32)
    lses[1, :4] = lses[:, 0] = -np.inf
    outs[np.isinf(lses)] = np.nan
    cotangents = normal(rng, 9, dim, dtype=dtype), normal(rng, 9, dtype=FP32)
    inputs = {"outs": outs, "lses": lses} if stacked else {"outs": list(outs), "lses": list(lses)}
    got = pull_back(jattn.merge_states, inputs | {"backend": backend}, inputs, cotangents)[1]
    references = (oracle.merge_gradients(outs, lses, *cotangents, dtype=x) for x in (None, dtype))
    for name, exact, naive in zip(inputs, *references, strict=True):
        oracle.check_gradient(np.asarray(got[name]), exact, naive, name)
        assert not np.asarray(got[name])[np.isinf(lses)].any()


@pytest.mark.compiled
def test_the_gradient_of_one_part(backend):
    def loss(out):
        parts = [jnp.zeros((1, 8)), out, jnp.ones((1, 8))], [np.array([x], FP32) for x in (-np.inf, 0, np.log(3))]
        return jattn.merge_states(*parts, backend=backend)[0].sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.full((1, 8), 7.0)), 0.25, rtol=1e-5)


@pytest.mark.compiled
def test_split_then_merge_has_the_unsplit_gradient(backend):
    batch = Batch.random([150], [150])
    cotangents = [x[0] for x in cotangents_for(batch)]

    def split(q, k, v):
        options = {"causal": True, "return_lse": True, "out_dtype": FP32, "backend": backend}
        parts = [jattn.attention(q, k[:, i : i + 75], v[:, i : i + 75], q_offset=-i, **options) for i in (0, 75)]
        return jattn.merge_states(*zip(*parts, strict=True), out_dtype=BF16, backend=backend)

    inputs = {name: np.stack(arrays) for name, arrays in vars(batch).items()}
    got = pull_back(split, inputs, inputs, tuple(x[None] for x in cotangents))[1]
    operands = batch.q[0], batch.k[0], batch.v[0], *cotangents
    exact, naive = (oracle.attention_gradients(*operands, causal=True, dtype=dtype) for dtype in (None, BF16))
    for name in inputs:
        oracle.check_gradient(got[name][0], exact[name], naive[name], name)
