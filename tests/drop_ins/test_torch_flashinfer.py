"""FlashInfer's cuDNN entry points, against the oracle."""

import itertools
import math

import pytest

torch = pytest.importorskip("torch")

from tests.support import torch_oracle as reference
from tests.support.sweeps import Draw, captured, seeds
from tests.support.tensors import BF16, assert_equal, ints, normal
from tests.support.torch_oracle import exact
from torch_bridge.compat import flashinfer

FP8 = torch.float8_e4m3fn


class Call:
    """With "gaps", each tensor has its requests at places of its own, and NaN between them."""

    def __init__(self, draw, q_lens, *, dtype, paged, places, in_tokens=False):
        self.draw, self.q_lens, self.in_tokens, self.places, self.dtype = draw, q_lens, in_tokens, places, dtype
        (self.heads, kv_heads), dim = draw("heads", (4, 4), (8, 2)), draw("dim", 128, 192)
        self.kv_lens = draw.lengths(len(q_lens), draw("keys", 40, 300))
        self.qs, self.ks, self.vs = (
            [draw.normal(length, heads, width, dtype=dtype) for length in lengths]
            for lengths, heads, width in (
                (q_lens, self.heads, dim),
                (self.kv_lens, kv_heads, dim),
                (self.kv_lens, kv_heads, 128),
            )
        )
        self.keywords = {"max_sequence_kv": max(self.kv_lens)}
        self.keywords["actual_seq_lens_kv"] = self.lengths(self.kv_lens)
        self.q, self.q_starts = self.ragged("q", self.qs)
        self.out_starts = self.starts("o", q_lens, self.heads * 128)
        if paged:
            size = draw("page size", 8, 64)
            (k, self.keywords["block_tables"]), (v, _) = (draw.pages(x, size) for x in (self.ks, self.vs))
            self.k, self.v = (
                x.transpose(1, 2) if draw("strided", False, True) else x.transpose(1, 2).contiguous() for x in (k, v)
            )
        else:
            self.k, self.v = self.ragged("k", self.ks)[0], self.ragged("v", self.vs)[0]
        self.options = {"scale": draw("scale", dim**-0.5, 0.05), "window": (draw("window_left", -1, -1, 17), -1)}
        self.options["sinks"] = draw("sinks", None, None, draw.uniform(self.heads, high=3))
        self.keywords |= {"window_left": self.options["window"][0], "sinks": self.options["sinks"]}

    def lengths(self, values):
        return ints(values, self.draw("lengths on", self.draw.device, "cpu")).view(-1, 1, 1, 1)

    def starts(self, name, lengths, stride):
        gaps = [self.draw.random.randrange(3) * (self.places == "gaps") for _ in lengths]
        starts = [
            a - b for a, b in zip(itertools.accumulate(map(sum, zip(gaps, lengths, strict=True))), lengths, strict=True)
        ]
        if self.places:
            offsets = torch.tensor([*starts, starts[-1] + lengths[-1]]) * (1 if self.in_tokens else stride)
            kind = self.draw("offsets", torch.int32, torch.int32, torch.int64)
            self.keywords[f"batch_offsets_{name}"] = offsets.to(self.draw.device, kind)
        return starts

    def ragged(self, name, sequences):
        lengths, (_, heads, dim) = list(map(len, sequences)), sequences[0].shape
        more = self.draw("a slice of more heads", 0, 0, 2)
        rows = sum(lengths) + 2 * len(lengths) * (self.places == "gaps")
        x = torch.full((rows, heads + more, dim), torch.nan, device=self.draw.device)
        starts = self.starts(name, lengths, x.stride(0))
        for start, sequence in zip(starts, sequences, strict=True):
            x[start : start + len(sequence), more:] = sequence.float()
        return x.to(self.dtype)[:, more:], starts

    def check(self, out, lse, lse_starts, *, causal, base=2, factors=(1, 1, 1)):
        """`lse` is [rows, heads]."""
        rest, lse = out.clone(), None if lse is None else lse * math.log(base)
        for b, (start, length) in enumerate(zip(self.out_starts, self.q_lens, strict=True)):
            qkv = [
                x[b] if factors == (1, 1, 1) else exact(x[b]) * f
                for x, f in zip((self.qs, self.ks, self.vs), factors, strict=True)
            ]
            own = None if lse is None else lse[lse_starts[b] :][:length]
            dtype = BF16 if self.dtype == FP8 else self.dtype
            reference.check_attention(out[start : start + length], *qkv, own, dtype, causal=causal, **self.options)
            rest[start : start + length] = 0
            if own is not None:
                own.fill_(-torch.inf)
        assert not rest.any() and (lse is None or lse.isneginf().all())


