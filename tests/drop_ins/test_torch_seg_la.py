"""SGLang's `seg_la_fwd`, against the oracle and, where its `seg_la.py` can be imported, against its own kernel."""

import ast
import dataclasses
import importlib.util
import types
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from tests.support import oracle
from tests.support import torch_oracle as reference
from tests.support.sweeps import Draw, captured, seeds
from tests.support.tensors import BF16, FP32, assert_close, assert_equal, clone, ints
from tests.support.torch_oracle import exact
from torch_bridge import configure
from torch_bridge.compat.seg_la import SegLaMeta, seg_la_fwd

MODES = "prefill", "decode", "chain", "tree"


class Call:
    def __init__(self, draw, mode, lengths, *, heads=3, dim=128, decay=None, fresh=None, gap=0, dtype=BF16):
        """The first request is padding if there are more than two. `gap` rows of NaN follow each."""
        count, device, self.lengths, self.mode = len(lengths), draw.device, lengths, mode
        offsets = draw.offsets([length + gap for length in lengths])
        self.starts, qkv = offsets.tolist(), draw.normal(int(offsets[-1]), 3 * heads, dim, dtype=dtype)
        for start, length in zip(self.starts, lengths, strict=False):
            qkv[start + length : start + length + gap] = torch.nan
        self.qkv, self.pool = qkv.chunk(3, 1), draw.normal(count + 2, heads, dim, dim, dtype=FP32)
        self.decay = (
            draw.uniform(heads, 1, 1, high=0.5) if decay is None else torch.full((heads, 1, 1), decay).to(device)
        )
        self.slots = [-1] * (count > 2) + draw.random.sample(range(count + 2), count - (count > 2))
        self.fresh = fresh or [False] * count
        for slot in (slot for slot, is_fresh in zip(self.slots, self.fresh, strict=True) if is_fresh and slot >= 0):
            self.pool[slot] = torch.nan
        scales = ints([not x for x in self.fresh], device)
        self.meta = SegLaMeta(count, None, offsets, ints(self.slots, device), ints(lengths, device), scales)
        self.parents, self.caches, self.rows = [None] * count, None, None
        if mode == "chain":
            self.caches = draw.normal(count + 1, max(lengths) + 1, heads, dim, dim, dtype=FP32)
            self.rows = ints(draw.random.sample(range(count + 1), count), device)
        if mode == "tree":
            self.parents = [
                [draw.random.randrange(i > 1 and 1, i + 1) - 1 for i in range(max(lengths))] for _ in lengths
            ]
            mask = torch.eye(max(lengths), dtype=torch.int8).repeat(count, 1, 1)
            for own, parents in zip(mask, self.parents, strict=True):
                for node, parent in enumerate(parents):
                    own[node] |= own[parent] * (parent >= 0)
            self.meta.mask = mask.to(device)

    def run(self, function, **options):
        pool, caches = clone((self.pool, self.caches))
        return function(*self.qkv, pool, self.decay, self.meta, caches, self.rows, **options), pool, caches

    def check(self, out, pool, caches, scale=None):
        want_out, want_pool, want_caches = torch.zeros_like(exact(out)), exact(self.pool), None
        want_caches, changed = None if caches is None else exact(self.caches), torch.zeros(len(pool), dtype=torch.bool)
        for b, (start, length, slot) in enumerate(zip(self.starts, self.lengths, self.slots, strict=False)):
            if slot >= 0 and not length and self.fresh[b] and self.mode not in ("chain", "tree"):
                want_pool[slot], changed[slot] = 0, True
            if slot < 0 or not length:
                continue
            state = torch.zeros_like(pool[0]) if self.fresh[b] else self.pool[slot]
            own, factor = (x[start : start + length] for x in self.qkv), scale or out.shape[-1] ** -0.5
            want_out[start : start + length], states = reference.recur(*own, self.decay, state, factor, self.parents[b])
            if self.mode == "chain":
                want_caches[self.rows[b], :length] = states
            elif self.mode != "tree":
                want_pool[slot], changed[slot] = states[-1], True
        if out.dtype == FP32:
            oracle.check_state(*reference.arrays(out, want_out))
        else:
            reference.check(out, want_out, want_out.to(out.dtype))
        oracle.check_state(*reference.arrays(pool[changed], want_pool[changed]))
        assert_equal(pool[~changed], self.pool[~changed])
        if caches is not None:
            oracle.check_state(*reference.arrays(caches, want_caches))


