"""FlashAttention-3 and its forks, called as vLLM 0.36 and SGLang 1.0 call them."""

import itertools
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from tests import ROOT
from tests.support import torch_oracle as reference
from tests.support.tensors import FP32, assert_close, assert_equal, ints, normal
from torch_bridge.compat import flash_attn, flash_attn_3
from torch_bridge.compat.flash_attn_3 import sglang, vllm

FP8 = torch.float8_e4m3fn
OFFSETS, LENGTHS, TABLE = [0, 1, 21, 22], [40, 33, 5], [[5, 2, 7], [1, 8, 3], [6, 0, 0]]

VLLM = {
    "__init__.py": "",
    "vllm_flash_attn/__init__.py": "from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func",
    "vllm_flash_attn/flash_attn_interface.py": "flash_attn_varlen_func = None",
    "vllm_flash_attn/layers/rotary.py": "apply_rotary_emb = None",
}
IMPORTS = """
from torch_bridge.compat import flash_attn_3
flash_attn_3.install()
from flash_attn_interface import flash_attn_func, flash_attn_with_kvcache, get_scheduler_metadata
from sgl_fa3 import flash_attn_varlen_func, flash_attn_with_kvcache
from vllm.vllm_flash_attn import flash_attn_interface, flash_attn_varlen_func
from vllm.vllm_flash_attn.layers.rotary import apply_rotary_emb
assert flash_attn_varlen_func is flash_attn_3.vllm.flash_attn_varlen_func
assert [flash_attn_interface.is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]
"""


@pytest.mark.parametrize("before", ["", "import vllm.vllm_flash_attn"])
def test_the_names_that_callers_import(tmp_path, before):
    for name, source in VLLM.items():
        path = tmp_path / "vllm" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    program = f"import sys; sys.path.append({str(tmp_path)!r}); {before}{IMPORTS}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def requests(q, k, v):
    """Yields the rows of each request, and its exact q, k and v."""
    for (start, end), pages, length in zip(itertools.pairwise(OFFSETS), TABLE, LENGTHS, strict=True):
        own = (reference.exact(x)[pages].flatten(0, 1)[:length] for x in (k, v))
        yield slice(start, end), (reference.exact(q)[start:end], *own)