@pytest.mark.parametrize("seed", seeds(4, 8, 40))
def test_prefill(place, seed):
    draw, device = Draw(seed, place.device), place.device
    q_lens, units = draw.lengths(4, longest := draw("queries", 5, 150)), draw("units", "elements", "elements", "tokens")
    dtype, places = draw("dtype", BF16, torch.float16, BF16, FP8), draw("places", None, "tight", "gaps")
    call = Call(draw, q_lens, dtype=dtype, paged=draw("paged", False, True), places=places, in_tokens=units == "tokens")
    keywords = call.keywords | {"max_token_per_sequence": longest, "actual_seq_lens_q": call.lengths(q_lens)}
    keywords |= {"causal": draw("causal", False, True), "batch_offsets_units": units}
    if places == "tight" and units == "tokens":  # they imply the lengths
        keywords |= {"actual_seq_lens_q": None} | ({} if "block_tables" in keywords else {"actual_seq_lens_kv": None})
    factors = (0.8, 1.3, 0.6) if dtype == FP8 or draw("scales", False, False, False, True) else (1, 1, 1)
    if factors != (1, 1, 1):
        as_tensor = draw("scales as tensors", False, True)
        scales = [torch.full((1, 1, 1, 1), x, device=device) if as_tensor else x for x in factors]
        keywords |= dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    keywords["o_data_type"] = out_type = BF16 if dtype == FP8 else dtype
    form, base = draw("lse", None, "padded", "packed", "at offsets"), draw("lse_base", "log2", "ln")
    shape = (len(call.q), call.heads) if form == "packed" else (4, longest + 8 * (form == "at offsets"), call.heads)
    starts = call.q_starts if form == "packed" else [b * longest for b in range(4)]
    if form == "at offsets":
        call.places, keywords["max_token_per_sequence"] = places or "tight", shape[1]
        starts = call.starts("stats", q_lens, call.heads)
        keywords["batch_offsets_stats"] = call.keywords["batch_offsets_stats"]
    buffers = draw("buffers", False, True)
    if buffers:
        keywords["out"] = torch.full((len(call.q), call.heads, 128), torch.nan, dtype=out_type, device=device)
    if buffers and form:
        keywords["lse"] = torch.full(shape, torch.nan, device=device)
    elif form and form != "packed":
        keywords["backend"] = "cubin"
    with draw.sometimes_padded():
        out, lse = flashinfer.cudnn_batch_prefill_with_kv_cache(
            call.q, call.k, call.v, call.options["scale"], None, **keywords, return_lse=bool(form), lse_base=base
        )
    assert out is keywords.get("out", out) and lse is keywords.get("lse", lse) and out.dtype == out_type
    assert lse.shape == shape and lse.is_contiguous() if form else lse is None
    rows = lse.flatten(0, -2) if form else None
    call.check(out, rows, starts, causal=keywords["causal"], base=2 if base == "log2" else math.e, factors=factors)


@pytest.mark.parametrize("seed", seeds(3, 4, 16))
def test_decode(place, seed):
    draw = Draw(seed, place.device)
    steps, form = draw("q_len_per_req", 1, 3), draw("form", "paged", "paged", "paged with offsets", "ragged")
    places = None if form == "paged" else draw("places", "tight", "gaps")
    call = Call(draw, [steps] * 5, dtype=draw("dtype", BF16, torch.float16), paged=form != "ragged", places=places)
    keywords = call.keywords | {"q_len_per_req": steps, "return_lse": draw("return_lse", False, True)}
    if draw("offsets without their end", False, True):
        keywords |= {name: x[:-1] for name, x in keywords.items() if name.startswith("batch_offsets")}
    if draw("buffers", False, True):
        keywords["out"] = torch.full((*call.q.shape[:2], 128), torch.nan, dtype=call.dtype, device=place.device)
        keywords["lse"] = torch.full(call.q.shape[:2], torch.nan, device=place.device)
    with draw.sometimes_padded():
        made = flashinfer.cudnn_batch_decode_with_kv_cache(
            call.q, call.k, call.v, call.options["scale"], None, **keywords
        )
    out, lse = made if keywords["return_lse"] else (made, keywords.get("lse"))
    assert out is keywords.get("out", out) and lse is keywords.get("lse", lse)
    call.check(out, lse, call.q_starts, causal=True)


