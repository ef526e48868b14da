"""The short causal convolution, with states passed in and in a pool."""

from dataclasses import dataclass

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
    SLOW,
    assert_same_bits,
    lengths_of,
    normal,
    offsets_of,
    on_device,
    packed,
    padded,
    random_trees,
    unpack,
)
from tests.support.gradients import pull_back


@dataclass
class Layer:
    xs: list
    kernel: np.ndarray
    bias: np.ndarray | None
    activation: str | None

    @classmethod
    def random(cls, lengths, channels=24, width=4, dtype=BF16, activation="silu", bias=True):
        rng = np.random.default_rng(0)
        xs = [normal(rng, length, channels, dtype=dtype) for length in lengths]
        return cls(
            xs,
            normal(rng, channels, width, dtype=dtype),
            normal(rng, channels, dtype=FP32) if bias else None,
            activation,
        )

    def states(self, count):
        return normal(
            np.random.default_rng(1), count, self.kernel.shape[1] - 1, len(self.kernel), dtype=self.xs[0].dtype
        )

    def keywords(self, lay_out):
        tokens = {"q_lens": lengths_of(self.xs)} if lay_out is padded else {"cu_seqlens": offsets_of(self.xs)}
        return {
            "x": lay_out(self.xs)[0],
            "kernel": self.kernel,
            "bias": self.bias,
            "activation": self.activation,
        } | tokens

    def call(self, function, lay_out, **options):
        out, states = function(**self.keywords(lay_out) | options)
        assert out.dtype == self.xs[0].dtype
        return unpack(out, lay_out(self.xs)[1], 0), np.asarray(states)

    def exact(self, b, earlier, tokens=slice(None)):
        return oracle.convolution(self.xs[b][tokens], self.kernel, self.bias, earlier, activation=self.activation)

    def compare(self, b, out, state, earlier):
        exact_out, exact_state = self.exact(b, earlier)
        assert_rounded_once(out, exact_out)
        np.testing.assert_array_equal(oracle.wide(state), exact_state)


def assert_rounded_once(got, exact):
    rounding = max(float(jnp.finfo(got.dtype).eps) / 2, 2e-6)
    np.testing.assert_allclose(oracle.wide(got), exact, rtol=rounding, atol=4e-6, equal_nan=False)


@pytest.mark.parametrize(("lay_out", "initial"), [(padded, True), (packed, False), COMPILED(packed, True)])
def test_no_request_reads_another(backend, lay_out, initial):
    layer = Layer.random([75, 1, 0, 2, 9])
    earlier = layer.states(5) if initial else None
    outs, states = layer.call(jattn.causal_conv, lay_out, initial_state=earlier, backend=backend)
    for b in range(5):
        layer.compare(b, outs[b], states[b], earlier[b] if initial else None)


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 7, "width": 3, "dtype": FP16, "activation": None, "bias": False},
        {"channels": 4, "width": 1, "dtype": FP32},
        {"channels": 1030, "width": 2},
        FURTHER({"channels": 8192, "bias": False}),
        FURTHER({"channels": 2052, "dtype": FP32}),
        FURTHER({"channels": 64, "width": 8, "dtype": FP16}),
    ],
    ids=str,
)
def test_widths_and_types(backend, options):
    layer = Layer.random([267 if options["channels"] > 2000 else 11, 1], **options)
    earlier = layer.states(2)
    outs, states = layer.call(jattn.causal_conv, packed, initial_state=earlier, backend=backend)
    for b in range(2):
        layer.compare(b, outs[b], states[b], earlier[b])


@pytest.mark.parametrize(("lay_out", "dtype"), [(packed, BF16), COMPILED(padded, FP32)])
def test_a_pool_with_checkpoints(backend, lay_out, dtype):
    layer = Layer.random([130, 1, 0, 0, 2, 3])
    pool = layer.states(10).astype(dtype)
    pool[[1, 4, 5, 6, 7, 8, 9]] = np.nan
    options = {"slots": [3, 0, 2, 1, 4, -1], "has_state": [1, 1, 1, 0, 0, 1], "backend": backend}
    options |= {
        "checkpoint_at": [[128, 64]] + [[0, 5]] * 5,
        "checkpoint_slots": [[5, 6], [7, -1]] + [[-1, -1]] * 3 + [[8, 9]],
    }
    outs, after = layer.call(jattn.segmented_causal_conv, lay_out, pool=pool, **options)
    for b, slot in enumerate(options["slots"][:5]):
        layer.compare(b, outs[b], after[slot], pool[slot] if options["has_state"][b] else None)
    assert not outs[5].any()
    assert_same_bits(after[5:], np.stack([layer.xs[0][125:128], layer.xs[0][61:64], pool[0], *pool[8:]], dtype=dtype))


