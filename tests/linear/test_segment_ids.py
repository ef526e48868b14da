"""Documents that are packed into rows give what each gives alone, in linear attention and in the convolution."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16, COMPILED, FP32, FURTHER, SLOW_TO_INTERPRET, normal
from tests.support.gated import Gated
from tests.support.gradients import pull_back
from tests.support.meshes import along_axis

ROWS = [1, 2, 61, 1, 63, 72], [128, 2, 70]
IDS = np.stack([np.repeat([7, -1, 7, 0, 3, 2][: len(row)], row) for row in ROWS])
RNG = np.random.default_rng(0)


def documents(lengths):
    """Yields each document's row and tokens, and whether it is its row's first and its last."""
    for b, (row, length) in enumerate(zip(ROWS, lengths, strict=True)):
        edges = np.unique(np.minimum(np.cumsum([0, *row]), length))
        for first, end in itertools.pairwise(edges):
            yield b, slice(first, end), first == 0, end == length


def along_devices(ring, devices):
    def call(backend, **inputs):
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
        sharded = {name: 1 for name, x in arrays.items() if x.shape[:2] == IDS.shape}
        options = {name: inputs[name] for name in inputs.keys() - arrays}
        function = functools.partial(ring, axis_name="s", backend=backend, **options)
        return along_axis(function, devices, sharded, [1, None])(**arrays)

    return call


def with_pool(function):
    def call(initial_state, **inputs):
        out, pool = function(**inputs, pool=initial_state[::-1], slots=[1, 0])
        return out, pool[::-1]

    return call


LINEAR = {
    "plain": jattn.linear_attention,
    "pool": with_pool(jattn.segmented_linear_attention),
    "ring": along_devices(jattn.ring_linear_attention, 8),
}
CONVOLUTIONS = {
    "plain": jattn.causal_conv,
    "pool": with_pool(jattn.segmented_causal_conv),
    "ring": along_devices(jattn.ring_causal_conv, 8),
}


@pytest.mark.parametrize(
    ("family", "form", "heads"),
    [
        COMPILED("gated_delta", "plain", (1, 1, 2)),
        COMPILED("lightning", "plain", (4, 2, 2)),
        FURTHER("kda", "plain", (2, 2, 2)),
        FURTHER("gla", "pool", (2, 2, 2)),
        FURTHER("delta_net", "ring", (2, 2, 2)),
        FURTHER("mamba2", "ring", (1, 1, 2)),
    ],
    ids=str,
)
def test_linear_attention_starts_anew_at_each_id(backend, family, form, heads):
    sequences = Gated.random(family, [200, 200], heads=heads)
    sequences = sequences.changed(**{name: lambda x: x / 8 for name in sequences.arrays.keys() & {"decay"}})
    by_token = {name: np.stack(rows) for name, rows in sequences.arrays.items()}
    initial, d_final = normal(RNG, 2, 2, heads[2], 32, 16, dtype=FP32)
    d_out = normal(RNG, 2, 200, max(heads), 16)
    lengths = np.array([200, 150])
    inputs = by_token | sequences.options | {"initial_state": initial, "segment_ids": IDS, "q_lens": lengths}
    wanted = [*by_token, "initial_state"]
    (out, final), got = pull_back(LINEAR[form], inputs | {"backend": backend}, wanted, (d_out, d_final))

    want = {name: np.zeros(x.shape) for name, x in (got | {"out": out, "final": final}).items()}
    for b, tokens, is_first, is_last in documents(lengths):
        own = {name: x[b, tokens] for name, x in by_token.items()} | sequences.options
        own["state"] = initial[b] * is_first
        want["out"][b, tokens], want["final"][b] = oracle.gated_recurrence(**own)
        gradients = oracle.gated_gradients(**own, d_out=d_out[b, tokens], d_final=d_final[b] * is_last)
        for name in by_token:
            want[name][b, tokens] = gradients[name]
        want["initial_state"][b] += gradients["state"] * is_first
    for name, x in (got | {"out": out, "final": final}).items():
        oracle.check_share(x, want[name], 2 * sequences.share if name in got else sequences.share, name)


@pytest.mark.parametrize(
    ("form", "width", "lengths"),
    [
        SLOW_TO_INTERPRET("plain", 4, [200, 129]),
        FURTHER("plain", 2, [64, 130]),
        FURTHER("plain", 1, [200, 200]),
        FURTHER("pool", 7, [66, 131]),
        COMPILED("ring", 4, [127, 200]),
    ],
    ids=str,
)
def test_the_convolution_reads_no_other_document(backend, form, width, lengths):
    x, d_out = normal(RNG, 2, 2, 200, 16)
    kernel, bias = normal(RNG, 16, width, dtype=FP32), normal(RNG, 16, dtype=FP32)
    initial, d_final = normal(RNG, 2, 2, width - 1, 16)
    learned = {"x": x, "kernel": kernel, "bias": bias, "initial_state": initial}
    options = {"segment_ids": IDS, "q_lens": np.array(lengths), "activation": "silu", "backend": backend}
    (out, final), got = pull_back(CONVOLUTIONS[form], learned | options, learned, (d_out, d_final))

    want = {name: np.zeros(x.shape) for name, x in (got | {"out": out, "final": final}).items()}
    for b, tokens, is_first, is_last in documents(lengths):
        own = x[b, tokens], kernel, bias, initial[b] * is_first
        want["out"][b, tokens], want["final"][b] = oracle.convolution(*own, activation="silu")
        gradients = oracle.convolution_gradients(*own, d_out[b, tokens], d_final[b] * is_last, activation="silu")
        want["x"][b, tokens] = gradients["x"]
        want["kernel"] += gradients["kernel"]
        want["bias"] += gradients["bias"]
        want["initial_state"][b] += gradients["state"] * is_first
    for name, array in (got | {"out": out, "final": final}).items():
        if form == "ring" and name == "x":  # at a device's edge, it is the sum of two rounded shares
            oracle.check_share(array, want[name], 2**-8, name)
        else:
            np.testing.assert_allclose(oracle.wide(array), want[name], rtol=2**-7, atol=1e-3, err_msg=name)


@pytest.mark.compiled
def test_nan_stays_in_its_document_through_the_convolution(backend):
    x = np.where((IDS == -1)[..., None], np.nan, normal(RNG, 2, 200, 16)).astype(BF16)
    convolve = functools.partial(jattn.causal_conv, kernel=np.ones((16, 4)), activation="silu", segment_ids=IDS)
    out, back = jax.vjp(lambda x: convolve(x, backend=backend)[0], x)
    for result in (out, *back(out)):
        np.testing.assert_array_equal(np.isnan(oracle.wide(result)), np.isnan(oracle.wide(x)))