def test_a_repeated_call_notices_what_has_changed(place):
    q, k, v, out = (normal(9, 2, 32, device=place.device) for _ in range(4))
    lengths = [ints(x, place.device) for x in ([4, 5], [6, 3])]

    def run(q, k, v, kv_lens=lengths[0], rows=6, workspace=None, **keywords):
        keywords |= {"actual_seq_lens_q": lengths[0], "actual_seq_lens_kv": kv_lens, "causal": False}
        keywords |= {"max_token_per_sequence": rows, "max_sequence_kv": 6, "return_lse": True, "lse_base": "ln"}
        keywords |= {"backend": "cubin"}
        got, lse = flashinfer.cudnn_batch_prefill_with_kv_cache(q, k, v, 0.2, workspace, **keywords)
        assert got is keywords.get("out", got) and lse.shape == (2, rows, 2)
        reference.check_attention(got[4:], q[4:], k[kv_lens[0] :], v[kv_lens[0] :], lse[1, :5], scale=0.2)

    for _ in range(2):
        for arguments in ((q, q, q), (k, k, k), (q, k, v), (v, q, k), (q, k, v, lengths[1])):
            run(*arguments)
        for buffer in (out, out.clone()):
            run(q, k, v, out=buffer, workspace=lengths[1])
        for rows in (6, 7):
            run(q, k, v, rows=torch.tensor(rows))
            run(q, k, v, rows=(size := torch.tensor(rows)), workspace=size)


@pytest.mark.parametrize("given", [(), ("out",), ("out", "lse")], ids=str)
def test_a_repeated_decode_of_several_steps_has_its_own_results(place, given):
    lengths, table = ints([16, 9], place.device), ints([[0], [1]], place.device)
    keywords = {"max_sequence_kv": 16, "actual_seq_lens_kv": lengths, "block_tables": table, "q_len_per_req": 3}
    for _ in range(3):
        q, k, v = normal(6, 2, 32, device=place.device), *(normal(2, 2, 16, 32, device=place.device) for _ in "kv")
        buffers = {"out": torch.empty_like(q), "lse": torch.empty(6, 2, device=place.device)}
        buffers = {name: buffers[name] for name in given}
        out, lse = flashinfer.cudnn_batch_decode_with_kv_cache(
            q, k, v, 0.2, None, **keywords, **buffers, return_lse=True
        )
        assert out is buffers.get("out", out) and lse is buffers.get("lse", lse)
        keys, values = (x[1, :, :9].transpose(0, 1) for x in (k, v))
        reference.check_attention(out[3:], q[3:], keys, values, lse[3:] * math.log(2), scale=0.2, causal=True)


def test_a_repeated_prefill_fills_its_own_lse_at_offsets(place):
    lengths, places = ints([4, 5], place.device), ints([0, 7, 12], place.device)
    keywords = {"max_token_per_sequence": 6, "max_sequence_kv": 6, "causal": True, "return_lse": True, "lse_base": "ln"}
    keywords |= {"actual_seq_lens_q": lengths, "actual_seq_lens_kv": lengths, "batch_offsets_stats": places * 2}
    for _ in range(3):
        q, buffer = normal(9, 2, 32, device=place.device), torch.empty(2, 6, 2, device=place.device)
        out, lse = flashinfer.cudnn_batch_prefill_with_kv_cache(q, q, q, 0.2, None, **keywords, lse=buffer)
        assert lse is buffer
        reference.check_attention(out[4:], q[4:], q[4:], q[4:], lse[1, 1:], scale=0.2, causal=True)


