"""Mask functions, score functions and segment ids on tensors."""

import pytest

torch = pytest.importorskip("torch")

import jax.numpy as jnp
import numpy as np
from torch.nn.attention.flex_attention import create_block_mask

import torch_bridge
from pallas_kernels.core.jax_private import keeping_64_bits
from tests.support.batches import SLOW
from tests.support.rules import wide_rules
from tests.support.tensors import FP32, assert_close, assert_equal, ints, normal
from torch_bridge import configure
from torch_bridge._masks import operations, recorded, symbols
from torch_bridge._ops.plan import Plan


def qkv(device, length=300, batch=2):
    return [normal(batch, length, heads, 32, device=device).requires_grad_() for heads in (4, 2, 2)]


def trained(function, inputs):
    results = function(*inputs)
    out = results[0] if isinstance(results, tuple) else results
    return results, torch.autograd.grad(out, inputs, out.detach())


def indices(batch, length, device):
    return torch.meshgrid(*(torch.arange(size, device=device) for size in (batch, 4, length, length)), indexing="ij")


def rules(device, length=300, batch=2):
    ids = (torch.rand(batch, length, device=device) < 0.02).cumsum(1)
    widths = torch.tensor([3, 50, 140, 999], device=device)
    band = torch.rand(4, 70, device=device) < 0.5
    return {
        "documents": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i >= j),
        "by head": lambda b, h, i, j: torch.logical_or((i - j).abs() <= widths[h], j < 5),
        "from the end": lambda b, h, i, j: band[h, torch.clamp(j - i, min=-70, max=69)] | (ids[-1, j] == 2),
        "chunks": lambda b, h, i, j: torch.where(i > 200, i // 64 == j // 64, ~(j % 3).bool()),
    }


@pytest.mark.parametrize("name", ["documents", "from the end", SLOW("by head"), SLOW("chunks")])
def test_a_rule_gives_what_its_dense_mask_does(place, name):
    inputs, rule = qkv(place.device), rules(place.device)[name]
    dense = rule(*indices(2, 300, place.device))
    got, want = (trained(lambda *x: torch_bridge.attention(*x, mask=mask), inputs) for mask in (rule, dense))  # noqa: B023
    assert_close(got, want)


@pytest.mark.parametrize(
    "name", [name if name in ("hashes", "nanoseconds") else SLOW(name) for name in wide_rules(np.asarray, 1, 8)]
)
def test_a_rule_computes_with_all_64_bits(place, name):
    inputs, rule = qkv(place.device), wide_rules(lambda x: torch.from_numpy(x).to(place.device), 2, 300)[name]
    dense = rule(*indices(2, 300, place.device))
    got, want = (trained(lambda *x: torch_bridge.attention(*x, mask=mask), inputs) for mask in (rule, dense))  # noqa: B023
    assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.int64, SLOW(torch.float64)], ids=str)
def test_a_score_by_the_time_between_tokens(place, dtype):
    inputs, times = qkv(place.device), (17 * 10**11 + 40 * torch.arange(300, device=place.device)).to(dtype)

    def score(logit, b, h, i, j):
        return logit - (times[i] - times[j]).abs() / 1000

    bias = score(torch.zeros((), device=place.device), *indices(1, 300, place.device)).float()
    got = trained(lambda *x: torch_bridge.attention(*x, score=score), inputs)
    assert_close(got, trained(lambda *x: torch_bridge.attention(*x, bias=bias), inputs))


def test_a_score_gives_what_its_bias_does_and_the_largest_logit(place):
    inputs, table = qkv(place.device), normal(4, 16, device=place.device)

    def score(logit, b, h, i, j):
        return logit + table[h, (i - j).clamp(0, 15)].to(logit.dtype) - 2 ** (-h - 5.0) * abs(i - j)

    bias = score(torch.zeros((), device=place.device), *indices(1, 300, place.device))
    options = {"causal": True, "return_max_logit": True}
    with place.allowing_dlpack():  # a kernel has no power
        got = trained(lambda *x: torch_bridge.attention(*x, score=score, **options), inputs)
    want = trained(lambda *x: torch_bridge.attention(*x, bias=bias, **options), inputs)
    assert_close(got, want)
    q, k = inputs[0].float(), inputs[1].float().repeat_interleave(2, dim=2)
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * 32**-0.5 + bias + torch.full_like(bias, -torch.inf).triu(1)
    torch.testing.assert_close(got[0][1], logits.amax((0, 2, 3)), rtol=1e-4, atol=0)
    assert not got[0][1].requires_grad