@pytest.mark.parametrize("lay_out", [packed, COMPILED(padded)])
def test_verifying_a_chain_changes_nothing_and_committing_equals_stepping(backend, lay_out):
    layer = Layer.random([5, 4, 2, 3])
    pool = layer.states(4)
    options = {"pool": pool, "slots": [0, 1, 2, 3], "has_state": [1, 1, 1, 0], "backend": backend}
    outs, unchanged = layer.call(jattn.segmented_causal_conv, lay_out, accepted=0, **options)
    assert_same_bits(unchanged, pool)
    _, after = layer.call(jattn.segmented_causal_conv, lay_out, accepted=[4, 1, 0, 0], **options)
    for b, count in enumerate([4, 1, 0, 0]):
        earlier = pool[b] if b < 3 else None
        assert_rounded_once(outs[b], layer.exact(b, earlier)[0])
        np.testing.assert_array_equal(oracle.wide(after[b]), layer.exact(b, earlier, slice(count))[1])


@pytest.mark.parametrize(("lay_out", "sizes"), [(packed, [9, 1, 4]), COMPILED(padded, [128, 70, 2])])
def test_in_a_tree_the_window_holds_ancestors(backend, lay_out, sizes):
    layer = Layer.random(sizes)
    trees = random_trees(sizes, shuffled=True)
    pool = layer.states(3)
    accepted = np.full((3, max(sizes)), -1)
    options = {"pool": pool, "slots": [0, 1, 2], "tree_mask": trees, "backend": backend}
    outs, unchanged = layer.call(jattn.segmented_causal_conv, lay_out, accepted=0, **options)
    assert_same_bits(unchanged, pool)
    paths = [
        [oracle.path_to(tree[:size, :size], node) for node in range(size)]
        for tree, size in zip(trees, sizes, strict=True)
    ]
    for b, own in enumerate(paths):
        assert_rounded_once(outs[b], np.stack([layer.exact(b, pool[b], path)[0][-1] for path in own]))
        accepted[b, : len(max(own, key=len))] = max(own, key=len)
    _, after = layer.call(jattn.segmented_causal_conv, lay_out, accepted=accepted, **options)
    for b, own in enumerate(paths):
        np.testing.assert_array_equal(oracle.wide(after[b]), layer.exact(b, pool[b], max(own, key=len))[1])


@pytest.mark.parametrize(
    ("bad", "spoils_slot"),
    [
        ({"slots": [9, 1]}, False),
        COMPILED({"q_lens": [6, 3]}, False),
        COMPILED({"checkpoint_at": [64, 0], "checkpoint_slots": [2, -1]}, False),
        ({"accepted": [6, 3]}, True),
        COMPILED({"accepted": [2, 3], "slots": [0, 1], "q_lens": [-1, 3]}, True),
    ],
    ids=str,
)
def test_a_bad_index_raises_on_the_host_and_is_nan_on_the_device(backend, bad, spoils_slot):
    layer = Layer.random([5, 3])
    pool = layer.states(3)
    keywords = layer.keywords(padded) | {"pool": pool, "slots": [0, 1], "backend": backend}
    with pytest.raises(ValueError, match="|".join(bad)):
        jattn.segmented_causal_conv(**keywords | bad)
    out, after = map(
        np.asarray, jattn.segmented_causal_conv(**keywords | {name: on_device(x) for name, x in bad.items()})
    )
    assert np.isnan(out[0]).all()
    layer.compare(1, out[1, :3], after[1], pool[1])
    assert np.isnan(after[0]).all() if spoils_slot else (after[0] == pool[0]).all()
    assert_same_bits(after[2], pool[2])


@pytest.mark.compiled
def test_many_requests_with_a_few_prompts(backend):
    layer = Layer.random([1] * 150 + [200, 0, 65] + [1] * 150)
    pool = layer.states(303)
    outs, after = layer.call(jattn.segmented_causal_conv, packed, pool=pool, slots=np.arange(303), backend=backend)
    for b in range(303):
        layer.compare(b, outs[b], after[b], pool[b])


