"""A direct launch serves many sizes with one program, and gives at each the bits of a program for that size alone."""

import gc
import itertools
import os
import random
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from jattn._launches import building, machine_code
from tests import ROOT
from tests.support.sweeps import captured
from tests.support.tensors import FP32, assert_equal, clone, ints, normal
from torch_bridge import PagedKVCache, configure, precompile
from torch_bridge._ops import resident
from torch_bridge._routes import direct

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::jattn.FallbackWarning")]


def floats(*shape, dtype=torch.bfloat16):
    return normal(*shape, dtype=dtype, device="cuda")


def fractions(*shape):
    return torch.rand(shape, device="cuda")


def offsets(draw, requests, tokens):
    """Most requests are decodes, and two rows belong to none."""
    lengths = [1] * requests
    for _ in range(3):
        lengths[draw.randrange(requests)] += draw.randint(0, max(tokens - 2 - sum(lengths), 0))
    return ints([0, *itertools.accumulate(lengths)], "cuda")


def pages(draw, cu_seqlens, width, page=16):
    """The table is the corner of a larger one, as engines keep it."""
    lengths = cu_seqlens.diff().tolist()
    width = max(width, -(-max(lengths) // page))
    table = torch.randperm(len(lengths) * (width + 3), device="cuda", dtype=torch.int32).view(len(lengths), -1)
    kv_lens = ints([draw.randint(length, width * page) for length in lengths], "cuda")
    return table.numel(), table[:, :width], kv_lens


def with_gradients(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    out = function(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    return out, *torch.autograd.grad(out, inputs, torch.randn_like(out))


def dense(draw, requests, tokens, keys):
    """Its tensors have the heads first, as in transformers."""
    q, k, v = (floats(requests, *x, 64).transpose(1, 2) for x in ((8, tokens), (2, keys), (2, keys)))
    return torch_bridge.attention(q, k, v, causal=True, return_lse=True)


def static_cache(draw, requests, tokens, keys):
    k, v = floats(2, requests, 2, keys + 40, 128)[..., 8 : 8 + keys, :].transpose(2, 3)
    return torch_bridge.attention(floats(requests, 1, 8, 128), k, v)


def biased(draw, requests, tokens, keys):
    def attend(q, k, v, bias):
        return torch_bridge.attention(q, k, v, bias=bias, deterministic=True)

    k, v = (floats(requests, keys, 2, 64) for _ in "kv")
    return with_gradients(attend, floats(requests, tokens, 4, 64), k, v, floats(1, 4, tokens, keys))


def masked(draw, requests, tokens, keys):
    ids = torch.randint(3, (requests, tokens), device="cuda", dtype=torch.int32).sort().values
    q, k, v = floats(requests, tokens, 3, 2, 64).unbind(2)
    return torch_bridge.attention(q, k, v, mask=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i + 9))


def packed(draw, requests, tokens, keys):
    cu_seqlens = offsets(draw, requests, tokens)

    def attend(qkv):
        q, k, v = qkv.split([8, 2, 2], 1)
        return torch_bridge.varlen_attention(q, k, v, cu_seqlens, cu_seqlens, causal=True, deterministic=True)

    return with_gradients(attend, floats(max(tokens, requests), 12, 128))


def mixed_step(draw, requests, tokens, keys, dtype=torch.bfloat16):
    cu_seqlens = offsets(draw, requests, tokens)
    count, table, kv_lens = pages(draw, cu_seqlens, keys // 16)
    cache = PagedKVCache(*floats(count, 2, 16, 2, 128).to(dtype).unbind(1))
    qkv = floats(max(tokens, requests), 12, 128)
    tables = dict(zip(("cos", "sin"), torch_bridge.rotary_tables(tokens + keys + 32, 128, device="cuda"), strict=True))
    out, _ = torch_bridge.append_attention(qkv, cache, table, kv_lens, cu_seqlens=cu_seqlens, **tables)
    return out, cache.k.float(), cache.v.float()


def quantised_step(*sizes):
    return mixed_step(*sizes, dtype=torch.float8_e4m3fn)


def decode(draw, requests, tokens, keys):
    count, table, kv_lens = pages(draw, torch.arange(requests + 1), keys // 16)
    cache = PagedKVCache(floats(count, 16, 2, 64), floats(count, 16, 2, 64))
    return torch_bridge.paged_attention(floats(requests, 1, 8, 64), cache, table.contiguous(), kv_lens)


def latent(draw, requests, tokens, keys):
    cu_seqlens = offsets(draw, requests, tokens)
    count, table, kv_lens = pages(draw, cu_seqlens, keys // 64, 64)
    q_latent, q_rope = (floats(max(tokens, requests), 16, dim) for dim in (512, 64))
    cache = torch_bridge.LatentCache(floats(count, 64, 576))
    return torch_bridge.mla_attention(q_latent, q_rope, cache, table, kv_lens, scale=0.05, cu_seqlens_q=cu_seqlens)


def sparse(draw, requests, tokens, keys):
    cu_seqlens = offsets(draw, requests, tokens)
    count, table, kv_lens = pages(draw, cu_seqlens, keys // 64, 64)
    rows = max(tokens, requests)
    latents, index_keys = (torch_bridge.LatentCache(floats(count, 64, dim), rope_dim=0) for dim in (512, 128))
    torch_bridge.append_latents(index_keys, floats(rows, 128), table, kv_lens, cu_seqlens=cu_seqlens)
    scored = floats(rows, 32, 128), index_keys.kv, floats(rows, 32), 48
    ends = torch.randint(keys // 64 * 64, (rows,), device="cuda")
    indices = torch_bridge.select_keys(*scored, ends=ends, page_table=table, cu_seqlens_q=cu_seqlens)
    options = {"scale": 0.05, "cu_seqlens_q": cu_seqlens, "indices": indices}
    return indices, torch_bridge.mla_attention(floats(rows, 16, 512), None, latents, table, kv_lens, **options)


def indexer(draw, requests, tokens, keys):
    """These are few rows on so many keys that the top-k cuts them into parts."""
    ends = torch.randint(40 * keys, (requests, 1), device="cuda")
    scored = floats(requests, 1, 8, 64), floats(requests, 40 * keys, 64), floats(requests, 1, 8)
    return [torch_bridge.select_keys(*scored, 300, ends=ends)]


def wide(draw, requests, tokens, keys):
    q, k, v = (floats(requests, *x, 512).transpose(1, 2) for x in ((4, tokens), (1, keys), (1, keys)))
    chosen = torch_bridge.select_keys(q[..., :64], k[:, :, 0, :64], q[..., 0], 16, ends=keys)
    return torch_bridge.attention(q, k, v, causal=True), chosen


def hybrid_step(draw, requests, tokens, keys):
    rows = max(4 * tokens, requests)
    places = {"slots": torch.randperm(requests, device="cuda").int(), "cu_seqlens": offsets(draw, requests, rows)}
    x, windows = torch_bridge.segmented_causal_conv(
        floats(rows, 768), floats(768, 4), floats(requests + 1, 3, 768), **places
    )
    q, k, v = x.view(rows, 6, 128).split(2, 1)
    pool = floats(requests + 1, 2, 128, 128, dtype=FP32)
    gates = {"decay": fractions(rows, 2), "beta": fractions(rows, 2), "normalize": True}
    return windows, torch_bridge.segmented_linear_attention(q, k, v, pool=pool, **gates, **places)


def linear(draw, requests, tokens, keys):
    return with_gradients(torch_bridge.linear_attention, *floats(3, requests, tokens, 2, 64), fractions(2))


def gated(draw, requests, tokens, keys):
    def attend(x, taps, decay, beta):
        q, k, v = torch_bridge.causal_conv(x, taps)[0].unflatten(2, (6, 64)).split(2, 2)
        return torch_bridge.linear_attention(q, k, v, decay, beta=beta, normalize=True)

    return with_gradients(attend, floats(requests, tokens, 384), floats(384, 4), *fractions(2, requests, tokens, 2))


# The first sizes are compiled, so that those after them meet programs that were traced for others.
SMALL = [(3, 70, 90), (2, 33, 301), (5, 257, 1500), (4, 129, 2700), (2, 40, 5003)]
LARGE = [(3, 70, 90), (41, 1999, 700), (7, 300, 9000), (2, 30, 2500), (3, 50, 4100), (300, 900, 600), (350, 700, 90)]
SIZES = dict.fromkeys([dense, static_cache, biased, masked, linear, gated, indexer, wide], SMALL)
SIZES |= dict.fromkeys([packed, mixed_step, quantised_step, decode, latent, sparse, hybrid_step], LARGE)


def run(case, sizes, **settings):
    torch.manual_seed(0)
    with configure(**settings):
        return clone(case(random.Random(0), *sizes))


@pytest.fixture
def built(monkeypatch, tmp_path):
    """Lists the programs that are built from now on, with nothing in memory or in the store."""
    programs, start = [], building.start
    monkeypatch.setenv("JATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building, "start", lambda *given: programs.append(start(*given)) or programs[-1])
    resident.get.cache_clear()
    return programs


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("case", SIZES, ids=lambda case: case.__name__)
def test_a_size_gets_the_bits_of_its_own_program(case, half, deterministic_algorithms):
    """In torch's deterministic mode, fresh memory holds NaN."""
    deterministic_algorithms(True)
    first, *later = SIZES[case]
    run(case, first)
    for sizes in later[half::2]:
        assert_equal(run(case, sizes), run(case, sizes, bucketing=False))


def test_growing_keys_are_neither_compiled_nor_copied(built):
    q, keys = floats(1, 1, 8, 64), floats(1, 2, 2, 64)
    for _ in range(300):
        keys = torch.cat([keys, floats(1, 2, 1, 64)], 2)
        with configure(strict=True):
            out = torch_bridge.attention(q, keys.transpose(1, 2), keys.transpose(1, 2))
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2).float(), keys.float(), keys.float(), enable_gqa=True
        )
        torch.testing.assert_close(out.float(), expected.transpose(1, 2), atol=2e-2, rtol=0)
    assert len(built) == 1


def test_the_layers_of_a_pool_share_their_programs(built):
    pools, x = torch.zeros(4, 12, 2, 64, 64, device="cuda"), floats(2, 1, 2, 64)
    for layer in range(12):
        torch_bridge.segmented_linear_attention(x, x, x * (layer + 1), 0.0, pools[:, layer], ints([3, 1], "cuda"))
        expected = x[0, 0, :, :, None].float() * (x * (layer + 1))[0, 0, :, None].float()
        torch.testing.assert_close(pools[3, layer], expected)
    assert len(built) == 2 and not pools[::2].any()


def test_after_precompile_no_step_compiles(built):
    cache = PagedKVCache(floats(64, 16, 2, 128), floats(64, 16, 2, 128))
    draw, q = random.Random(0), floats(8192, 8, 128)

    def step(requests, tokens, width):
        cu_seqlens = offsets(draw, requests, tokens)
        table = torch.zeros(requests, width, dtype=torch.int32, device="cuda")
        lengths = cu_seqlens.diff().clamp(max=16 * width)
        return torch_bridge.paged_attention(q[:tokens], cache, table, lengths, cu_seqlens_q=cu_seqlens)

    count = precompile(step, 3, 20, 5, max_tokens=8192, max_requests=256, max_table_width=2048, progress=False)
    assert count == len(built) <= 12
    for _ in range(1000):
        requests, more, width = (int((limit + 1) ** draw.random()) for limit in (256, 7937, 2048))
        step(requests, requests + more - 1, width)
    assert len(built) == count


def test_precompile_covers_a_backward_pass_and_views(built):
    def train(length):
        qkv = floats(2, length, 3, 2, 64).requires_grad_()
        torch_bridge.attention(*qkv.unbind(2), causal=True)[:, :, 0].sum().backward()

    count = precompile(train, 50, max_tokens=2048, progress=False)
    for length in (1, 2, 7, 64, 333, 1024):
        train(length)
    assert count == len(built)


def test_precompile_says_what_it_leaves_out():
    q = floats(1, 9, 2, 64)
    with pytest.warns(jattn.FallbackWarning, match="precompile has left out"):
        assert precompile(torch_bridge.attention, q, q, q, backend="xla", max_tokens=64) == 0


def test_a_graph_outlives_its_program(built):
    """A size that has never run can be captured, too."""
    q = floats(1, 100, 2, 64)
    expected = torch_bridge.attention(q, q, q, scale=0.3)
    graph, out = captured(lambda: torch_bridge.attention(q, q, q, scale=0.3))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch_bridge.attention(q[:, :77], q, q, scale=0.3)
    torch_bridge.attention(q, q, q, scale=0.4)
    resident.get.cache_clear()
    gc.collect()
    assert [len(modules) for _, modules in direct._unused].count(1) >= 1
    torch_bridge.attention(q, q, q, scale=0.4)
    assert not direct._unused and len(built) == 2
    graph.replay()
    assert_equal(out, expected)


def test_a_second_process_loads_what_the_first_has_compiled(tmp_path):
    program = """
import sys, torch, torch_bridge
v = torch.full((1, int(sys.argv[1]), 1, 8), 7, dtype=torch.bfloat16, device="cuda")
assert (torch_bridge.attention(v, v, v) == 7).all()
print(torch_bridge._tensors.private.jax_has_started())
"""
    environment = {name: x for name, x in os.environ.items() if name != "JATTN_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    outputs = [
        subprocess.check_output([sys.executable, "-c", program, n], cwd=ROOT, env=environment) for n in ("9", "50")
    ]
    assert outputs == [b"True\n", b"False\n"]
    assert len(list(tmp_path.glob("jattn/*/*/*.program"))) == 1


def test_an_executable_of_an_unknown_form_warns_and_goes_through_dlpack(monkeypatch, built):
    monkeypatch.setattr(machine_code, "_RIEGELI", b"something new")
    monkeypatch.setattr(machine_code, "_CUBIN", machine_code.re.compile(b"something new"))
    v = torch.full((1, 8, 1, 8), 7, dtype=torch.bfloat16, device="cuda")
    with pytest.warns(jattn.FallbackWarning, match="cannot launch kernels directly"):
        assert (torch_bridge.attention(v, v, v, scale=0.123) == 7).all()