@pytest.mark.parametrize("seed", seeds(4, 8, 24))
def test_the_four_modes(place, seed):
    draw, mode = Draw(seed, place.device), MODES[seed % 4]
    lengths = [1] * 5 if mode == "decode" else draw.lengths(5, draw("longest", 70, 300) if mode == "prefill" else 7)
    options = {"dim": draw("dim", 32, 64, 128), "dtype": draw("dtype", BF16, torch.float16, BF16)}
    options |= {"fresh": [draw.random.random() < 0.4 for _ in lengths], "gap": draw("gap", 0, 0, 3)}
    call, scale = Call(draw, mode, lengths, **options), draw("scale", None, None, 0.2)
    if (kind := draw("meta", "int32", "others", "longer")) == "others":
        wide = {name: getattr(call.meta, name).long() for name in ("s_offsets", "q_lengths")}
        others = {"q_offsets": call.meta.q_offsets[:-1], "s_scales": call.meta.s_scales.bool(), "max_q_length": 300}
        call.meta = dataclasses.replace(call.meta, **wide, **others)
    for name in ("q_offsets", "s_offsets", "q_lengths", "s_scales") if kind == "longer" else ():
        setattr(call.meta, name, getattr(call.meta, name).repeat(2))
    with draw.sometimes_padded():
        call.check(*call.run(seg_la_fwd, softmax_scale=scale, decouple=draw("decouple", False, True)), scale)


@pytest.mark.parametrize(
    ("mode", "lengths", "options"),
    [
        ("prefill", [40, 64], {"decay": 3.0}),
        ("tree", [40, 40], {"decay": 3.0}),
        ("prefill", [2, 0], {}),
        ("prefill", [1, 1], {"fresh": [True, False]}),
        ("decode", [1, 1], {"dim": 64}),
        ("chain", [1, 1], {}),
    ],
)
def test_where_the_original_is_wrong(place, mode, lengths, options):
    call = Call(Draw(0, place.device), mode, lengths, **options)
    call.check(*call.run(seg_la_fwd))


def by_keyword(q, k, v, s, decay, meta, caches, rows, **tracks):
    """Calls as SGLang 1.0.1 does, which gives every argument by name."""
    options = {"caches": caches, "cache_indices": rows, "softmax_scale": 0.2} | tracks
    return seg_la_fwd(q=q, k=k, v=v, s=s, decay_scales=decay, meta=meta, **options)


def through_sglang(q, k, v, s, decay, meta, caches, rows, **tracks):
    """Runs the method of an installed SGLang that makes the call, without importing all that its module needs."""
    if (spec := importlib.util.find_spec("sglang")) is None:
        pytest.skip("needs SGLang's source on the module path")
    source = Path(spec.origin).parent / "srt/layers/attention/linear/lightning_backend.py"
    (method,) = (
        x for x in ast.walk(ast.parse(source.read_text())) if getattr(x, "name", "") == "_linear_attention_entry"
    )
    names = {"SegLaMeta": SegLaMeta, "seg_la_fwd": seg_la_fwd}
    exec(ast.unparse(method), names)
    backend = types.SimpleNamespace(tp_slope=[decay])
    layer = types.SimpleNamespace(layer_id=0, scaling=0.2)
    batch = types.SimpleNamespace(
        batch_size=meta.batch_size, query_start_loc=meta.q_offsets, has_initial_states=meta.s_scales > 0
    )
    return names[method.name](backend, q, k, v, s, meta.s_offsets, batch, layer, meta.mask, caches, rows, **tracks)


