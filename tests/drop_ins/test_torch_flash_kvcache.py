"""`flash_attn_with_kvcache` and `fwd_kvcache`, against the oracle."""

import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from tests.support import torch_oracle as reference
from tests.support.sweeps import Draw, captured, on_xla, rows_of, seeds
from tests.support.tensors import BF16, assert_close, assert_equal, clone, ints, normal
from torch_bridge.compat import flash_attn


@pytest.mark.parametrize("seed", seeds(5, 10, 50))
def test_the_output_and_the_cache(place, seed):
    draw, device = Draw(seed, place.device), place.device
    dtype, dim = draw("dtype", torch.float16, BF16), draw("dim", 32, 59, 64, 80, 128)
    (heads, kv_heads), queries = draw("heads", (4, 4), (6, 2), (8, 1)), draw("queries", 1, 3, 20)
    new, room = draw("new", 0, queries, queries, 2), draw("room", 37, 339, 1024)
    form, given = draw("form", "plain", "indexed", "paged"), draw("cache_seqlens", "each", "each", "each", "one", None)
    ends = draw.lengths(3, room - max(new, queries)) if given == "each" else [room - max(new, queries)] * 3
    given, ends = ("one", ends) if new and not given else (given, ends if given else [room] * 3)
    starts = [draw.random.randint(0, end) for end in ends] if draw("leftpad", False, True) else None
    size, histories = draw("block size", 16, 256) if form == "paged" else room, []
    if form == "paged" and not given:
        ends = [room + -room % size] * 3
    for _ in "kv":
        sequences = [draw.normal(end, kv_heads, dim, dtype=dtype) for end in ends]
        for sequence, start in zip(sequences, starts or [0] * 3, strict=True):
            sequence[:start] = torch.nan
        pages, table = draw.pages(sequences, size, room - max(ends) if given else 0)
        histories.append(pages[table[:, 0].long()] if form == "plain" else pages)
    table = ints([[0], [1], [2]], device) if form == "plain" else table
    caches = (
        torch.stack(histories, 2).unbind(2) if draw("halves of one tensor", False, True) and dim != 59 else histories
    )
    before, q = clone(list(caches)), draw.normal(3, queries, heads, dim, dtype=dtype)
    k, v = (draw.normal(3, new, kv_heads, dim, dtype=dtype) if new else None for _ in "kv")
    pairs, interleaved = draw("pairs", 0, 8, dim // 2) * bool(new), draw("interleaved", False, True)
    tables = [f(draw.uniform(room, pairs, high=6.3)).to(dtype) if pairs else None for f in (torch.cos, torch.sin)]
    options = {"causal": draw("causal", False, True), "softcap": draw("softcap", 0.0, 0.0, 2.0)}
    options |= {"window": draw("window", (-1, -1), (-1, -1), (30, 1)), "scale": draw("scale", dim**-0.5, 0.25)}
    slopes, splits = draw("alibi", None, draw.uniform(3, heads, high=0.3)), draw("num_splits", 0, 1, 5)
    arguments = q, *caches, k, v
    lengths = {"each": ints(ends, device), "one": ends[0], None: None}[given]
    places = (
        table[:, 0] if form == "indexed" else None,
        starts and ints(starts, device),
        table if form == "paged" else None,
    )
    scale, causal, window, softcap = map(options.get, ("scale", "causal", "window", "softcap"))
    with on_xla(place, dim == 59), draw.sometimes_padded():
        if (way := draw("way", "public", "with the LSE", "backend")) == "backend":
            last = scale, causal, *window, softcap, interleaved, splits
            out, lse = flash_attn.fwd_kvcache(*arguments, lengths, *tables, *places, slopes, buffer := q * 0, *last)
            assert out is buffer
        else:
            last = scale, causal, window, softcap, interleaved, slopes, splits, way != "public"
            made = flash_attn.flash_attn_with_kvcache(*arguments, *tables, lengths, *places, *last)
            out, lse = (made, None) if way == "public" else made

    assert lse is None or (lse.shape == (3, heads, queries) and lse.is_contiguous() and not lse.isneginf().any())
    after, before = ([x.flatten(0, 1).cpu() for x in pair] for pair in (caches, before))
    for b, end in enumerate(ends):
        rows, own = rows_of(table[b], size)[: end + new], q[b]
        if new:
            want = reference.rotate(k[b], *tables, end + torch.arange(new), interleaved) if pairs else k[b]
            reference.check_rounded(after[0][rows[end:]], reference.exact(want))
            before[0][rows[end:]], before[1][rows[end:]] = after[0][rows[end:]], v[b].cpu()
        if pairs:
            positions = end + torch.arange(queries) * (causal or window != (-1, -1))
            own = reference.rotate(own, *tables, positions, interleaved)
        keys, values = (x[rows[starts[b] if starts else 0 :]] for x in before)
        own_lse = None if lse is None else lse[b].T.nan_to_num(torch.nan, -torch.inf)
        own_slopes = None if slopes is None else slopes[b]
        reference.check_attention(out[b], own, keys, values, own_lse, dtype, slopes=own_slopes, **options)
    assert_equal(after, before)


def test_it_records_no_gradient_and_reading_leaves_the_version_alone(place):
    q, k, v = (normal(2, 1, 2, 32, device=place.device).requires_grad_() for _ in "qkv")
    caches = [normal(2, 64, 2, 32, device=place.device) for _ in "kv"]
    assert not flash_attn.flash_attn_with_kvcache(q, *caches, cache_seqlens=5).requires_grad
    assert [x._version for x in caches] == [0, 0]
    for end in (5, 5, 6):  # the second call takes the shortcut
        assert not flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=end).requires_grad
        assert_equal([x[:, end] for x in caches], [k[:, 0], v[:, 0]])
    assert all(x._version and not x.requires_grad for x in caches)


def test_it_compiles(place):
    q, k, v = (normal(2, 1, 2, 32, device=place.device) for _ in "qkv")
    caches, lengths = [normal(2, 64, 2, 32, device=place.device) for _ in "kv"], ints([5, 9], place.device)

    def step(k_cache, v_cache):
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths), k_cache, v_cache

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager" if place.device == "cpu" else "inductor")
    assert_equal(compiled(*clone(caches)), step(*caches))


@pytest.mark.gpu("direct")
def test_a_graph_replays_as_lengths_grow_and_no_cache_is_copied(place):
    caches, (q, k, v) = normal(2, 4, 20_001, 2, 128, device="cuda"), normal(3, 4, 1, 2, 128, device="cuda")
    lengths, tables = ints([0, 7, 300, 19_000], "cuda"), torch_bridge.rotary_tables(20_001, 64, device="cuda")

    def step(caches):
        return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, return_softmax_lse=True)

    step(copies := caches.clone())
    torch.cuda.reset_peak_memory_stats()
    graph, got = captured(lambda: step(caches))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < caches[0].nbytes / 4
    for _ in range(3):
        lengths += 1
        k.normal_()
        graph.replay()
        assert_close((got, caches), (step(copies), copies))


@pytest.mark.gpu
def test_a_request_whose_cache_is_full_gets_nan(place):
    q, keys, values = (normal(2, length, 2, 16, device=place.device) for length in (1, 8, 8))
    before = keys.clone()
    out = flash_attn.flash_attn_with_kvcache(q, keys, values, q, q, cache_seqlens=ints([8, 7], place.device))
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert_equal((keys[0], keys[1, 7]), (before[0], q[1, 0]))