def test_paged_prefill_takes_its_lengths_from_offsets_and_packs_its_lse(place):
    q, k, v = normal(9, 2, 32, device=place.device), *(normal(2, 2, 16, 32, device=place.device) for _ in "kv")
    keywords = {"max_token_per_sequence": 6, "max_sequence_kv": 16, "causal": True, "return_lse": True}
    keywords |= {"batch_offsets_q": ints([0, 4, 9], place.device), "batch_offsets_k": ints([0, 16, 27], place.device)}
    keywords |= {"batch_offsets_units": "tokens", "block_tables": ints([[0], [1]], place.device)}
    out, lse = flashinfer.cudnn_batch_prefill_with_kv_cache(q, k, v, 0.2, None, **keywords)
    assert lse.shape == (9, 2)
    keys, values = (x[1, :, :11].transpose(0, 1) for x in (k, v))
    reference.check_attention(out[4:], q[4:], keys, values, lse[4:] * math.log(2), scale=0.2, causal=True)


def test_fp8_inputs_give_an_fp8_output_by_default(place):
    q, lengths = normal(9, 2, 32, device=place.device).to(FP8), ints([9], place.device)
    keywords = {"max_token_per_sequence": 9, "max_sequence_kv": 9, "causal": True, "return_lse": False}
    keywords |= {"actual_seq_lens_q": lengths, "actual_seq_lens_kv": lengths}
    narrow, wide = (
        flashinfer.cudnn_batch_prefill_with_kv_cache(q, q, q, 0.2, None, **keywords, o_data_type=dtype)[0]
        for dtype in (None, torch.float32)
    )
    assert narrow.dtype == FP8
    assert_equal(narrow.float(), wide.to(FP8).float())


@pytest.mark.gpu("direct")
def test_offsets_past_32_bits(place):
    k = torch.full((2**21 + 8, 8, 128), torch.nan, dtype=BF16, device="cuda")
    q, k[-5:], lengths = normal(5, 8, 128, device="cuda"), normal(5, 8, 128, device="cuda"), ints([5], "cuda")
    keywords = {"max_token_per_sequence": 5, "max_sequence_kv": 5, "causal": True, "return_lse": False}
    keywords |= {"actual_seq_lens_q": lengths, "batch_offsets_k": torch.tensor([len(k) - 5, len(k)]).cuda() * 1024}
    out, _ = flashinfer.cudnn_batch_prefill_with_kv_cache(q, k, k, 0.1, None, **keywords)
    reference.check_attention(out, q, k[-5:], k[-5:], scale=0.1, causal=True)


@pytest.mark.gpu("direct")
@pytest.mark.parametrize("function", ["paged", "ragged", "decode"])
def test_a_graph_replays_with_new_lengths(place, function):
    def arguments(seed):
        """The same shapes for any seed."""
        torch.manual_seed(seed)
        q_lens, kv_lens = ints([7, 30, 1, 90])[torch.randperm(4)], ints([40, 200, 90, 182])[torch.randperm(4)]
        made = {"q": normal(4 if function == "decode" else 128, 8, 192), "actual_seq_lens_kv": kv_lens.view(4, 1, 1, 1)}
        rows = (512, 2) if function == "ragged" else (64, 2, 16)
        made |= {"k_cache": normal(*rows, 192), "v_cache": normal(*rows, 128)}
        ends = {"k": (kv_lens, 2 * 192), "v": (kv_lens, 2 * 128)} if function == "ragged" else {}
        made |= {} if ends else {"block_tables": torch.randperm(64).int().view(4, 16)}
        if function != "decode":
            made["actual_seq_lens_q"], ends = (
                q_lens.view(4, 1, 1, 1),
                ends | {"q": (q_lens, 8 * 192), "o": (q_lens, 8 * 128)},
            )
        for name, (lengths, stride) in ends.items():
            made[f"batch_offsets_{name}"] = ints([0, *lengths.cumsum(0) * stride])
        return {name: x.cuda() for name, x in made.items()}

    def run(tensors):
        options = {"scale": 0.1, "workspace_buffer": None, "max_sequence_kv": 256, "is_cuda_graph_compatible": True}
        if function == "decode":
            return flashinfer.decode.cudnn_batch_decode_with_kv_cache(**tensors, **options, return_lse=True)
        options |= {"max_token_per_sequence": 90, "causal": True, "return_lse": True}
        return flashinfer.prefill.cudnn_batch_prefill_with_kv_cache(**tensors, **options)

    tensors = arguments(0)
    graph, got = captured(lambda: run(tensors))
    for seed in (1, 2):
        for name, x in arguments(seed).items():
            tensors[name].copy_(x)
        graph.replay()
        assert_equal(got, run(arguments(seed)))