@pytest.mark.compiled
def test_a_call_without_tokens_passes_its_states_on(backend):
    layer = Layer.random([0, 0])
    pool = layer.states(2)
    _, states = layer.call(jattn.causal_conv, padded, initial_state=pool, backend=backend)
    assert_same_bits(states, pool)
    _, after = layer.call(
        jattn.segmented_causal_conv, padded, pool=pool, slots=[0, 1], has_state=[1, 0], backend=backend
    )
    assert_same_bits(after, np.stack([pool[0], np.zeros_like(pool[1])]))


@pytest.mark.parametrize(("lay_out", "has_pool"), [(padded, False), (packed, True)])
def test_gradients(backend, lay_out, has_pool):
    layer = Layer.random([9, 2, 0, 1], dtype=FP32)
    rng = np.random.default_rng(2)
    has_state = [1, 1, 1, not has_pool]
    d_outs = [normal(rng, *x.shape, dtype=FP32) for x in layer.xs]
    d_states = normal(rng, 4, 3, 24, dtype=FP32)
    function, name = (jattn.segmented_causal_conv, "pool") if has_pool else (jattn.causal_conv, "initial_state")
    inputs = layer.keywords(lay_out) | {name: layer.states(4), "backend": backend}
    inputs |= {"slots": np.arange(4), "has_state": has_state} if has_pool else {}
    _, got = pull_back(function, inputs, ["x", "kernel", "bias", name], (lay_out(d_outs)[0], d_states))
    got["x"] = unpack(got["x"], lay_out(layer.xs)[1], 0)

    def loss(x, kernel, bias, **states):
        earlier = [state * flag for state, flag in zip(states[name], has_state, strict=True)]
        results = [
            oracle.convolution(*own, activation="silu")
            for own in zip(x, [kernel] * 4, [bias] * 4, earlier, strict=True)
        ]
        return sum(np.vdot(out, d_outs[b]) + np.vdot(state, d_states[b]) for b, (out, state) in enumerate(results))

    oracle.check_slopes(loss, {key: layer.xs if key == "x" else inputs[key] for key in got}, got, 1e-4)


@pytest.mark.parametrize(
    ("lengths", "channels", "width", "dtype", "activation", "lay_out", "has_states"),
    [
        ([70, 33, 1, 0, 32, 34], 24, 4, BF16, "silu", packed, True),
        ([35, 2, 31], 7, 3, FP32, None, padded, True),
        ([40, 5], 520, 2, FP16, "silu", padded, False),
        SLOW([37, 3], 6, 1, FP32, "silu", packed, True),
        SLOW([7, 39, 6, 64], 16, 8, FP32, "silu", packed, True),
        FURTHER([4100, 130, 129, 0, 900], 8192, 4, BF16, "silu", packed, True),
    ],
)
def test_gradients_across_tasks(backend, lengths, channels, width, dtype, activation, lay_out, has_states):
    layer = Layer.random(lengths, channels, width, dtype, activation, bias=has_states)
    rng = np.random.default_rng(2)
    d_outs = [normal(rng, *x.shape, dtype=dtype) for x in layer.xs]
    states = layer.states(len(lengths)) * dtype(has_states)
    d_states = normal(rng, *states.shape, dtype=dtype)
    inputs = layer.keywords(lay_out) | {"initial_state": states if has_states else None, "backend": backend}
    wanted = ["x", "kernel"] + ["bias", "initial_state"] * has_states
    _, got = pull_back(jattn.causal_conv, inputs, wanted, (lay_out(d_outs)[0], d_states))
    got["x"] = np.concatenate(unpack(got["x"], lay_out(layer.xs)[1], 0))

    exact = [
        oracle.convolution_gradients(x, layer.kernel, layer.bias, *rest, activation=activation)
        for x, *rest in zip(layer.xs, states, d_outs, d_states, strict=True)
    ]
    joins = {"x": np.concatenate, "kernel": sum, "bias": sum, "initial_state": np.stack}
    for name, gradient in got.items():
        wanted = joins[name]([own[name.removeprefix("initial_")] for own in exact])
        oracle.check_share(gradient, wanted, max(jnp.finfo(gradient.dtype).eps / 2, 1e-5), name)


@pytest.mark.compiled
@pytest.mark.parametrize("lay_out", [padded, packed])
def test_vmap_gives_each_call_its_own_result(backend, lay_out):
    layer = Layer.random([70, 2, 0])
    keywords = layer.keywords(lay_out) | {"initial_state": layer.states(3), "backend": backend}
    xs = np.stack([keywords["x"], -keywords["x"]])

    def call(x):
        return jattn.causal_conv(**keywords | {"x": x})

    for got, *wanted in zip(jax.vmap(call)(xs), *map(call, xs), strict=True):
        assert_same_bits(got, np.stack(wanted))