@pytest.mark.parametrize("name", sorted(operations.OPERATIONS.keys() - {"to", "index"}))
def test_each_operation_means_what_it_does_in_torch(name):
    numbers = torch.tensor([*range(-9, 10), 3 * 2**40, -(2**35)])
    x, y = torch.meshgrid(numbers, torch.tensor([1, 2, 5, 7]), indexing="ij")
    function = getattr(torch, name)
    calls = {
        "where": lambda x, y: function(x > 0, x, y),
        "masked_fill": lambda x, y: x.masked_fill(y > 2, -4),
        "div": lambda x, y: x / y + function(x, -y, rounding_mode="trunc") + function(x, y, rounding_mode="floor"),
        "add": lambda x, y: function(x, y, alpha=3) + 2.5,
        "clamp": lambda x, y: function(x, max=y),
        "pow": lambda x, y: x**2 + y**0.5,
        **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda x, y: function(x / y)),
    }
    try:
        want = (call := calls.get(name, function))(x, y)
    except TypeError:
        want = (call := lambda x, y: function(x))(x, y)
    made = symbols.record("mask", lambda b, h, i, j: call(i, j), torch.device("cpu"))
    assert_equal(made.on_tensors(x, x, x, y).to(want.dtype), want)
    tolerances = {"rtol": 1e-5 * want.is_floating_point(), "atol": 1e-6}
    torch.testing.assert_close(replayed_by_jax(made, x, y), want, **tolerances, equal_nan=True)


def replayed_by_jax(made, i, j):
    with keeping_64_bits():
        *arrays, i, j = (jnp.asarray(x, x.dtype) for x in map(torch.Tensor.numpy, (*made.tensors, i, j)))
        return torch.from_numpy(np.array(recorded.on_arrays(made.text, arrays)(0, 0, i, j)))


NOW = 1.7e9 + 0.3


@pytest.mark.parametrize(
    "function",
    [
        lambda t, n: (t < NOW) ^ (NOW - t > 0.1),
        lambda t, n: t.clamp(min=NOW) - t.clamp_max(NOW) + t % 0.7 + t // 0.3,
        lambda t, n: torch.where(n > 0, t, NOW) - t.masked_fill(n > 0, NOW) + t.new_full((), NOW),
        lambda t, n: n / t + t / n + torch.add(t, t, alpha=0.1) + n.double() / 3,
        lambda t, n: torch.div(t, 0.3, rounding_mode="trunc") + t / 0.3 + 0.3 / t,
    ],
)
def test_python_floats_and_integers_lose_no_digit_beside_a_float64(function):
    times = 1.7e9 + torch.arange(6, dtype=torch.float64) / 8
    numbers = torch.tensor([-(2**40) - 1, 2**40 + 1] * 3)
    made = symbols.record("mask", lambda b, h, i, j: function(i.double(), j.long()), torch.device("cpu"))
    for got in (replayed_by_jax(made, times, numbers), made.on_tensors(times, times, times, numbers)):
        torch.testing.assert_close(got, function(times, numbers), rtol=1e-13, atol=0)


def test_a_table_may_be_indexed_axis_by_axis():
    table, index = torch.arange(12).view(3, 4), torch.tensor([-1, 2])
    made = symbols.record("mask", lambda b, h, i, j: 20 - table[b][j - i] - table[1][i], torch.device("cpu"))
    assert made.on_tensors(index, index, torch.tensor([1, 0]), torch.tensor([0, 3])).tolist() == [
        20 - 11 - 5,
        20 - 11 - 4,
    ]


