"""Random functions against what JAX itself makes of them, pair by pair."""

import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from tests.support import rules
from tests.support.batches import BF16, COMPILED, FURTHER

SHAPE = 2, 2, 300, 421
RNG = np.random.default_rng(0)
RISING, TABLE = np.cumsum(RNG.random((2, 421)) < 0.02, axis=1), RNG.integers(-300, 300, (2, 50))

COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge
OF_TWO = [
    *[operator.add, operator.sub, jnp.minimum, jnp.maximum] * 2,
    *(operator.mul, operator.and_, operator.or_, operator.xor, operator.floordiv, operator.mod, lax.div, lax.rem),
    *(operator.lshift, operator.rshift, lax.shift_right_logical),
]
OF_ONE = [
    *(operator.neg, operator.abs, operator.invert, jnp.sign, jnp.square),
    lambda x: x // 7,
    lambda x: x // 128,
    lambda x: x % 100,
    lambda x: x * 20_000_003,
    lambda x: x**3,
    lambda x: jnp.clip(x, -20, 140),
    lambda x: (x.astype(jnp.int8) + jnp.int8(100)).astype(jnp.int32),
    lambda x: (x.astype(jnp.uint16) >> 3).astype(jnp.int32),
    lambda x: (x.astype(jnp.uint32) // 3).astype(jnp.int32),
    lambda x: jnp.floor(jnp.clip(x, -999, 999) / 4).astype(jnp.int32),
    lambda x: jnp.ceil(jnp.clip(x, -999, 999) * -0.25).astype(jnp.int32),
    lambda x: jnp.round(jnp.clip(x, -999, 999) * 0.5).astype(jnp.int32),
    lambda x: jnp.asarray(TABLE, jnp.int32)[1, x],
    lambda x: jnp.take(jnp.asarray(TABLE[0], jnp.int32), x),
]


OF_ONE_WIDE = [
    lambda x: x * (2**33 + 5),
    lambda x: x + 2**31 - 100,
    lambda x: x // 2**33,
    lambda x: x % (2**35 + 1),
    lambda x: x << 40 >> 37,
    lambda x: x.astype(jnp.int32),
    lambda x: x.astype(jnp.uint32),
    lambda x: x.astype(jnp.uint64) // 3,
    lambda x: jnp.floor(jnp.clip(x, -(2**50), 2**50).astype(jnp.float64) * 0.75),
    lambda x: jnp.asarray(TABLE << 33)[1, x],
]


def integer(draw, depth, b, h, i, j):
    """It has the type of the indices."""
    return of_any_type(draw, depth, b, h, i, j).astype(i.dtype)


def of_any_type(draw, depth, b, h, i, j):
    def inner():
        return integer(draw, depth - 1, b, h, i, j)

    if depth <= 0:
        rising, constant = jnp.asarray(RISING, jnp.int32), jnp.int32(draw.choice([-5, 0, 3, 130, 2**31 - 1]))
        return draw.choice([i, j, i - j, j - i, i + j, i - j + 60 * h, rising[b, i], rising[b, j], b - j, constant])
    match draw.choice(["one", "one", "two", "two", "where", "where scalar", "flag", "cond"]):
        case "one":
            return draw.choice(OF_ONE + OF_ONE_WIDE * 3 * (i.dtype == jnp.int64))(inner())
        case "two":
            return draw.choice(OF_TWO)(inner(), inner())
        case "where":
            return jnp.where(boolean(draw, depth - 1, b, h, i, j), inner(), inner())
        case "where scalar":
            return jnp.where(boolean(draw, depth - 1, b, h, i, j), -5, inner())
        case "flag":
            return boolean(draw, depth - 1, b, h, i, j).astype(jnp.int32) * 100
    return lax.cond(boolean(draw, depth - 1, b, h, i, j), lambda x: x + 1, lambda x: -x, inner())


def boolean(draw, depth, *indices):
    if depth > 0 and draw.random() < 0.4:
        join = draw.choice([operator.and_, operator.or_, operator.xor, operator.eq, lambda a, b: a & ~b])
        return join(boolean(draw, depth - 1, *indices), boolean(draw, depth - 1, *indices))
    a, b = integer(draw, depth, *indices), integer(draw, depth - 2, *indices)
    bits = 8 * a.dtype.itemsize
    dtype = draw.choice([f"int{bits}"] * 4 + [f"uint{bits}", f"float{bits}"])
    return draw.choice(COMPARISONS)(a.astype(dtype), b.astype(dtype))


def random_rule(seed, dtype):
    """Returns the first rule from that seed on that hides between a twentieth and nineteen twentieths, and its mask."""
    for attempt in range(100):

        def rule(*indices, own=100 * seed + attempt):
            return boolean(random.Random(own), 3, *(index.astype(dtype) for index in indices))

        mask = rules.dense_by_jax(rule, SHAPE)
        if 0.05 < mask.mean() < 0.95:
            return rule, mask
    raise AssertionError(seed)


@pytest.fixture(params=["int32", "int64"])
def dtype(request):
    with jax.enable_x64(request.param == "int64"):
        yield request.param


@pytest.mark.parametrize("seed", [COMPILED(seed) if seed < 2 else FURTHER(seed) for seed in range(48)])
def test_both_passes_see_the_pairs_that_a_random_rule_allows(backend, seed, dtype):
    """With logits of 0, the LSE counts a row's keys. Its cotangent then makes k's gradient count a column's queries."""
    rule, mask = random_rule(seed, dtype)
    batch, heads, queries, keys = SHAPE
    q, k = jnp.ones((batch, queries, heads, 64), BF16), jnp.zeros((batch, keys, 1, 64), BF16)
    q *= jnp.arange(queries)[:, None, None] % 64 == jnp.arange(64)  # so that bfloat16 holds each count exactly

    def lse_of(k):
        return jattn.attention(q, k, k, mask=rule, scale=1.0, return_lse=True, backend=backend)[1]

    lse, back = jax.vjp(lse_of, k)
    np.testing.assert_array_equal(np.rint(np.exp(lse)), mask.sum(axis=3).swapaxes(1, 2))
    counts = np.einsum("bhij,id->bjd", mask.astype(np.float32), np.asarray(q[0, :, 0], np.float32))
    np.testing.assert_array_equal(np.rint(np.asarray(back(jnp.exp(lse))[0][:, :, 0], np.float32)), counts)


@pytest.mark.parametrize(
    "seed", [seed if seed < 51 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(48, 150)]
)
def test_no_block_of_a_random_rule_is_wrongly_skipped_or_taken(seed, dtype):
    rule, mask = random_rule(seed, dtype)
    kinds = np.asarray(jattn.block_mask(rule, SHAPE).kinds).repeat(128, axis=2).repeat(128, axis=3)[..., :300, :421]
    assert not (mask & (kinds == 0)).any() and not (~mask & (kinds == 2)).any()


FLOAT_FUNCTIONS = {
    "exponentials": lambda x: jnp.exp(x / 9) - jnp.exp2(x / 7) + jax.nn.sigmoid(x) + jnp.tanh(x) + lax.erf(x),
    "roots": lambda x: jnp.log(abs(x) + 1) + jnp.sqrt(x * x + 1) / 9 + lax.rsqrt(x**2 + 2) + (abs(x) + 1) ** -2,
    "octaves": lambda x: jnp.log2(abs(x) + 1) + lax.round(x),
    "large angles": lambda x: jnp.sin(jnp.round(x) * 4096) + jnp.cos(jnp.floor(x) * 1024),
    "activations": lambda x: jax.nn.relu(x) / 9 + jax.nn.gelu(x) / 9 + lax.clamp(-1.0, x, 1.0) * jnp.sign(x),
    "edges": lambda x: jnp.where(jnp.isfinite(1 / x) & ~jnp.isnan(jnp.sqrt(x)), 1.0, -1.0),
    "16 bits": lambda x: x.astype(jnp.bfloat16).astype(jnp.float16).astype(jnp.float32) / 8,
}


@pytest.mark.parametrize("name", [COMPILED(name) for name in FLOAT_FUNCTIONS])
def test_a_score_of_each_float_operation(backend, name):
    """Each query sees one key, so its LSE is that pair's score."""
    x = jnp.zeros((1, 256, 1, 64), BF16)
    function = FLOAT_FUNCTIONS[name]
    options = {"window": (0, 0), "return_lse": True, "backend": backend}
    _, lse = jattn.attention(x, x, x, score=lambda s, b, h, i, j: function(s + (i + j - 256) / 16), **options)
    np.testing.assert_allclose(lse[0, :, 0], function(jnp.arange(-256, 256, 2) / 16), atol=2e-3)


def in_float64(time):
    """Each term needs the digits that a float32 of that size lacks."""
    rounded = jnp.floor(time) - jnp.ceil(time) + (lax.round(time) - jnp.round(time + 0.3))
    bounded = jnp.clip(time, 1.7e9 - 1, 1.7e9 + 2) - lax.clamp(1.7e9, time, 1.7e9 + 1) + jnp.sign(1.7e9 - time)
    powers = (time**2 / (time + 1) - abs(-time)) + jnp.where(jnp.isfinite(time * 1e200), 1.0, -1.0)
    return rounded + bounded + powers + (time * 16).astype(jnp.int64) % 3


@pytest.mark.compiled
def test_a_score_in_float64(backend):
    x = jnp.zeros((1, 256, 1, 64), BF16)
    options = {"window": (0, 0), "return_lse": True, "backend": backend}
    with jax.enable_x64(True):
        start = jnp.float64(1.7e9)
        _, lse = jattn.attention(
            x, x, x, score=lambda s, b, h, i, j: in_float64(start + s + (i + j - 256) / 16), **options
        )
        np.testing.assert_allclose(lse[0, :, 0], in_float64(start + jnp.arange(-256, 256, 2) / 16), atol=1e-4)
