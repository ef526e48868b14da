"""`out=`, and what `FlopCounterMode` counts."""

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from tests.support.tensors import OPS, arguments_of, assert_equal, clone, ints, leaves, normal
from torch_bridge.compat import flash_attn


@pytest.mark.parametrize("name", [name for name in OPS if name != "append_kv"])
def test_the_output_goes_to_out_however_that_lies(place, name):
    op, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
    want = op(**clone(arguments))
    first = leaves(want)[0]
    wide = first.new_zeros(*first.shape[:-1], 2, first.shape[-1])
    for out in (torch.empty_like(first), torch.empty_like(first), wide[..., 1, :]):
        got = op(**clone(arguments), out=out)
        assert leaves(got)[0] is out
        assert_equal(got, want)
    assert not wide[..., 0, :].any()


@pytest.mark.parametrize("target", range(3))
def test_out_may_be_an_input(place, target):
    inputs = [normal(2, 300, 2, 64, device=place.device) for _ in "qkv"]
    want = torch_bridge.attention(*inputs, out=torch.empty_like(inputs[0]))
    assert_equal(torch_bridge.attention(*inputs, out=inputs[target]), want)


def test_out_in_a_compiled_function(place):
    q = normal(1, 9, 2, 16, device=place.device)
    out = torch.empty_like(q)
    torch.compile(lambda q, out: torch_bridge.attention(q, q, q, out=out), fullgraph=True, backend="aot_eager")(q, out)
    assert_equal(out, torch_bridge.attention(q, q, q))


def test_mistakes_with_out_leave_the_pool_alone(place):
    arguments = arguments_of("segmented_linear_attention", place.device)
    before, q = arguments["pool"].clone(), arguments["q"]
    for out, message in (
        (q[:1].clone(), r"out must be torch.bfloat16\[3, 20, 4, 16\]"),
        (q.float(), "got torch.float32"),
        ([], "out must be a torch.Tensor"),
        (q.clone().requires_grad_(), "records no gradient"),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            torch_bridge.segmented_linear_attention(**arguments, out=out)
    assert_equal(arguments["pool"], before)


def test_out_never_drops_a_gradient(place):
    q = normal(1, 9, 2, 16, device=place.device).requires_grad_()
    out = torch.empty_like(q)
    with torch.no_grad():
        torch_bridge.attention(q, q, q, out=out)
    with pytest.raises(RuntimeError, match="records no gradient"):
        torch_bridge.attention(q, q, q, out=out)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_attention_counts_as_torchs_own_formula_does():
    q, k, v = (normal(2, length, 4, 16).requires_grad_() for length in (5, 7, 7))
    shapes = [x.transpose(1, 2).shape for x in (q, k, v)]
    forward = torch.utils.flop_counter.sdpa_flop_count(*shapes)
    backward = torch.utils.flop_counter.sdpa_backward_flop_count(shapes[0], *shapes)
    for attend in (torch_bridge.attention, flash_attn.flash_attn_func):
        assert flops(lambda: attend(q, k, v, causal=True)) == forward  # noqa: B023
        assert flops(lambda: attend(q, k, v).sum().backward()) == forward + backward  # noqa: B023


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("varlen_attention", 2 * 4 * 32 * (3 * 3 + 15 * 15)),
        ("paged_attention", 2 * 4 * 32 * (3 * 7 + 15 * 20)),
        ("linear_attention", 2 * 20 * (2 + 4) * 16 * 16),
        ("segmented_linear_attention", 2 * 60 * (2 + 4) * 16 * 16),
        ("append_kv", 0),
        ("merge_states", 0),
    ],
)
def test_the_counts_follow_the_lengths(name, count):
    arguments = arguments_of(name, "cpu")
    assert flops(lambda: getattr(torch_bridge, name)(**arguments)) == count


def test_the_counts_of_the_ops_for_serving():
    cache = torch_bridge.PagedKVCache(normal(2, 8, 2, 16), normal(2, 8, 2, 16))
    latents = torch_bridge.LatentCache(normal(2, 8, 128))
    places = ints([[0], [1]]), ints([5, 3])
    q, k, x = normal(2, 1, 4, 16), normal(2, 1, 2, 16), normal(2, 1, 4, 64)
    tables = torch_bridge.rotary_tables(8, 16)
    assert flops(lambda: torch_bridge.append_attention(normal(2, 1, 8 * 16), cache, *places)) == 2 * 4 * 32 * 8
    assert flops(lambda: torch_bridge.mla_attention(x, x, latents, *places, scale=1.0)) == 2 * 4 * 192 * 8
    assert flops(lambda: torch_bridge.rotary_append_kv(cache, q, k, k, *tables, *places)) == 0
    assert flops(lambda: torch_bridge.causal_conv(normal(2, 5, 16), normal(16, 4))) == 2 * 160 * 4
    assert (
        flops(lambda: flash_attn.flash_attn_with_kvcache(q, cache.k, cache.v, k, k, cache_seqlens=2)) == 2 * 4 * 32 * 6
    )


def test_lengths_without_values_count_as_the_longest():
    with FakeTensorMode():
        cache = torch_bridge.PagedKVCache(normal(9, 8, 2, 16), normal(9, 8, 2, 16))
        arguments = normal(2, 1, 4, 16), cache, torch.zeros(2, 3, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
        assert flops(lambda: torch_bridge.paged_attention(*arguments)) == 2 * 4 * 32 * 2 * 24