@pytest.mark.parametrize("caller", [by_keyword, through_sglang])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_tracked_states(place, caller, dtype):
    """Only the second, third and last requests have both a length and a slot, and are not padding."""
    call = Call(Draw(0, place.device), "prefill", [70, 150, 100, 64, 70, 1], dim=32, dtype=dtype)
    call.pool = torch.cat([call.pool, call.pool])
    counts, slots = [64, 128, 37, 0, 64, 1], [8, 9, 10, 11, -1, 12]
    tracks = {"track_lens": ints(counts, place.device), "track_state_indices": ints(slots, place.device).long()}
    out, pool, _ = call.run(caller, **tracks)
    for b in (1, 2, 5):
        own = (x[call.starts[b] :][: counts[b]] for x in call.qkv)
        _, states = reference.recur(*own, call.decay, call.pool[call.slots[b]], 0.2, None)
        oracle.check_state(*reference.arrays(pool[slots[b]], states[-1]))
        pool[slots[b]] = call.pool[slots[b]]
    call.check(out, pool, None, 0.2)


@pytest.mark.parametrize("caller", [by_keyword, through_sglang])
@pytest.mark.parametrize("mode", MODES[1:])
def test_float32_as_the_bailing_models_pass_it(place, caller, mode):
    call = Call(Draw(0, place.device), mode, [1] * 3 if mode == "decode" else [4] * 3, dim=32, dtype=FP32)
    call.check(*call.run(caller, track_lens=None, track_state_indices=None), 0.2)


def test_a_scale_in_the_place_of_track_lens_is_refused():
    call = Call(Draw(0, "cpu"), "decode", [1, 1])
    with pytest.raises(TypeError, match="pass softmax_scale by keyword"):
        call.run(lambda *arguments: seg_la_fwd(*arguments, 0.2))


def test_as_many_tokens_as_heads_are_padded_without_the_decay(place, deterministic_algorithms):
    call = Call(Draw(0, place.device), "prefill", [2, 1], heads=3, dim=32)
    deterministic_algorithms(True)  # then even the first sizes are padded
    with configure(bucketing=True):
        call.check(*call.run(seg_la_fwd))


def test_a_16_bit_pool_is_rounded_once(place):
    call = Call(Draw(0, place.device), "prefill", [70, 1], dim=32)
    call.pool = call.pool.bfloat16()
    out, pool, _ = call.run(seg_la_fwd)
    call.pool = call.pool.float()
    wanted, exact_pool, _ = call.run(seg_la_fwd)
    assert_equal((out, pool), (wanted, exact_pool.bfloat16()))


def test_a_decode_needs_only_its_slots(place):
    call = Call(Draw(0, place.device), "decode", [1, 1])
    call.meta = SegLaMeta(2, 1, None, call.meta.s_offsets, None, None)
    call.check(*call.run(seg_la_fwd))


@pytest.mark.gpu("direct")
@pytest.mark.parametrize("mode", MODES)
def test_it_matches_the_original_kernel(place, mode):
    original = pytest.importorskip("seg_la")
    lengths = {"prefill": [5, 100, 1, 64, 333], "decode": [1] * 5, "chain": [4] * 5, "tree": [11] * 5}[mode]
    call = Call(Draw(0, "cuda"), mode, lengths, heads=8)
    if mode == "prefill":  # the original reads no slot for these, and takes what its registers hold
        call.meta.s_scales[3] = 0
    ours, theirs = (call.run(function) for function in (seg_la_fwd, original.seg_la_fwd))
    assert_close(ours[0][lengths[0] :], theirs[0][lengths[0] :])  # it leaves padding unwritten
    for got, want in zip(ours[1:], theirs[1:], strict=True):
        if want is not None:  # its products round float32 to 10 bits
            torch.testing.assert_close(got, want, rtol=0, atol=2**-9 * want.abs().max().item())


@pytest.mark.gpu("direct")
@pytest.mark.parametrize(("mode", "dtype"), [*((mode, BF16) for mode in MODES), ("decode", FP32), ("chain", FP32)])
def test_a_graph_replays(place, mode, dtype):
    call = Call(Draw(0, "cuda"), mode, [1] * 3 if mode == "decode" else [4] * 3, dtype=dtype)
    pool, caches = clone((call.pool, call.caches))
    graph, out = captured(lambda: seg_la_fwd(*call.qkv, pool, call.decay, call.meta, caches, call.rows))
    pool.copy_(call.pool.normal_())
    graph.replay()
    call.check(out, pool, caches)
