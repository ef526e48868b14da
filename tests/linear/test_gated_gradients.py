"""The gradients of the gated recurrences, against the slopes of the oracle."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP32, SLOW, filled, normal, packed, padded, unpack
from tests.support.gated import Gated
from tests.support.gradients import pull_back

pytestmark = pytest.mark.compiled


@pytest.mark.parametrize(
    ("family", "lay_out", "has_pool", "dtype"),
    [
        ("gated_delta", packed, True, FP32),
        ("kda", padded, False, FP32),
        ("mamba2", packed, False, BF16),
        SLOW("gla", padded, True, FP32),
        SLOW("delta_net", packed, False, FP32),
    ],
)
def test_every_gradient(backend, family, lay_out, has_pool, dtype):
    sequences = Gated.random(family, [150, 1, 0, 20], dtype=dtype, transposed=has_pool, scale=0.3)
    rng = np.random.default_rng(2)
    d_outs = [normal(rng, *v.shape, dtype=dtype) for v in sequences.arrays["v"]]
    states = sequences.states(4)
    d_states = normal(rng, *states.shape, dtype=FP32)
    has_state = [1, 1, 1, not has_pool]
    function, name = (
        (jattn.segmented_linear_attention, "pool") if has_pool else (jattn.linear_attention, "initial_state")
    )
    inputs, places = sequences.lay_out(lay_out)
    inputs |= {name: states, "backend": backend} | ({"slots": np.arange(4), "has_state": has_state} if has_pool else {})
    wanted = {*sequences.arrays, "decay", "scale", name}
    _, got = pull_back(function, inputs, wanted, (lay_out(d_outs)[0], d_states))
    got |= {key: unpack(got[key], places, 0) for key in sequences.arrays}

    def loss(**values):
        earlier = values.pop(name)
        own = Gated({key: values.pop(key) for key in sequences.arrays}, sequences.options | values)
        results = [own.exact(b, earlier[b] * has_state[b]) for b in range(4)]
        return sum(
            np.vdot(out, oracle.wide(d_outs[b])) + np.vdot(state, d_states[b]) for b, (out, state) in enumerate(results)
        )

    oracle.check_slopes(
        loss, {key: sequences.arrays.get(key, inputs[key]) for key in got}, got, 1e-4 if dtype == FP32 else 0.02
    )


@pytest.mark.parametrize("shape", [(1, 64, 1), (1, 64, 1, 1)], ids=["token", "channel"])
def test_a_steep_gate_keeps_its_small_gradient(backend, shape):
    """As a running sum of q * d_q - k * d_k it would be 0."""
    ones = filled(np.ones(64), 1)[None]

    def loss(decay):
        return jattn.linear_attention(ones, ones, ones, decay, backend=backend)[0].astype(FP32).sum()

    np.testing.assert_allclose(jax.grad(loss)(np.full(shape, 20, FP32)).ravel()[1:], -np.exp(-20), rtol=1e-4)
    assert not jax.grad(loss)(np.full(shape, np.inf, FP32)).any()


@pytest.mark.parametrize("lay_out", [padded, SLOW(packed)])
def test_vmap_gives_each_call_its_own_results_and_gradients(backend, lay_out):
    sequences = Gated.random("gated_delta", [70, 1])
    keywords, _ = sequences.lay_out(lay_out)
    decays = np.stack([keywords["decay"], 3 * keywords["decay"]])

    def call(decay):
        results, back = jax.vjp(lambda x: jattn.linear_attention(**keywords | {"decay": x}, backend=backend), decay)
        return *results, *back(results)

    for got, *wanted in zip(jax.vmap(call)(decays), *map(call, decays), strict=True):
        oracle.check_share(got, oracle.wide(np.stack(wanted)), 1e-3)
