"""Masks and score functions as people get them wrong, and as they really hold them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from tests.support import rules
from tests.support.batches import BF16, FP32, normal

X = normal(np.random.default_rng(0), 2, 200, 2, 8, dtype=FP32)
IDS = rules.runs(np.random.default_rng(0), 2, 200, [0, 1, 2])


def causal(b, h, i, j):
    return j <= i


def attend(**options):
    return jattn.attention(X, X, X, **options)


def assert_as_dense(dense, **options):
    np.testing.assert_allclose(attend(**options), attend(mask=dense), atol=1e-5)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, r"function of \(b, h, i, j\)", lambda: attend(mask=lambda i, j: j <= i)),
        (TypeError, r"function of \(logit, b, h, i, j\)", lambda: attend(score=causal)),
        (TypeError, "in place of and, or, not and if", lambda: attend(mask=lambda b, h, i, j: j <= i and j > 0)),
        (TypeError, "through jnp.asarray", lambda: attend(mask=lambda b, h, i, j: IDS[b, i] == IDS[b, j])),
        (TypeError, "one boolean, got int32.*as score", lambda: attend(mask=lambda b, h, i, j: i - j)),
        (TypeError, r"one boolean, got bool\[200\]", lambda: attend(mask=lambda b, h, i, j: jnp.asarray(IDS)[b] > j)),
        (TypeError, "one value, got None", lambda: attend(mask=lambda b, h, i, j: None)),
        (TypeError, "one float, got bool.*as mask", lambda: attend(score=lambda s, b, h, i, j: j <= i)),
        (TypeError, "arrays are a bias", lambda: attend(score=np.zeros((200, 200)))),
        (TypeError, "segment_ids must hold integers", lambda: attend(segment_ids=IDS * 1.0)),
        (ValueError, r"segment_ids must have shape \[2, 200\]", lambda: attend(segment_ids=IDS[0])),
        (ValueError, "must be a pair", lambda: jattn.attention(X[:, :1], X, X, segment_ids=IDS)),
        (
            ValueError,
            "or cu_seqlens",
            lambda: jattn.linear_attention(*[X[0]] * 3, 0.1, cu_seqlens=[0, 200], segment_ids=IDS),
        ),
        (
            ValueError,
            r"shape \[2, 200\]",
            lambda: jattn.causal_conv(X[:, :, 0], np.ones((8, 4)), segment_ids=IDS[:, 1:]),
        ),
        (TypeError, "must be a function", lambda: jattn.varlen_attention(*[X[0]] * 3, [0, 200], [0, 200], mask=True)),
        (ValueError, r"\(batch, heads, queries, keys\)", lambda: jattn.block_mask(causal, (200, 200))),
        (ValueError, r"built for \(1, 1, 256, 256\)", lambda: attend(mask=jattn.block_mask(causal, (1, 1, 256, 256)))),
        (
            ValueError,
            "its rule reads b",
            lambda: attend(mask=jattn.block_mask(lambda b, h, i, j: j < b, (1, 1, 200, 200))),
        ),
        (
            ValueError,
            "its rule reads h",
            lambda: attend(mask=jattn.block_mask(lambda b, h, i, j: j < h, (2, 1, 200, 200))),
        ),
        (ValueError, r"mask.kinds must have shape \[2, 2, 2, 2\]", lambda: attend(mask=jattn.BlockMask([[[[1]]]]))),
        (ValueError, "must be 0 to skip a block", lambda: attend(mask=jattn.BlockMask(np.full((1, 1, 2, 2), 3)))),
        (TypeError, "kinds must hold integers", lambda: jattn.BlockMask(np.ones((1, 1, 2, 2)))),
    ],
)
def test_a_mistake_names_its_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


def halvings(number):
    return lax.while_loop(lambda x: x[0] > 0, lambda x: (x[0] // 2, x[1] + 1), (number, 0))[1]


LACKING = {
    "population_count": lambda b, h, i, j: lax.population_count(i ^ j) < 4,
    "pow": lambda b, h, i, j: abs(i - j) ** 0.5 < 6.1,
    "rem": lambda b, h, i, j: (i - j) % 7.0 < 3,
    "while": lambda b, h, i, j: halvings(abs(i - j)) % 2 == 0,
    "dot_general": lambda b, h, i, j: jnp.sign(jnp.asarray(X)[b, i, h]) @ jnp.sign(jnp.asarray(X)[b, j, h]) > 1,
    "reduce_or": lambda b, h, i, j: jnp.isin(i - j, jnp.arange(0, 200, 5)),
}


@pytest.mark.parametrize("name", LACKING)
def test_an_operation_that_no_kernel_has_is_refused_by_name_and_runs_on_xla(name):
    with pytest.raises(ValueError, match=f"no operation '{name}'.*and mask uses it"):
        jattn.attention(*[X.astype(BF16)] * 3, mask=LACKING[name], backend="mosaic")
    assert_as_dense(rules.dense_by_jax(LACKING[name], (2, 2, 200, 200)), mask=LACKING[name])


def test_a_score_with_such_an_operation_has_its_gradient_on_xla():
    i, j = np.ix_(np.arange(200), np.arange(200))

    def gradient(**options):
        return jax.grad(lambda q: (jattn.attention(q, X, X, **options) ** 2).sum())(X)

    got = gradient(score=lambda s, b, h, i, j: jnp.log1p(jnp.expm1(s)) - jnp.log1p(abs(i - j) * 1.0))
    np.testing.assert_allclose(got, gradient(bias=-np.log1p(abs(i - j))), atol=2e-4)


def test_any_operation_serves_on_one_side():
    def rule(b, h, i, j):
        return halvings(i) >= lax.population_count(j) + jax.random.randint(
            jax.random.fold_in(jax.random.key(0), h), (), 0, 3
        )

    jax.eval_shape(lambda x: jattn.attention(x, x, x, mask=rule, backend="mosaic"), X.astype(BF16))
    assert_as_dense(rules.dense_by_jax(rule, (2, 2, 200, 200)), mask=rule)


def test_ids_in_any_form():
    mask = IDS[:, None, :, None] == IDS[:, None, None]
    for ids in (IDS.tolist(), IDS.astype(np.int64) << 32, jnp.asarray(IDS, jnp.uint8), [IDS, IDS.astype(np.int64)]):
        assert_as_dense(mask, segment_ids=ids)
    assert_as_dense((IDS > 0)[:, None, :, None] == (IDS > 0)[:, None, None], segment_ids=IDS > 0)


def test_with_64_bits_turned_on():
    mask = (IDS[:, None, :, None] == IDS[:, None, None]) & np.tri(200, dtype=bool)
    with jax.enable_x64(True):
        ids, table = jnp.asarray(IDS, jnp.int64), jnp.arange(400) < 200
        assert_as_dense(mask, segment_ids=ids << 32, causal=True)
        assert_as_dense(mask, mask=lambda b, h, i, j: (ids[b, i] * 0.5 == ids[b, j] / 2) & table[i - j])


def test_a_float64_function_that_no_kernel_has_is_refused_with_its_type_and_runs_on_xla():
    def rule(b, h, i, j):
        return jnp.sqrt(1e12 + (i - j).astype(jnp.float64)) > 1e6 + 1e-5

    with jax.enable_x64(True):
        with pytest.raises(ValueError, match="no operation 'sqrt' in float64"):
            jattn.attention(*[X.astype(BF16)] * 3, mask=rule, backend="mosaic")
        assert_as_dense(np.tri(200, k=-21, dtype=bool), mask=rule)


def test_a_block_mask_with_64_bits_needs_their_mode():
    with jax.enable_x64(True):
        ids = jnp.asarray(IDS, jnp.int64) << 32
        mask = jattn.block_mask(lambda b, h, i, j: ids[b, i] == ids[b, j], (2, 1, 200, 200))
        assert_as_dense(IDS[:, None, :, None] == IDS[:, None, None], mask=mask)
    with pytest.raises(TypeError, match="needs jax_enable_x64 too"):
        attend(mask=mask)


def test_rules_without_indices_and_calls_without_pairs():
    assert_as_dense(None, mask=lambda *_: True)
    assert not attend(mask=lambda *_: jnp.array(False)).any()
    empty = jnp.zeros((2, 0), jnp.int32)
    options = {"mask": lambda b, h, i, j: empty[b, j] > 0, "segment_ids": (IDS, empty), "return_max_logit": True}
    out, largest = jattn.attention(X, X[:, :0], X[:, :0], **options)
    assert not out.any() and largest.tolist() == [-np.inf] * 2
    assert jattn.attention(X[:0], X[:0], X[:0], mask=causal, return_max_logit=True)[1].tolist() == [-np.inf] * 2


@pytest.mark.compiled
def test_a_bad_length_makes_the_largest_logit_nan(backend):
    x = X.astype(BF16)
    largest = jax.jit(lambda n: jattn.attention(x, x, x, kv_lens=n, return_max_logit=True, backend=backend)[1])
    assert np.isnan(largest(np.array([200, 201]))).all() and np.isfinite(largest(np.array([200, 0]))).all()
