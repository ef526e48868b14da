"""What the drop-ins promise besides their values: signatures, helpers, installing, errors and compiling little."""

import importlib
import importlib.metadata
import subprocess
import sys
import types

import pytest

torch = pytest.importorskip("torch")

from tests import ROOT
from tests.support import torch_oracle as reference
from tests.support.signatures import signature
from tests.support.tensors import assert_equal, clone, ints, normal
from torch_bridge._routes import through_xla
from torch_bridge.compat import flash_attn, flashinfer, seg_la
from torch_bridge.compat.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from torch_bridge.compat.flash_attn.layers.rotary import apply_rotary_emb

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
PACKED, LONGEST = "cu_seqlens_q, cu_seqlens_k", "max_seqlen_q, max_seqlen_k"
MASK = "causal, window_size_left, window_size_right, softcap"
DESCALES = "descale_q=None, descale_k=None, descale_v=None, descale_o=None"
BACKWARD = "dout, q, k, v, out, softmax_lse, dq, dk, dv"
BACKWARD_TAIL = (
    f"deterministic, gen, rng_state, {DESCALES}, descale_do=None, descale_dq=None, descale_dk=None, descale_dv=None"
)
CUDNN = "q, k_cache, v_cache, scale, workspace_buffer, *"
OFFSETS = "batch_offsets_q=None, batch_offsets_o=None, batch_offsets_k=None, batch_offsets_v=None"
SIGNATURES = {
    flash_attn.flash_attn_func: f"q, k, v, {TAIL}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv, {TAIL}",
    flash_attn.flash_attn_kvpacked_func: f"q, kv, {TAIL}",
    flash_attn.flash_attn_varlen_func: f"q, k, v, {PACKED}, {LONGEST}, {TAIL}, block_table=None",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q, kv, {PACKED}, {LONGEST}, {TAIL}",
    flash_attn.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    flash_attn.fwd: f"q, k, v, out, alibi_slopes, dropout_p, softmax_scale, {MASK}, return_softmax, gen, {DESCALES}",
    flash_attn.bwd: f"{BACKWARD}, alibi_slopes, dropout_p, softmax_scale, {MASK}, {BACKWARD_TAIL}",
    flash_attn.varlen_fwd: (
        f"q, k, v, out, {PACKED}, seqused_k, leftpad_k, block_table, alibi_slopes, {LONGEST}, dropout_p, "
        f"softmax_scale, zero_tensors, {MASK}, return_softmax, gen, {DESCALES}"
    ),
    flash_attn.varlen_bwd: (
        f"{BACKWARD}, {PACKED}, alibi_slopes, {LONGEST}, dropout_p, softmax_scale, zero_tensors, {MASK}, "
        + BACKWARD_TAIL
    ),
    flash_attn.fwd_kvcache: (
        "q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad, "
        f"block_table, alibi_slopes, out, softmax_scale, {MASK}, rotary_interleaved, num_splits"
    ),
    flash_attn.install: "",
    flash_attn.flash_attn_interface._get_block_size_n: "device, head_dim, is_dropout, is_causal",
    index_first_axis: "input, indices",
    pad_input: "hidden_states, indices, batch, seqlen",
    unpad_input: "hidden_states, attention_mask, unused_mask=None",
    apply_rotary_emb: (
        "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None"
    ),
    seg_la.SegLaMeta: (
        "batch_size, max_q_length, q_offsets, s_offsets, q_lengths, s_scales, s_offsets_stride=0, q_offsets_stride=0, "
        "s_scales_stride=0, decay_scales_stride=0, mask=None"
    ),
    seg_la.seg_la_fwd: (
        "q, k, v, s, decay_scales, meta, caches=None, cache_indices=None, track_lens=None, track_state_indices=None, "
        "softmax_scale=None, decouple=False"
    ),
    flashinfer.cudnn.cudnn_batch_prefill_with_kv_cache: (
        f"{CUDNN}, max_token_per_sequence, max_sequence_kv, actual_seq_lens_q=None, actual_seq_lens_kv=None, "
        f"block_tables=None, causal, return_lse, q_scale=None, k_scale=None, v_scale=None, {OFFSETS}, "
        "batch_offsets_stats=None, batch_offsets_units='elements', out=None, lse=None, is_cuda_graph_compatible=False, "
        "backend=None, o_data_type=None, lse_base='log2', window_left=None, sinks=None"
    ),
    flashinfer.cudnn.cudnn_batch_decode_with_kv_cache: (
        f"{CUDNN}, max_sequence_kv, actual_seq_lens_kv=None, block_tables=None, is_cuda_graph_compatible=False, "
        f"{OFFSETS}, out=None, return_lse=False, lse=None, q_len_per_req=1, window_left=-1, sinks=None"
    ),
}


