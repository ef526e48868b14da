"""Inputs on which the obvious chunked forms of the gated recurrences go wrong. Random keys and mild gates hide them."""

import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, COMPILED, FP16, FP32, assert_same_bits, filled, padded
from tests.support.gated import FAMILIES, Gated

each_family = pytest.mark.parametrize("family", ["kda", *(COMPILED(x) for x in FAMILIES if x != "kda")])
each_form = pytest.mark.parametrize("form", ["token", COMPILED("channel")])


def on_ones(decays, form, backend, initial_state=None, v=1):
    """q = k = 1 in one channel, with no delta rule."""
    ones = filled(np.ones(len(decays)), 1)[None]
    decay = np.asarray(decays, FP32).reshape(1, -1, *[1] * (1 if form == "token" else 2))
    out, state = jattn.linear_attention(ones, ones, ones * v, decay, initial_state=initial_state, backend=backend)
    return np.float32(out).ravel(), state.item()


@pytest.mark.parametrize(
    ("family", "beta", "noise", "share"),
    [
        ("gated_delta", 0.9, 0, 0.01),  # the series for the inverse reaches 1e9
        ("gated_delta", 1.98, 0, 0.04),  # an inverse in bfloat16 is off by 36%
        COMPILED("gated_delta", 1.0, 0.3, 0.01),
        COMPILED("kda", 0.9, 0, 0.01),
        COMPILED("kda", 1.98, 0, 0.04),
        COMPILED("kda", 1.0, 0.3, 0.01),
    ],
)
def test_one_key_again_and_again(backend, family, beta, noise, share):
    sequences = Gated.random(family, [192], heads=(1, 1, 1), dims=(64, 16))
    repeated = sequences.changed(
        k=lambda k: (k[:1] + noise * k).astype(k.dtype), decay=np.zeros_like, beta=lambda x: np.full_like(x, beta)
    )
    repeated.check(padded, backend, share=share)


@each_family
def test_one_key_under_gates(backend, family):
    sequences = Gated.random(family, [130], dims=(64, 16)).changed(k=lambda k: k[:1].repeat(len(k), axis=0))
    sequences.check(padded, backend, share=0.04 if family == "kda" else 0.01)


@each_form
@pytest.mark.parametrize("rate", [1.4, COMPILED(5.9), COMPILED(20.0)])
def test_a_steep_decay_does_not_overflow(backend, form, rate):
    """exp(-sum) * exp(sum) is NaN from 1.4 on in a chunk of 64, and from 5.9 in a block of 16."""
    out, state = on_ones([rate] * 64, form, backend)
    np.testing.assert_allclose([out[-1], state], 1 / (1 - np.exp(-rate)), rtol=2**-7)


@each_form
@pytest.mark.parametrize("first", [COMPILED(1e6), np.inf])
def test_a_small_decay_counts_after_a_huge_one(backend, form, first):
    out, state = on_ones([first] + [0.01] * 63, form, backend, np.full((1, 1, 1, 1), 1e30, FP32))
    exact = np.cumsum(np.exp(-0.01 * np.arange(64)))
    np.testing.assert_allclose([*out, state], [*exact, exact[-1]], rtol=2**-7)


@each_family
def test_any_mix_of_gates_from_zero_to_infinity(backend, family):
    def extreme(gates):
        choices = np.array([0, 1e-7, 0.01, 0.01, 0.01, 0.01, 0.3, 30, 1e6, np.inf], FP32)
        return np.random.default_rng(3).choice(choices, gates.shape)

    sequences = Gated.random(family, [140, 1]).changed(decay=extreme)
    for beta in sequences.arrays.get("beta", ()):
        beta[3::7] = 0
    sequences.check(padded, backend)


@each_family
def test_a_later_token_changes_no_earlier_bit(backend, family):
    sequences = Gated.random(family, [64])
    (before,), _ = sequences.call(jattn.linear_attention, padded, backend=backend)
    sequences.arrays["decay"][0][37:] *= 9
    sequences.arrays["v"][0][37:] *= 3
    (after,), _ = sequences.call(jattn.linear_attention, padded, backend=backend)
    assert_same_bits(before[:37], after[:37])
    assert (before[37:] != after[37:]).any()


@pytest.mark.compiled
@each_form
def test_a_slow_decay_is_not_lost(backend, form):
    """A bfloat16 state would stay at 1."""
    state = np.ones((1, 1, 1, 1), FP32)
    np.testing.assert_allclose(on_ones([0.001] * 1000, form, backend, state, v=0)[1], np.exp(-1), rtol=1e-3)
    for _ in range(100):
        state = np.full_like(state, on_ones([0.001], form, backend, state, v=0)[1])
    np.testing.assert_allclose(state, np.exp(-0.1), rtol=1e-4)


@pytest.mark.compiled
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [2.0**40, 2.0**-40])
def test_values_of_any_size(backend, family, size):
    sequences = Gated.random(family, [130]).changed(v=lambda v: (v * size).astype(BF16))
    sequences.check(padded, backend, initial=sequences.states(1) * FP32(size))


@each_family
def test_float16_holds_the_inputs_and_not_the_state(backend, family):
    """The state, and without normalising q.k too, is far outside float16's range, where the output is not."""
    sequences = Gated.random(
        family, [130], dims=(128, 16), dtype=FP16, scale=2.0**-20 if family in ("mamba2", "gla") else 2.0**-8
    )
    large = sequences.changed(**dict.fromkeys("qkv", lambda x: x * FP16(200)))
    large.check(padded, backend, initial=large.states(1) * FP32(2**18))