def test_new_tensors_numbers_and_lengths_compile_little_and_are_never_stale(place, monkeypatch):
    programs, trace = [], Plan.trace
    monkeypatch.setattr(Plan, "trace", lambda *x: programs.append(x) or trace(*x))
    closed_over = {}

    def rule(b, h, i, j):
        return (i - j < closed_over["width"]) & closed_over["live"][j - closed_over["live"].shape[0]]

    with configure(bucketing=True):
        for length in range(130, 250, 17):
            closed_over |= {"width": length // 3, "live": torch.rand(length, device=place.device) < 0.7}
            x = normal(1, length, 4, 16, device=place.device)
            _, lse = torch_bridge.attention(x * 0, x, x, mask=rule, return_lse=True)
            assert_equal(lse.exp().round().long(), rule(*indices(1, length, place.device)).sum(3).transpose(1, 2))
    assert len(programs) <= 3


def test_a_block_mask_in_a_bucket(place, deterministic_algorithms):
    inputs, rule = qkv(place.device, 270, 3), rules(place.device, 270, 3)["documents"]
    mask = create_block_mask(rule, 3, None, 270, 270, device=place.device)
    want = trained(lambda *x: torch_bridge.attention(*x, mask=rule), inputs)
    deterministic_algorithms(True)  # which pads every size
    with configure(bucketing=True):
        assert_close(trained(lambda *x: torch_bridge.attention(*x, mask=mask), inputs), want)


@pytest.mark.parametrize("form", ["packed", SLOW("packed on pages"), "padded on pages"])
def test_a_rule_on_packed_rows_and_on_pages(place, form):
    q, k, v = (x.detach() for x in qkv(place.device, 400))
    spans = (torch.rand(2, 400, device=place.device) < 0.02).cumsum(1)
    offsets, lengths = ints([0, 400, 800], place.device), ints([400, 400], place.device)
    want = torch_bridge.attention(q, k, v, segment_ids=spans)
    if form == "packed":
        rows = spans.flatten()
        flat = (x.flatten(0, 1) for x in (q, k, v))
        got = torch_bridge.varlen_attention(*flat, offsets, offsets, mask=lambda b, h, i, j: rows[i] == rows[j])
        return assert_close(got, want.flatten(0, 1))
    cache = torch_bridge.PagedKVCache(*(x.view(50, 16, 2, 32) for x in (k, v)))
    table = torch.arange(50, dtype=torch.int32, device=place.device).view(2, 25)
    options = {"mask": lambda b, h, i, j: spans[b, i] == spans[b, j], "causal": False}
    last = q[:, -100:].contiguous()
    if form == "packed on pages":
        last, options["cu_seqlens_q"] = last.flatten(0, 1), offsets // 4
    assert_close(
        torch_bridge.paged_attention(last, cache, table, lengths, **options).view(2, 100, 4, 32), want[:, -100:]
    )


def hybrid(q, k, v, ids):
    kernel = torch.full((64, 4), 0.25, device=q.device)
    k = torch_bridge.causal_conv(k.flatten(2), kernel, segment_ids=ids)[0].view(k.shape)
    v = torch_bridge.linear_attention(k, k, v, 0.05, segment_ids=ids, normalize=True)[0]
    return torch_bridge.attention(q, k, v, segment_ids=ids, causal=True)


def test_one_tensor_of_ids_packs_a_hybrid_even_if_they_differ_only_past_32_bits(place):
    inputs, lengths = qkv(place.device, batch=1), [130, 1, 169]
    ids = torch.tensor([2**40, 2**41, 2**40 + 2**32]).repeat_interleave(torch.tensor(lengths))[None].to(place.device)

    def one_by_one(*qkv):
        documents = zip(*(x.split(lengths, dim=1) for x in qkv), strict=True)
        return torch.cat([hybrid(*document, None) for document in documents], dim=1)

    assert_close(trained(lambda *x: hybrid(*x, ids), inputs), trained(one_by_one, inputs))


@pytest.mark.parametrize("dynamic", [False, SLOW(True)])
def test_under_torch_compile(place, dynamic):
    inputs, own = qkv(place.device), rules(place.device)
    ids = torch.arange(600, device=place.device).view(2, 300) // 170

    def layers(q, k, v):
        q = torch_bridge.attention(
            q, k, v, mask=own["from the end"], score=lambda s, b, h, i, j: torch.tanh(s) * (h + 2)
        )
        return hybrid(torch_bridge.attention(q, k, v, mask=own["documents"]), k, v, ids)

    compiled = torch.compile(layers, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(trained(compiled, inputs), trained(layers, inputs))


@pytest.mark.gpu("direct")
def test_a_cuda_graph_replays_with_new_documents(place):
    q, k, v = (x.detach() for x in qkv("cuda", 600))
    ids = torch.zeros(2, 600, dtype=torch.int64, device="cuda")

    def layers():
        options = {"mask": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i - j < 200), "return_max_logit": True}
        return torch_bridge.attention(q, k, v, **options), hybrid(q, k, v, ids)

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layers()
    ids.copy_(torch.arange(600) // 250)
    graph.replay()
    assert_equal(replayed, layers())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": lambda b, h, i, j: i > j and j > 0}, TypeError, "in place of and, or, not and if"),
        ({"mask": lambda b, h, i, j: torch.lgamma(i - j) > 0}, NotImplementedError, "the operation 'lgamma'"),
        ({"mask": lambda b, h, i, j: torch.ones(3, 3)[i] > j}, NotImplementedError, "whole row"),
        ({"mask": lambda b, h, i, j: i - j}, TypeError, "mask must return one boolean"),
        ({"mask": lambda b, h, i, j: i * 2**64 > j}, NotImplementedError, "over 64 bits"),
        ({"score": torch.zeros(3, 3)}, TypeError, "score must be a function"),
        ({"score": lambda s, b, h, i, j: s + torch.ones(3).requires_grad_()[i]}, NotImplementedError, "as the bias"),
        ({"segment_ids": torch.zeros(1, 3)}, TypeError, "must hold integers"),
        ({"segment_ids": torch.zeros(3).long()}, ValueError, r"must have shape \[1, 3\]"),
    ],
)
def test_likely_mistakes(options, error, message):
    x = normal(1, 3, 1, 8, dtype=FP32)
    with pytest.raises(error, match=message):
        torch_bridge.attention(x, x, x, **options)