def test_the_public_signatures():
    assert {x.__name__: signature(x) for x in SIGNATURES} == {x.__name__: f"({y})" for x, y in SIGNATURES.items()}
    exported = [getattr(module, name) for module in (flash_attn, flashinfer, seg_la) for name in module.__all__]
    assert set(filter(callable, exported)) <= set(SIGNATURES)


@pytest.fixture
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


def test_only_install_shadows_flash_attn(own_imports, monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert "flash_attn" not in sys.modules and importlib.util.find_spec("flash_attn").origin.startswith(str(tmp_path))
    for _ in range(2):
        flash_attn.install()
    names = {}
    exec(
        "import flash_attn_2_cuda, flash_attn.layers.rotary\n"
        "from flash_attn.bert_padding import pad_input\n"
        "from flash_attn.flash_attn_interface import _get_block_size_n, flash_attn_func",
        names,
    )
    assert names["flash_attn"] is flash_attn and names["flash_attn_2_cuda"].varlen_bwd is flash_attn.varlen_bwd
    assert names["pad_input"] is pad_input and names["flash_attn_func"] is flash_attn.flash_attn_func
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.losses"):
        importlib.import_module("flash_attn.losses")


def test_installing_late_warns(own_imports):
    sys.modules["flash_attn"] = sys.modules["flash_attn.losses"] = types.ModuleType("flash_attn")
    with pytest.warns(UserWarning, match="flash_attn was imported before install"):
        flash_attn.install()
    assert sys.modules["flash_attn"] is flash_attn and "flash_attn.losses" not in sys.modules


@pytest.mark.gpu
def test_transformers_takes_it_for_flash_attention_2():
    pytest.importorskip("transformers")
    program = """
import torch, torch_bridge
torch_bridge.compat.flash_attn.install()
import transformers
sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
config = transformers.MistralConfig(vocab_size=100, num_hidden_layers=1, sliding_window=4, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2", dtype=torch.half)
tokens, mask = torch.randint(100, (2, 10)).cuda(), (torch.arange(10) >= torch.tensor([[0], [3]])).cuda()
got = model.cuda()(tokens, attention_mask=mask).logits
model.set_attn_implementation("eager")
torch.testing.assert_close(got[mask], model(tokens, attention_mask=mask).logits[mask], rtol=0, atol=4e-3)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == 0


@pytest.mark.gpu("direct")
def test_a_result_goes_straight_to_its_buffer(place):
    with torch.inference_mode():
        q, out = normal(2, 4, 2048, 8, 64, device="cuda")
        arguments = None, 0.0, 0.1, True, -1, -1, 0.0, False, None
        want = flash_attn.fwd(q, q, q, None, *arguments)[0]
        torch.cuda.reset_peak_memory_stats()
        flash_attn.fwd(q, q, q, out, *arguments)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < out.nbytes / 4
        assert_equal(out, want)


def test_each_call_looks_at_its_own_buffer(place):
    q, k, v, room = (normal(2, 40, 2, 32, device=place.device) for _ in range(4))
    arguments = None, 0.0, 0.1, True, -1, -1, 0.0, False, None
    want, flat = flash_attn.fwd(q, k, v, None, *arguments)[0], q.new_zeros(2 * q.numel())
    for _ in range(2):
        buffers = [room.clone(), flat[8 : 8 + q.numel()].view_as(q), flat.view(*q.shape[:-1], 64)[..., :32]]
        for out in (*buffers, room.clone().requires_grad_(), torch._neg_view(room.clone())):
            version = out._version
            assert flash_attn.fwd(q, k, v, out, *arguments)[0] is out and out._version > version
            assert_equal(out.detach().resolve_neg(), want)
        for shift in (0, 1280):  # over the values
            values = flat[: v.numel()].view_as(v).copy_(v)
            out = flat[shift : shift + q.numel()].view_as(q)
            assert_equal(flash_attn.fwd(q, k, values, out, *arguments)[0], want)
        with pytest.raises(ValueError, match=r"out must be torch.bfloat16\[2, 40, 2, 32\]"):
            flash_attn.fwd(q, k, v, room[:1], *arguments)
        with pytest.raises(ValueError, match="must not share memory"):
            flash_attn.fwd(q, k, v, room[:1].expand_as(q), *arguments)


def test_padding_and_unpadding():
    x, mask = torch.arange(12.0).view(2, 3, 2).requires_grad_(), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens, indices, offsets, longest, used = unpad_input(x, mask, unused_mask=torch.tensor([[1, 0, 0], [0, 0, 0]]))
    assert_equal((indices, offsets, used), (torch.arange(4), ints([0, 3, 4]), ints([2, 1])))
    assert longest == 3 and tokens.tolist() == index_first_axis(x.flatten(0, 1), indices).tolist()
    back = pad_input(*unpad_input(x, mask.bool())[:2], 2, 3)
    assert_equal((back, *torch.autograd.grad(back, x, x)), (x * mask[..., None],) * 2)


@pytest.mark.parametrize(("packed", "inplace"), [(False, True), (True, False)])
def test_rotary(place, packed, inplace):
    x, angles = normal(2, 5, 3, 24, device=place.device).requires_grad_(), torch.rand(12, 8, device=place.device) * 6
    tables, starts = (angles.cos().to(x.dtype), angles.sin().to(x.dtype)), [7, 2] if packed else [3, 3]
    options = {"seqlen_offsets": ints(starts, place.device), "cu_seqlens": ints([0, 5, 10], place.device)}
    given = (x.flatten(0, 1) if packed else x).clone()
    out = apply_rotary_emb(given, *tables, packed, inplace, **options if packed else {"seqlen_offsets": 3})
    (gradient,) = torch.autograd.grad(out, x, x.view_as(out))
    assert (out is given) == inplace
    for b, start in enumerate(starts):
        for got, sign in ((out.view_as(x), 1), (gradient, -1)):
            want = reference.rotate(x[b], tables[0], sign * tables[1], start + torch.arange(5), packed)
            reference.check_rounded(got[b], want)


def test_new_windows_and_lengths_compile_nothing(place, monkeypatch):
    q, k, v = (normal(2, 40, 2, 16, device=place.device) for _ in "qkv")

    def run(left, right, length):
        flash_attn.flash_attn_with_kvcache(q[:, :1], k, v, cache_seqlens=length, window_size=(left, right))
        out = flash_attn.flash_attn_func(q, k, v, window_size=torch.tensor([left, right]))
        reference.check_attention(out[1], q[1], k[1], v[1], window=(left, right))

    run(3, 4, 5)
    monkeypatch.setattr(through_xla, "compile_route", None)
    for arguments in ((3, 4, 5), (0, 0, 40), (-1, 7, 1), (20, -1, 9), (2**40, 1, 9)):
        run(*arguments)


@pytest.mark.slow
def test_padded_lses_of_any_length_share_a_few_compilations(monkeypatch):
    q, lengths, asked, compile_route = normal(9, 1, 24), ints([4, 5]), [], through_xla.compile_route
    monkeypatch.setattr(through_xla, "compile_route", lambda *x, **y: asked.append(x) or compile_route(*x, **y))
    options = {"actual_seq_lens_q": lengths, "actual_seq_lens_kv": lengths, "causal": True, "return_lse": True}
    options |= {"backend": "cubin"}
    lses = [
        flashinfer.cudnn_batch_prefill_with_kv_cache(
            q, q, q, 0.1, None, max_token_per_sequence=rows, max_sequence_kv=5, **options
        )[1]
        for rows in range(9, 30)
    ]
    assert len(asked) == 1
    for rows, lse in enumerate(lses, 9):
        assert lse.shape == (2, rows, 1) and lse.is_contiguous() and lse[:, 5:].isneginf().all()
        assert_equal(lse[:, :5], lses[0][:, :5])


def test_a_seed_gives_one_dropout_pattern(place):
    q = normal(1, 20, 2, 16, device=place.device)

    def run(seed, **options):
        torch.manual_seed(seed)
        return flash_attn.flash_attn_func(q, q, q, 0.5, **options)

    with place.allowing_dlpack():
        assert_equal(run(1), run(1, return_attn_probs=True)[0])
    assert not torch.equal(run(1), run(2))


def test_autocast_changes_no_type(place):
    q = normal(1, 20, 2, 16, device=place.device, dtype=torch.float16)
    with torch.autocast(place.device, torch.bfloat16):
        assert flash_attn.flash_attn_func(q, q, q).dtype == torch.float16


def test_nothing_to_attend_to():
    q, none = normal(2, 3, 2, 16).requires_grad_(), normal(2, 0, 2, 16)
    out, lse, _ = flash_attn.flash_attn_func(q, none, none, 0.1, return_attn_probs=True)
    assert not out.any() and lse.isposinf().all() and not torch.autograd.grad(out.sum(), q)[0].any()
    options = None, 0.0, 0.25, False, -1, -1, 0.0, False, None
    out, lse, *_ = flash_attn.fwd(none, q, q, None, *options)
    dq, dk, _, delta = flash_attn.bwd(none, none, q, q, out, lse, None, None, None, *options, None)
    assert (dq.shape, delta.shape) == (none.shape, (2, 2, 0)) and not dk.any()


def test_bad_input_is_named_and_changes_no_cache():
    q, new, cache, lengths = normal(2, 1, 2, 16), normal(2, 1, 2, 16), normal(2, 8, 2, 16), ints([3, 4])
    pool, table, fp8 = torch.ones(2, 2, 16, 16), ints([[0], [1]]), q.to(torch.float8_e4m3fn)
    before, values, lse = clone((cache, pool)), cache.clone(), torch.zeros(2, 2, 1)
    options = None, 0.0, 0.25, False, -1, -1, 0.0, False, None
    cudnn = q[:, 0], cache.transpose(1, 2), values.transpose(1, 2), 0.25, None

    def kvcache(**keywords):
        flash_attn.flash_attn_with_kvcache(
            q, cache, values, **{"k": new, "v": new, "cache_seqlens": lengths} | keywords
        )

    def into(out):
        flash_attn.fwd_kvcache(q, cache, values, new, new, lengths, *[None] * 6, out, *options[2:7], False, 0)

    def linear(count=2, state=pool, mask=None, **keywords):
        meta = seg_la.SegLaMeta(count, 1, ints([0, 1, 2]), ints([0, 1]), ints([1, 1]), ints([1, 1]), mask=mask)
        seg_la.seg_la_fwd(q[:, 0], q[:, 0], q[:, 0], state, torch.ones(2, 1, 1), meta, **keywords)

    def prefill(**keywords):
        given = {"max_token_per_sequence": 1, "max_sequence_kv": 8, "causal": True, "return_lse": True}
        given |= {"actual_seq_lens_q": ints([1, 1]), "actual_seq_lens_kv": lengths, "block_tables": table}
        flashinfer.cudnn_batch_prefill_with_kv_cache(*cudnn, **given | keywords)

    for message, function in {
        "dropout_p must be at least 0 and below 1": lambda: flash_attn.flash_attn_func(q, q, q, 1.0),
        "window_size must be a pair": lambda: flash_attn.flash_attn_func(q, q, q, window_size=3),
        "q must be a torch.Tensor": lambda: flash_attn.flash_attn_func(None, q, q),
        r"q must have shape \[batch, length, heads, dim\]": lambda: flash_attn.flash_attn_func(q[0], q, q),
        r"qkv must have shape \[batch, length, 3, heads, dim\]": lambda: flash_attn.flash_attn_qkvpacked_func(q[None]),
        "cu_seqlens_k must be": lambda: flash_attn.flash_attn_varlen_func(q[0], q[0], q[0], ints([0, 1]), None, 1, 1),
        "needs descale_o": lambda: flash_attn.fwd(q, q, q, fp8, *options),
        "q_descale needs q, k and v in float8": lambda: flash_attn.fwd(q, q, q, None, *options, torch.ones(2, 2)),
        "rng_state must be": lambda: flash_attn.bwd(q, q, q, q, q, lse, *[None] * 4, 0.1, *options[2:], None),
        "softmax_lse must have shape": lambda: flash_attn.bwd(q, q, q, q, q, lse.mT, *[None] * 3, *options, None),
        "dk must be .*, got": lambda: flash_attn.bwd(q, q, q, q, q, lse, None, cache, None, *options, None),
        "k needs v and cache_seqlens": lambda: kvcache(cache_seqlens=None),
        r"cache_seqlens must be in \[0, 7\]": lambda: kvcache(cache_seqlens=8),
        r"cache_seqlens\[1\] is 8, but must be in \[0, 7\]": lambda: kvcache(cache_seqlens=ints([3, 8])),
        r"cache_batch_idx\[1, 0\] is 2": lambda: kvcache(cache_batch_idx=ints([0, 2])),
        "block_table or cache_batch_idx": lambda: kvcache(block_table=table, cache_batch_idx=table[:, 0]),
        "rotary_cos and rotary_sin go together": lambda: kvcache(rotary_cos=torch.ones(8, 4)),
        "alibi_slopes must have shape": lambda: kvcache(alibi_slopes=torch.ones(3)),
        r"out must be torch.bfloat16\[2, 1, 2, 16\]": lambda: into(values),
        "must not share memory": lambda: into(q[:1].expand(2, -1, -1, -1)),
        "out must be bfloat16, float16 or float32": lambda: into(fp8),
        "seqlen_offsets must keep x within": lambda: apply_rotary_emb(cache, *torch.ones(2, 8, 4), seqlen_offsets=1),
        "pool must be bfloat16, float16 or float32": lambda: linear(state=pool.int()),
        "an entry for each of batch_size=3": lambda: linear(3),
        "snapshots are for chains": lambda: linear(
            mask=torch.ones(2, 1, 1, dtype=torch.int8), caches=pool[:, None].clone()
        ),
        r"k must have shape \[2, length": lambda: kvcache(k=new[:1], v=new[:1]),
        "o_data_type must be": lambda: prefill(o_data_type=torch.int8),
        r"actual_seq_lens_kv must have shape \[2\]": lambda: prefill(actual_seq_lens_kv=lengths[:1]),
        "lse_base must be": lambda: prefill(lse_base="e"),
        "batch_offsets_units must be": lambda: prefill(batch_offsets_units="bytes"),
        "are for ragged k and v": lambda: prefill(batch_offsets_k=ints([0, 0, 0])),
        r"batch_offsets_q must have shape \[3\] or \[2\]": lambda: prefill(batch_offsets_q=ints([0])),
        "without block_tables, k_cache must have shape": lambda: prefill(block_tables=None),
        r"lse must be torch.float32\[2, 1, 2\]": lambda: prefill(lse=torch.zeros(2, 5, 2)),
        "actual_seq_lens_kv must be given": lambda: prefill(actual_seq_lens_kv=None),
        "actual_seq_lens_kv must be a tensor": lambda: flashinfer.cudnn_batch_decode_with_kv_cache(
            *cudnn, max_sequence_kv=8
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            function()
    assert_equal((cache, pool), before)