@pytest.mark.parametrize("descales", ["unused", "one", "by head", "by request"])
def test_a_step_of_vllm(place, descales):
    dtype = torch.bfloat16 if descales == "unused" else FP8
    q = normal(22, 4, 64, dtype=dtype, device=place.device)
    k, v = normal(9, 2, 16, 128, dtype=dtype, device=place.device).transpose(1, 2).split(64, -1)
    shape = {"by head": (2,), "by request": (3, 2)}.get(descales, ())
    scales = [(2.0 ** torch.randint(-2, 1, shape, device=place.device)).expand(3, 2) for _ in "qkv"]
    offsets, lengths, table = (ints(x, place.device) for x in (OFFSETS, LENGTHS, TABLE))
    sinks, buffer = normal(4, device=place.device), torch.zeros(30, 4, 64, dtype=torch.bfloat16, device=place.device)
    schedule = vllm.get_scheduler_metadata(3, 20, 40, 4, 2, 64, lengths, cu_seqlens_q=offsets, page_size=16)
    out, lse = vllm.flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=buffer[:22],
        cu_seqlens_q=offsets,
        max_seqlen_q=20,
        seqused_k=lengths,
        max_seqlen_k=40,
        softmax_scale=0.2,
        causal=True,
        window_size=[25, 0],
        block_table=table,
        softcap=0,
        return_softmax_lse=True,
        scheduler_metadata=schedule,
        fa_version=3,
        **dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True)),
        num_splits=32,
        s_aux=sinks,
    )
    assert out.data_ptr() == buffer.data_ptr() and not buffer[22:].any()
    for b, (rows, inputs) in enumerate(requests(q, k, v)):
        if dtype == FP8:
            factors = (s[b].cpu().repeat_interleave(x.shape[1] // 2) for x, s in zip(inputs, scales, strict=True))
            inputs = [x * factor[:, None] for x, factor in zip(inputs, factors, strict=True)]
        options = {"scale": 0.2, "causal": True, "window": (25, 0), "sinks": sinks}
        reference.check_attention(out[rows], *inputs, lse[:, rows].T, torch.bfloat16, **options)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_latent_attention_through_qv(place, engine):
    q, cache = normal(22, 4, 192, device=place.device), normal(9, 16, 1, 192, device=place.device)
    offsets, lengths, table = (ints(x, place.device) for x in (OFFSETS, LENGTHS, TABLE))
    inputs = q[..., 128:], cache[..., 128:], cache[..., :128]
    options = {"cu_seqlens_q": offsets, "max_seqlen_q": 20, "causal": True, "return_softmax_lse": True}
    if engine == "vllm":
        options |= {"q_v": q[..., :128], "max_seqlen_k": 40, "seqused_k": lengths, "block_table": table}
        out, lse = vllm.flash_attn_varlen_func(*inputs, fa_version=3, softmax_scale=192**-0.5, **options)
    else:
        options |= {"qv": q[..., :128], "cache_seqlens": lengths, "page_table": table, "cu_seqlens_k_new": offsets}
        out, lse, *_ = sglang.flash_attn_with_kvcache(*inputs, **options)
    for rows, own in requests(q, cache, inputs[2]):
        reference.check_attention(out[rows], *own, lse[:, rows].T, torch.bfloat16, causal=True)


@pytest.mark.parametrize("form", ["dense", "packed", "paged"])
def test_a_query_sees_only_its_chunk(place, form):
    q, k, v = (normal(2, length, 2, 64, device=place.device) for length in (20, 29, 29))
    options = {"causal": True, "attention_chunk": 16}
    if form == "dense":
        out = flash_attn_3.flash_attn_func(q, k, v, **options)
    elif form == "packed":
        offsets = ints([0, 20, 40], place.device), ints([0, 29, 58], place.device)
        out = flash_attn_3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 20, 29, **options)
    else:
        out = flash_attn_3.flash_attn_with_kvcache(q, k, v, **options)
    for got, q_b, k_b, v_b in zip(out.view(q.shape), q, k, v, strict=True):
        reference.check_attention(got[:7], q_b[:7], k_b[:16], v_b[:16], causal=True)
        reference.check_attention(got[7:], q_b[7:], k_b[16:], v_b[16:], causal=True)


def test_used_lengths_and_the_lse_of_a_row_without_keys(place):
    q, k, v = (normal(24, 2, 64, device=place.device) for _ in "qkv")
    offsets = ints([0, 10, 24], place.device)
    used = {"seqused_q": ints([7, 14], place.device), "seqused_k": ints([9, 0], place.device)}
    options = {"causal": True, "return_attn_probs": True}
    out, lse = flash_attn_3.flash_attn_varlen_func(q, k, v, offsets, offsets, 14, 14, **used, **options)
    reference.check_attention(out[:7], q[:7], k[:9], v[:9], lse[:, :7].T, causal=True)
    assert not out[7:].any() and (lse[:, 10:] == -torch.inf).all()
    no_keys = ints([0, 9, 9], place.device)
    _, lse = vllm.flash_attn_varlen_func(q, k, v, 14, offsets, 9, no_keys, fa_version=2, return_softmax_lse=True)
    assert (lse[:, 10:] == torch.inf).all()


def test_values_and_gradients_are_those_of_version_2(place):
    qkv = normal(2, 40, 8, 64, device=place.device).requires_grad_()
    options = {"causal": True, "window_size": (9, 0), "softcap": 3.0}
    got = flash_attn_3.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **options)
    want = flash_attn.flash_attn_func(*qkv.split([4, 2, 2], 2), **options)
    assert_close(*([out, torch.autograd.grad(out, qkv, want.detach())] for out in (got, want)))


def test_new_keys_are_written_and_seen(place):
    q, k, v = (normal(2, 1, 2, 64, device=place.device) for _ in "qkv")
    k_cache, v_cache = (normal(3, 16, 2, 64, device=place.device) for _ in "kv")
    sinks = normal(2, device=place.device)
    places = {"cache_seqlens": ints([4, 9], place.device), "page_table": ints([[2], [0]], place.device)}
    out = sglang.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **places, sinks=sinks)
    assert_equal(v_cache[[2, 0], [4, 9]], v[:, 0])
    reference.check_attention(out[1], q[1], k_cache[0, :10], v_cache[0, :10], sinks=sinks)


def test_combining_splits(place):
    q, k, v = (normal(1, 12, 2, 64, device=place.device) for _ in "qkv")
    parts = [
        flash_attn_3.flash_attn_func(q, k[:, own], v[:, own], return_attn_probs=True)
        for own in (slice(5), slice(5, 12))
    ]
    outs, lses = (torch.stack(x).to(FP32) for x in zip(*parts, strict=True))
    out, lse = flash_attn_3.flash_attn_combine(outs, lses.transpose(2, 3), out_dtype=q.dtype)
    reference.check_attention(out[0], q[0], k[0], v[0], lse[0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fa_version": 4}, "FlashAttention-2 and 3 only"),
        ({"mask_mod": print}, "mask_mod"),
        ({"cp_world_size": 2}, "cp_world_size above 1"),
        ({"q_v": normal(22, 4, 64)}, "columns of one tensor"),
        ({"seqused_k": None}, "needs seqused_k"),
    ],
)
def test_what_is_not_served_is_refused(keywords, message):
    q, k, v = normal(22, 4, 64), normal(9, 16, 1, 64), normal(9, 16, 1, 64)
    places = {"block_table": ints(TABLE), "seqused_k": ints(LENGTHS)}
    with pytest.raises((NotImplementedError, ValueError), match=message):
        vllm.flash_attn_varlen_func(q, k, v, 20, ints(OFFSETS), 40, **places | keywords)
