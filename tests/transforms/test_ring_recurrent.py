"""Gated recurrences and the convolution over a sequence that lies along a mesh axis."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP16, FP32, FURTHER, SLOW, normal, offsets_of, on_device, packed, padded, unpack
from tests.support.gated import Gated
from tests.support.gradients import pull_back
from tests.support.meshes import along_axis, exchanges, mesh_of

pytestmark = pytest.mark.compiled

BY_TOKEN = ("x", "q", "k", "v", "decay", "beta", "weight")


def spanning(ring, devices):
    """Makes a ring op take and return whole sequences, like its twin for one device."""

    def call(**inputs):
        axis = int("cu_seqlens" not in inputs)
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
        sharded = {name: axis for name in BY_TOKEN if name in arrays and arrays[name].ndim > 1}
        function = functools.partial(ring, axis_name="s", **{name: inputs[name] for name in inputs.keys() - arrays})
        return along_axis(function, devices, sharded, [axis, None])(**arrays)

    return call


def gated(family, lengths, devices, **options):
    """Gates are mild, so that a state outlasts several devices."""
    sequences = replace(
        Gated.random(family, lengths, **options), function=spanning(jattn.ring_linear_attention, devices)
    )
    return sequences.changed(**{name: lambda x: x / 8 for name in sequences.arrays.keys() & {"decay", "beta"}})


@pytest.mark.parametrize(
    ("family", "lay_out", "lengths", "devices", "options"),
    [
        ("gated_delta", packed, [0, 70, 2, 0, 12, 9], 8, {"transposed": True}),
        ("gla", padded, [30, 0, 7, 10], 3, {}),
        SLOW("mamba2", packed, [3, 90], 8, {"transposed": True}),
        SLOW("kda", padded, [35, 21], 5, {"dtype": FP16}),
        SLOW("normalised", packed, [50, 7], 4, {}),
        FURTHER("delta_net", packed, [500, 12, 509], 8, {"heads": (4, 2, 2)}),
        FURTHER("gated_delta", padded, [1000, 333], 5, {"heads": (2, 2, 4), "dims": (128, 128)}),
        FURTHER("gated_delta", packed, [300, 97], 4, {"dims": (96, 192)}),
        FURTHER("kda", packed, [9, 4], 1, {}),
    ],
)
def test_results_and_gradients_against_the_oracle(backend, family, lay_out, lengths, devices, options):
    sequences = gated(family, lengths, devices, **options)
    sequences.check(lay_out, backend)
    sequences.check_gradients(lay_out, backend)


@pytest.mark.parametrize("family", ["kda", SLOW("gated_delta"), SLOW("mamba2"), SLOW("gla")])
def test_float32_loses_nothing_on_the_way(family):
    gated(family, [5, 88], 8, dtype=FP32).check(packed, "xla", initial=False)


@pytest.mark.parametrize("family", ["mamba2", SLOW("gated_delta"), SLOW("kda"), SLOW("gla")])
def test_any_mix_of_gates_from_zero_to_infinity(backend, family):
    def extreme(gates):
        return np.random.default_rng(3).choice(np.array([0, 1e-7, *[0.01] * 30, 30, 1e6, np.inf], FP32), gates.shape)

    gated(family, [61], 4).changed(decay=extreme).check_gradients(packed, backend)


@pytest.mark.parametrize("family", ["gated_delta", SLOW("gla")])
def test_a_document_of_nan_reaches_no_other(backend, family):
    sequences = gated(family, [21, 40], 8)
    for first, _ in sequences.arrays.values():
        first[:] = np.nan
    outs, states = sequences.call(sequences.function, packed, backend=backend)
    sequences.compare(1, outs[1], states[1], None)


def test_a_bad_gate_spoils_its_document_from_there_on_and_checking_names_it():
    sequences = gated("gated_delta", [21, 40], 8, heads=(1, 1, 1))
    sequences.arrays["decay"][0][3] = -1
    outs, states = sequences.call(sequences.function, packed, backend="xla")
    assert np.isnan(oracle.wide(outs[0][3:])).all()
    sequences.compare(1, outs[1], states[1], None)
    with pytest.raises(ValueError, match=r"decay\[3, 0\] is -1.0, but must be >= 0"), jattn.checking():
        sequences.call(sequences.function, packed, backend="xla")


@pytest.mark.parametrize(
    ("lay_out", "lengths", "devices", "width", "state_type"),
    [
        (packed, [0, 1, 9, 0, 2, 1], 8, 4, BF16),
        (padded, [30, 0, 11, 10], 3, 4, None),
        SLOW(padded, [8, 5], 8, 7, FP32),
        SLOW(packed, [5, 8], 2, 1, BF16),
        FURTHER(packed, [700, 1, 320], 4, 4, None),
        FURTHER(packed, [5, 8], 1, 3, FP32),
    ],
)
def test_the_convolution_against_the_oracle(backend, lay_out, lengths, devices, width, state_type):
    rng = np.random.default_rng(0)
    xs, d_outs = ([normal(rng, length, 24, dtype=BF16) for length in lengths] for _ in range(2))
    states, d_states = normal(rng, 2, len(lengths), width - 1, 24, dtype=state_type or BF16)
    x, places = lay_out(xs)
    inputs = {"x": x, "kernel": normal(rng, 24, width, dtype=FP32), "bias": normal(rng, 24, dtype=FP32)}
    inputs |= {} if state_type is None else {"initial_state": states}
    options = {"cu_seqlens": offsets_of(xs)} if lay_out is packed else {"q_lens": lengths}
    ring = functools.partial(spanning(jattn.ring_causal_conv, devices), activation="silu", backend=backend, **options)
    (out, final), got = pull_back(ring, inputs, inputs, (lay_out(d_outs)[0], d_states))

    sums = {"kernel": 0, "bias": 0}
    for b, (own, d_x) in enumerate(zip(unpack(out, places, 0), unpack(got["x"], places, 0), strict=True)):
        arguments = xs[b], inputs["kernel"], inputs["bias"], states[b] * (state_type is not None)
        exact_out, exact_final = oracle.convolution(*arguments, activation="silu")
        oracle.check_share(own, exact_out, 2**-8)
        np.testing.assert_array_equal(oracle.wide(final[b]), exact_final)
        exact = oracle.convolution_gradients(*arguments, d_outs[b], d_states[b], activation="silu")
        oracle.check_share(d_x, exact["x"], 2**-7)
        if state_type is not None:
            oracle.check_share(got["initial_state"][b], exact["state"], 2**-7)
        sums = {name: total + exact[name] for name, total in sums.items()}
    for name, total in sums.items():
        oracle.check_share(got[name], total, 1e-5, name)


def test_a_bad_length_spoils_its_request_alone():
    ring = spanning(jattn.ring_causal_conv, 4)
    out, final = ring(x=np.ones((2, 8, 3), FP32), kernel=np.ones((3, 2), FP32), q_lens=on_device([9, 8]), backend="xla")
    assert np.isnan(out[0]).all() and np.isnan(final[0]).all()
    assert np.asarray(out)[1, :, 0].tolist() == [1] + [2] * 7


def forward_exchanges(function):
    mesh, tokens = mesh_of("Explicit", jax.devices("cpu"), s=8), jax.P("s")
    x = jax.ShapeDtypeStruct((320, 2, 16), FP32, sharding=jax.NamedSharding(mesh, tokens))
    options = {"axis_name": "s", "cu_seqlens": [0, 3, 320], "backend": "xla"}
    mapped = jax.shard_map(lambda x: function(x, **options)[0], mesh=mesh, out_specs=tokens)
    return sorted(shape for _, shapes in exchanges(jax.jit(mapped).lower(x).compile()) for shape in shapes)


def test_only_states_and_transitions_are_exchanged():
    def delta(x, **options):
        return jattn.ring_linear_attention(x, x, x[..., :8], x[..., 0], beta=x[..., 1], **options)

    def convolution(x, **options):
        return jattn.ring_causal_conv(x[:, 0], np.ones((16, 4), FP32), **options)

    assert forward_exchanges(delta) == [(1, 2, 16, 8)] * 4 + [(1, 2, 16, 16)] * 2
    assert forward_exchanges(convolution) == [(3, 16)]


def test_the_convolution_refuses_tokens_that_are_not_sharded():
    ring = functools.partial(jattn.ring_causal_conv, kernel=np.ones((8, 2), FP32), axis_name="s")
    mapped = jax.shard_map(ring, mesh=mesh_of("Auto", jax.devices("cpu"), s=2), in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(ValueError, match="x is the same on all devices of 's'"):
        jax.eval_shape(mapped, np.ones((1, 6, 8), FP32))
