"""Sizes that change at every call."""

import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from torch_bridge import _program, configure
from torch_bridge._functions import CALLERS
from torch_bridge._runner import Runner
from torch_bridge._shortcut import Shortcuts

from batches import SLOW
from tensors import OPS, arguments_of, assert_close, assert_equal, clone, ints, normal, with_gradients


@pytest.fixture
def compilations(monkeypatch):
    """Makes the ops forget what they have seen, and lists the programs that they ask for, without compiling them."""
    asked = []

    def record(program, operands, updates, *_, **__):
        asked.append(operands)
        types = [(x.shape, getattr(torch, x.dtype.name)) for x in program.out_avals]
        return lambda bases, _: [
            bases[updates[i]] if i in updates else torch.empty(x, dtype=y) for i, (x, y) in enumerate(types)
        ]

    for caller in CALLERS.values():
        monkeypatch.setattr(caller.run, "forward", Runner(caller.run.forward.pass_))
        monkeypatch.setattr(caller, "shortcuts", Shortcuts())
    monkeypatch.setattr(_program, "compile_route", record)
    return asked


TOTALS = sorted({1, 2, 3, 5, 9, 100, 777, 3000} | {2**n + step for n in range(3, 13) for step in (-1, 0)})
CACHE = torch_bridge.PagedKVCache(normal(4, 2, 1, 8), normal(4, 2, 1, 8))
CALLS = {
    "attention": lambda *qkv: torch_bridge.attention(*(x[None] for x in qkv), causal=True),
    "varlen_attention": lambda *qkv: torch_bridge.varlen_attention(*qkv, [0, 1], [0, 1]),
    "paged_attention": lambda q, *_: torch_bridge.paged_attention(
        q[:, None], CACHE, ints([[0]] * len(q)), [1] * len(q)
    ),
    "append_kv": lambda _, k, v: torch_bridge.append_kv(CACHE, k, v, [[0]], [1], cu_seqlens=[0, 1]),
    "merge_states": lambda q, k, _: torch_bridge.merge_states([q, k], [torch.zeros(len(q), 1)] * 2),
    "linear_attention": lambda *qkv: torch_bridge.linear_attention(*qkv, 0.1, cu_seqlens=[0, 1]),
    "segmented_linear_attention": lambda *qkv: torch_bridge.segmented_linear_attention(
        *(x[None] for x in qkv), 0.1, torch.zeros(1, 1, 8, 8), [0]
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_totals_up_to_4096_cost_at_most_15_compilations(compilations, name):
    for total in TOTALS:
        CALLS[name](*torch.empty(total, 3, 1, 8, dtype=torch.bfloat16).unbind(1))
    assert 8 < len(compilations) <= 15


def test_steady_shapes_and_strict_mode_pad_nothing(compilations):
    for total, strict in ((50, False), (70, False), (50, False), (90, True), (100, False)):
        with configure(strict=strict):
            CALLS["attention"](*[normal(total, 1, 8)] * 3)
    assert [operands[0].shape[1] for operands in compilations] == [50, 70, 90, 128]


def test_a_slice_that_slides_stops_compiling(compilations):
    keys = normal(1, 2, 40, 8).transpose(1, 2)
    for first in range(20):
        torch_bridge.attention(keys[:, :1], *[keys[:, first : first + 16]] * 2)
    assert len(compilations) <= 5


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("append_kv", "varlen_attention", "merge_states", "segmented_linear_attention") else SLOW(x)
        for x in OPS
    ],
)
def test_padding_changes_no_value_and_no_gradient(place, deterministic_algorithms, name):
    """In torch's deterministic mode every size is padded, and fresh memory holds NaN."""
    function, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
    with place.allowing_dlpack(name == "paged_attention"):
        exact = with_gradients(function, arguments)
        deterministic_algorithms(True)
        with configure(bucketing=True):
            padded = with_gradients(function, arguments, exact[2])
    assert_close(padded, exact)
    assert all(x.is_contiguous() and not x._is_view() for x in padded[0])


def test_an_offset_that_only_the_padding_would_make_valid_stays_harmless(place, deterministic_algorithms):
    arguments = arguments_of("append_kv", place.device) | {"cu_seqlens": ints([0, 3, 3, 22], place.device)}
    expected = torch_bridge.append_kv(**clone(arguments))
    deterministic_algorithms(True)
    with configure(bucketing=True):
        assert_equal(torch_bridge.append_kv(**arguments), expected)
