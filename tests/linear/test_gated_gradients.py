"""The gradients of the gated recurrences, against the oracle's own and against its slopes."""

import jax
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
    SLOW,
    SLOW_TO_INTERPRET,
    assert_same_bits,
    filled,
    normal,
    on_device,
    packed,
    padded,
    unpack,
)
from tests.support.gated import FAMILIES, SHARES, Gated, regular
from tests.support.gradients import pull_back

each_compiled = pytest.mark.parametrize("family", list(map(COMPILED, FAMILIES)))


@pytest.mark.parametrize(
    ("family", "lay_out", "dtype"),
    [
        ("gated_delta", packed, BF16),
        ("kda", padded, FP16),
        ("mamba2", padded, FP16),
        SLOW_TO_INTERPRET("gla", packed, BF16),
        FURTHER("gated_delta", padded, FP16),
        FURTHER("kda", packed, BF16),
        FURTHER("mamba2", packed, BF16),
        FURTHER("gla", padded, FP16),
        SLOW_TO_INTERPRET("delta_net", packed, BF16),
        FURTHER("normalised", padded, FP16),
    ],
)
def test_prompts_steps_and_empty_requests(backend, family, lay_out, dtype):
    Gated.random(family, [140, 1, 0, 64], dtype=dtype).check_gradients(lay_out, backend)


