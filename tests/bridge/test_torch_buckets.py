"""Sizes that change at every call, on the way through XLA."""

import functools

import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from tests.support.batches import SLOW
from tests.support.tensors import OPS, arguments_of, assert_close, clone, ints, normal, with_gradients
from torch_bridge import configure
from torch_bridge._ops import resident
from torch_bridge._ops.functions import CALLERS
from torch_bridge._ops.runner import Runner
from torch_bridge._ops.shortcut import Shortcuts
from torch_bridge._routes import through_xla


@pytest.fixture
def compilations(monkeypatch):
    """Makes the ops forget what they have seen, and lists the programs that they ask for, without compiling them."""
    asked = []

    def record(traced, _device):
        asked.append(traced.operands)
        types = [(x.shape, getattr(torch, x.dtype.name)) for x in traced.jaxpr.out_avals]
        updates = traced.updates
        return lambda _sizes, bases, _offered: [
            bases[updates[i]] if i in updates else torch.empty(x, dtype=y) for i, (x, y) in enumerate(types)
        ]

    for caller in CALLERS.values():
        monkeypatch.setattr(caller.run, "forward", Runner(caller.run.forward.pass_))
        monkeypatch.setattr(caller, "shortcuts", Shortcuts())
    monkeypatch.setattr(through_xla, "compile_route", record)
    resident.get.cache_clear()
    yield asked
    resident.get.cache_clear()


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


def test_a_bucket_follows_from_the_size_alone_and_strict_mode_pads_nothing(compilations):
    for total, strict in ((50, False), (70, False), (50, False), (90, True), (100, False)):
        with configure(strict=strict):
            CALLS["attention"](*[normal(total, 1, 8)] * 3)
    assert [operands[0].shape[1] for operands in compilations] == [64, 128, 90]


def test_programs_that_have_gone_unused_longest_are_dropped(compilations, monkeypatch):
    monkeypatch.setattr(resident, "get", functools.lru_cache(2)(resident.get.__wrapped__))
    for total in (1, 8, 1, 32, 1, 8):
        CALLS["attention"](*[normal(total, 1, 8)] * 3)
    assert [operands[0].shape[1] for operands in compilations] == [1, 8, 32, 8]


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
    """In torch's deterministic mode, fresh memory holds NaN."""
    function, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
    with place.allowing_dlpack(name == "paged_attention"):
        with configure(bucketing=False):
            exact = with_gradients(function, arguments)
        deterministic_algorithms(True)
        with configure(bucketing=True):
            padded = with_gradients(function, arguments, exact[2])
    assert_close(padded, exact)
    assert all(x.is_contiguous() and not x._is_view() for x in padded[0])


def outcome(call):
    try:
        return call()
    except ValueError as error:
        return str(error)


PAST_THE_END = {
    "append_kv": {"cu_seqlens": [0, 3, 3, 22]},
    "varlen_attention": {"cu_seqlens_k": [0, 3, 3, 22]},
    "attention": {"q_lens": [20, 21, 1], "kv_lens": [20, 20, 21]},
    "paged_attention": {"kv_lens": [7, 2, 33]},
    "segmented_linear_attention": {"q_lens": [21, 2, 1]},
}


@pytest.mark.parametrize("name", PAST_THE_END)
def test_a_value_that_only_the_padding_would_make_valid_stays_bad(place, deterministic_algorithms, name):
    """On the host it raises the same error, and on a GPU it gives the same NaN."""
    bad = {key: ints(x, place.device) for key, x in PAST_THE_END[name].items()}
    arguments = arguments_of(name, place.device) | bad
    expected = outcome(lambda: getattr(torch_bridge, name)(**clone(arguments)))
    deterministic_algorithms(True)
    with configure(bucketing=True):
        got = outcome(lambda: getattr(torch_bridge, name)(**arguments))
    if place.device == "cpu":
        assert isinstance(got, str) and got == expected
    else:
        assert_close(got, expected)


def test_a_shape_that_is_refused_as_it_is_stays_refused_in_a_bucket(place):
    tables = torch_bridge.rotary_tables(40, 8, device=place.device)
    with configure(bucketing=True):
        for length in (3, 4, 33):
            assert torch_bridge.apply_rotary(normal(1, length, 1, 8, device=place.device), *tables).isfinite().all()
        with pytest.raises(ValueError, match="a row for each of x's 50 positions, got 40"):
            torch_bridge.apply_rotary(normal(1, 50, 1, 8, device=place.device), *tables)
