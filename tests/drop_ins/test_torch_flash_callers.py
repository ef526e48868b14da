"""What other libraries take from flash_attn beside its public functions: the passes, padding and rotary embedding."""

import inspect
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from tests import ROOT
from tests.support import torch_oracle as reference
from tests.support.tensors import assert_close, assert_equal, clone, ints, normal
from torch_bridge.compat import flash_attn
from torch_bridge.compat.flash_attn import bert_padding, flash_attn_interface
from torch_bridge.compat.flash_attn.layers import rotary

IMPORTS = """
import torch_bridge
torch_bridge.compat.flash_attn.install()
# ring-flash-attn
from flash_attn.flash_attn_interface import _flash_attn_backward, _flash_attn_forward
from flash_attn.flash_attn_interface import _flash_attn_varlen_backward, _flash_attn_varlen_forward
# diffusers
from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
# verl
from flash_attn.bert_padding import index_first_axis, pad_input, rearrange, unpad_input
# vLLM
from flash_attn.ops.triton.rotary import apply_rotary
"""


def test_the_names_that_callers_import():
    subprocess.run([sys.executable, "-c", IMPORTS], cwd=ROOT, check=True)


def by_name(function, **given):
    """ring-flash-attn builds its calls from the parameters that it finds."""
    return function(**{name: given[name] for name in inspect.signature(function).parameters if name in given})


@pytest.mark.parametrize("packed", [False, True])
def test_the_passes_give_what_the_public_function_does(place, packed):
    q, k, v, dout = (normal(*((24,) if packed else (2, 12)), 2, 16, device=place.device) for _ in range(4))
    options = {"softmax_scale": 0.3, "causal": True, "softcap": 2.0, "dropout_p": 0.0, "alibi_slopes": None}
    if packed:
        offsets = ints([0, 5, 24], place.device)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 19, "max_seqlen_k": 19}
    kind = "_varlen" * packed
    inputs = [x.requires_grad_() for x in clone((q, k, v))]
    want = getattr(flash_attn, f"flash_attn{kind}_func")(*inputs, window_size=(4, -1), **options)

    options |= {"q": q, "k": k, "v": v, "window_size_left": 4, "window_size_right": -1, "return_softmax": False}
    out, lse, *_ = by_name(getattr(flash_attn_interface, f"_flash_attn{kind}_forward"), **options)
    gradients = {name: torch.empty_like(q) for name in ("dq", "dk", "dv")}
    options |= {"dout": dout, "out": out, "softmax_lse": lse, "deterministic": False}
    by_name(getattr(flash_attn_interface, f"_flash_attn{kind}_backward"), **options, **gradients)
    assert_close((out, *gradients.values()), (want, *torch.autograd.grad(want, inputs, dout)))


def test_unpadding_rows_of_several_sequences():
    x, lengths = torch.arange(8.0).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert offsets.tolist() == [0, 1, 3, 7] and longest == 4
    assert bert_padding.index_put_first_axis(tokens, indices, 8).flatten().tolist() == [0, 1, 2, 0, 4, 5, 6, 7]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_rotary_module_turns_q_and_k_and_leaves_v(place, form, interleaved):
    module = rotary.RotaryEmbedding(16, interleaved=interleaved, device=place.device)
    given = normal(1, 5, 3, 2, 24, device=place.device)
    qkv = given.clone()
    if form == "q and kv":
        module(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=3)
    else:
        module(qkv if form == "qkv" else qkv.flatten(2, 3), seqlen_offset=3, num_heads_q=2)
    angles = torch.arange(8.0)[:, None] * 10000 ** -(torch.arange(8) / 8)
    tables = [x.to(qkv.dtype) for x in (angles.cos(), angles.sin())]
    for i in (0, 1):
        reference.check_rounded(
            qkv[0, :, i], reference.rotate(given[0, :, i], *tables, torch.arange(3, 8), interleaved)
        )
    assert_equal(qkv[:, :, 2], given[:, :, 2])


def test_with_xpos_a_logit_depends_on_the_distance_alone_and_fades():
    logits = []
    for scale_base in (None, 4):
        qkv = rotary.RotaryEmbedding(8, scale_base=scale_base)(torch.ones(1, 6, 3, 1, 8))
        logits.append(qkv[0, :, 0, 0] @ qkv[0, :, 1, 0].T)
    plain, faded = logits
    torch.testing.assert_close(faded[1:, 1:], faded[:-1, :-1])
    assert faded[0, 0].item() == pytest.approx(8) and faded[1, 0] < plain[1, 0]


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotation_in_torch_and_the_conjugate_one(interleaved):
    x, angles = torch.randn(2, 5, 3, 24), torch.rand(5, 8) * 6
    tables = angles.cos(), angles.sin()
    turned = rotary.apply_rotary(x, *tables, interleaved=interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, *tables, interleaved), turned)
    torch.testing.assert_close(rotary.apply_rotary(turned, *tables, interleaved=interleaved, conjugate=True), x)
