"""Gates, the delta rule and the convolution from torch: on views, in buckets, compiled, and in CUDA graphs."""

import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from tests.support.sweeps import captured
from tests.support.tensors import FP32, assert_close, assert_equal, clone, in_jax, ints, normal, with_gradients

HEADS = 1, 1, 2
DIM = 32
CHANNELS = sum(HEADS) * DIM


def inputs_of(device, lengths):
    """x is some columns of a projection, the gates are interleaved, and the windows have their channels first."""
    rows, count = sum(lengths), len(lengths)
    gates = torch.rand(rows, 2, 2, device=device)
    return {
        "x": normal(rows, CHANNELS + 24, device=device)[:, 16:-8],
        "kernel": normal(CHANNELS, 1, 4, device=device),
        "decay": gates[..., 0],
        "beta": gates[..., 1],
        "windows": normal(count + 1, CHANNELS, 3, device=device).mT,
        "states": normal(count + 1, 2, DIM, DIM, dtype=FP32, device=device),
        "slots": ints(range(1, count + 1), device),
        "cu_seqlens": ints([0, *lengths], device).cumsum(0, dtype=torch.int32),
        "checkpoint_at": ints([[64]] * count, device),
        "checkpoint_slots": ints([[0]] + [[-1]] * (count - 1), device),
    }


def layer(x, kernel, decay, beta, windows, states, slots, **places):
    mixed, _ = torch_bridge.segmented_causal_conv(x, kernel, windows, slots, activation="silu", **places)
    q, k, v = mixed.unflatten(1, (-1, DIM)).split(HEADS, dim=1)
    out, _ = torch_bridge.segmented_linear_attention(q, k, v, decay, states, slots, beta=beta, normalize=True, **places)
    return out, windows, states


def test_views_are_read_where_they_lie(place):
    inputs = inputs_of(place.device, [70, 1, 0, 3])
    want = layer(**clone(inputs))
    with torch_bridge.configure(strict=place.device == "cuda"):
        assert_equal(layer(**inputs), want)


def test_buckets_change_nothing(place, deterministic_algorithms):
    inputs = inputs_of(place.device, [70, 1, 3])
    want = layer(**clone(inputs))
    deterministic_algorithms(True)  # then even the first sizes are padded
    with torch_bridge.configure(bucketing=True):
        assert_close(layer(**clone(inputs)), want)


def test_under_torch_compile(place):
    inputs = clone(inputs_of(place.device, [70, 1, 0, 3]))
    want = layer(**clone(inputs))
    assert_equal(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(**inputs), want)


@pytest.mark.gpu("direct")
def test_a_graph_replays_with_other_lengths(place):
    inputs = inputs_of("cuda", [70, 1, 0, 3])
    graph, results = captured(lambda: layer(**inputs))
    for name, values in inputs_of("cuda", [65, 0, 8, 1]).items():
        inputs[name].copy_(values)
    want = layer(**clone(inputs))
    graph.replay()
    assert_equal(results, want)


def test_drafts_leave_the_pools_alone_until_they_are_committed(place):
    inputs = inputs_of(place.device, [4, 3])
    del inputs["checkpoint_at"], inputs["checkpoint_slots"]
    before = clone(inputs)
    x, kernel, decay, beta, windows, states, slots, offsets = inputs.values()
    options = {"activation": "silu", "cu_seqlens": offsets}
    mixed, _ = torch_bridge.segmented_causal_conv(x, kernel, windows, slots, accepted=0, **options)
    q, k, v = mixed.unflatten(1, (-1, DIM)).split(HEADS, dim=1)
    gates = {"beta": beta, "normalize": True, "cu_seqlens": offsets}
    out = torch_bridge.verify_linear_attention(q, k, v, decay, states, slots, **gates)
    assert_equal(inputs, before)
    torch_bridge.segmented_causal_conv(x, kernel, windows, slots, accepted=offsets.diff(), **options)
    torch_bridge.commit_linear_attention(k, v, decay, states, slots, offsets.diff(), **gates)
    assert_close((out, windows, states), layer(**before))


@pytest.mark.parametrize(
    "name", ["linear_attention", "segmented_linear_attention", "causal_conv", "segmented_causal_conv"]
)
def test_gradients_are_those_of_jax(place, name):
    device = place.device
    inputs = clone(inputs_of(device, [70, 1, 0]))
    arguments = {key: inputs[key] for key in ("x", "kernel")} | {"bias": normal(CHANNELS, device=device)}
    states = inputs["windows"]
    if "linear" in name:
        arguments = dict(zip("qkv", clone(inputs["x"].unflatten(1, (-1, DIM)).split(HEADS, dim=1)), strict=True))
        arguments |= {"decay": torch.rand(71, 2, DIM, device=device), "beta": inputs["beta"], "normalize": True}
        states = inputs["states"]
    arguments |= (
        {"pool": states, "slots": inputs["slots"]} if "segmented" in name else {"initial_state": states[1:].clone()}
    )
    arguments["cu_seqlens"] = inputs["cu_seqlens"]
    results, gradients, cotangents = with_gradients(getattr(torch_bridge, name), arguments)
    assert_close((results, gradients), in_jax(name, arguments, cotangents))


def test_a_negative_gate_on_the_host_raises_unless_it_is_padding():
    q = normal(2, 3, 1, 16)
    decay = torch.rand(2, 3, 1)
    decay[1, 2] = -1
    with pytest.raises(ValueError, match=r"decay\[1, 2, 0\] is -1.0, but must be >= 0"):
        torch_bridge.linear_attention(q, q, q, decay)
    assert torch_bridge.linear_attention(q, q, q, decay, q_lens=[3, 2])[0].isfinite().all()