@pytest.mark.parametrize(
    ("family", "heads", "dims", "dtype"),
    [
        ("gated_delta", (1, 1, 1), (136, 72), FP16),
        SLOW_TO_INTERPRET("kda", (2, 1, 1), (72, 20), BF16),
        SLOW_TO_INTERPRET("mamba2", (4, 2, 2), (20, 59), BF16),
        *(FURTHER(family, (16, 16, 48), (128, 128), BF16) for family in FAMILIES),
        *(FURTHER(family, (20, 20, 20), (96, 192), FP16) for family in FAMILIES),
        *(FURTHER(family, (1, 1, 2), (256, 128), BF16) for family in FAMILIES),
        FURTHER("mamba2", (2, 2, 72), (128, 64), BF16),
        FURTHER("normalised", (1, 1, 70), (64, 40), FP16),
        FURTHER("gated_delta", (1, 1, 1), (256, 256), FP16),
        FURTHER("kda", (1, 1, 1), (192, 16), FP16),
        FURTHER("kda", (1, 1, 1), (19, 2), BF16),
        FURTHER("gla", (1, 1, 1), (16, 256), BF16),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_heads_and_dims(backend, family, heads, dims, dtype):
    lengths = [70] if heads[2] < 3 else [203, 1, 130]
    sequences = Gated.random(family, lengths, heads=heads, dims=dims, dtype=dtype, scale=0.3, transposed=dims[0] != 128)
    sequences.check_gradients(packed, backend)


@pytest.mark.parametrize("family", list(map(FURTHER, FAMILIES)))
def test_whole_chunks_without_states(backend, family):
    """Nothing is ragged, so the kernels leave out their masks. Each block of the last one takes several tasks."""
    sequences = Gated.random(family, [1280] * 2, heads=(8, 8, 16), dims=(64, 64))
    sequences.check_gradients(regular, backend, initial=False, final=False)


@pytest.mark.compiled
@pytest.mark.parametrize("wanted", [{"v", "initial_state"}, SLOW({"beta"})], ids=["v", "beta"])
def test_some_gradients_alone(backend, wanted):
    narrow = dict.fromkeys(("decay", "beta"), lambda x: x.astype(BF16))
    got = Gated.random("gated_delta", [70, 3]).changed(**narrow).check_gradients(padded, backend, wanted=wanted)
    assert got.keys() == wanted


@pytest.mark.parametrize(
    ("family", "beta", "noise", "share"),
    [
        COMPILED("gated_delta", 0.9, 0, 0.03),
        COMPILED("gated_delta", 1.98, 0, 0.1),
        COMPILED("gated_delta", 1.0, 0.3, 0.02),
        COMPILED("kda", 0.9, 0, 0.03),
        COMPILED("kda", 1.98, 0, 0.1),
        COMPILED("kda", 1.0, 0.3, 0.02),
    ],
)
def test_one_key_again_and_again(backend, family, beta, noise, share):
    sequences = Gated.random(family, [192], heads=(1, 1, 1), dims=(64, 16))
    repeated = sequences.changed(
        k=lambda k: (k[:1] + noise * k).astype(k.dtype), decay=np.zeros_like, beta=lambda x: np.full_like(x, beta)
    )
    repeated.check_gradients(padded, backend, share=share)


@each_compiled
def test_any_mix_of_gates_from_zero_to_infinity(backend, family):
    def extreme(gates):
        choices = np.array([0, 1e-7, 0.01, 0.01, 0.01, 0.01, 0.3, 30, 1e6, np.inf], FP32)
        return np.random.default_rng(3).choice(choices, gates.shape)

    sequences = Gated.random(family, [140, 1]).changed(decay=extreme)
    for strength in sequences.arrays.get("beta", sequences.arrays.get("weight", ())):
        strength[3::7] = 0
    got = sequences.check_gradients(padded, backend)
    assert not got["decay"][0][sequences.arrays["decay"][0] >= 1e6].any()


@each_compiled
def test_steep_gates_everywhere(backend, family):
    """The gradient of the decay is then nine orders of magnitude below the others."""
    Gated.random(family, [140]).changed(decay=lambda x: x + 20).check_gradients(padded, backend)


@each_compiled
@pytest.mark.parametrize("size", [SLOW(2.0**40), 2.0**-40])
def test_cotangents_of_any_size(backend, family, size):
    Gated.random(family, [130]).check_gradients(padded, backend, size=size)


@each_compiled
def test_float16_holds_the_gradients_and_not_the_state(backend, family):
    """The states are far above float16's range, and their gradients below it."""
    normalises = FAMILIES[family][2]
    sequences = Gated.random(family, [130], dims=(128, 16), dtype=FP16, scale=2.0**-4 if normalises else 2.0**-16)
    sizes = {"q": 100, "k": 100, "v": 8000}
    large = sequences.changed(**{name: lambda x, size=size: x * FP16(size) for name, size in sizes.items()})
    large.check_gradients(padded, backend, size=2.0**-3, initial=False, final=False)


@each_compiled
def test_gradients_repeat_bit_for_bit(backend, family):
    sequences = Gated.random(family, [140, 1, 0, 64])
    first, second = (jax.tree.leaves(sequences.gradients(packed, backend)[0]) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same_bits(*pair)


@pytest.mark.compiled
def test_a_bad_request_has_gradients_of_nan_and_spoils_no_other(backend):
    sequences = Gated.random("gated_delta", [70, 70])
    inputs = sequences.lay_out(padded)[0] | {"backend": backend}
    cotangents = np.nan_to_num(inputs["v"]), sequences.states(2)

    def gradients(lengths):
        return pull_back(jattn.linear_attention, inputs | {"q_lens": on_device(lengths)}, sequences.arrays, cotangents)[
            1
        ]

    good, bad = gradients([70, 70]), gradients([999, 70])
    for name in good:
        assert np.isnan(bad[name][0]).all()
        assert_same_bits(bad[name][1], good[name][1])


def test_the_oracles_gradients_are_its_slopes():
    sequences = Gated.random("kda", [9], heads=(2, 1, 1), dtype=FP32)
    inputs = {name: x for name, (x,) in sequences.arrays.items()} | {"state": sequences.states(1)[0]}
    cotangents = [np.cos(x) for x in oracle.gated_recurrence(**inputs, normalize=True)]
    got = oracle.gated_gradients(**inputs, d_out=cotangents[0], d_final=cotangents[1], normalize=True)

    def loss(**inputs):
        return sum(map(np.vdot, oracle.gated_recurrence(**inputs, normalize=True), cotangents))

    oracle.check_slopes(loss, inputs, {name: got[name] for name in inputs}, 1e-6)


@pytest.mark.parametrize(
    ("family", "lay_out", "has_pool"),
    [
        ("gated_delta", packed, True),
        ("kda", padded, False),
        SLOW("gla", padded, True),
        SLOW("delta_net", packed, False),
    ],
)
def test_every_gradient_in_float32(family, lay_out, has_pool):
    check_every_gradient("xla", family, lay_out, has_pool, FP32)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("family", "lay_out", "has_pool"),
    [("mamba2", packed, False), ("gated_delta", packed, True), SLOW("gla", padded, True)],
)
def test_every_gradient(backend, family, lay_out, has_pool):
    check_every_gradient(backend, family, lay_out, has_pool, BF16)


def check_every_gradient(backend, family, lay_out, has_pool, dtype):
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


@pytest.mark.compiled
@pytest.mark.parametrize("shape", [(1, 64, 1), (1, 64, 1, 1)], ids=["token", "channel"])
def test_a_steep_gate_keeps_its_small_gradient(backend, shape):
    """As a running sum of q * d_q - k * d_k it would be 0. Decays by channel go through the tensor cores."""
    share = SHARES[np.dtype(BF16)] if len(shape) == 4 and backend != "xla" else 1e-4
    ones = filled(np.ones(64), 1)[None]

    def loss(decay):
        return jattn.linear_attention(ones, ones, ones, decay, backend=backend)[0].astype(FP32).sum()

    np.testing.assert_allclose(jax.grad(loss)(np.full(shape, 20, FP32)).ravel()[1:], -np.exp(-20), rtol=share)
    assert not jax.grad(loss)(np.full(shape, np.inf, FP32)).any()


@pytest.mark.compiled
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
