"""transformers' mask functions reach the kernels as rules, and its towers as one packed call."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers import masking_utils as utils

import torch_bridge
from tests.support.batches import SLOW
from tests.support.tensors import assert_close, normal
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.transformers import _attention, _masks
from torch_bridge.transformers._lazy_mask import LazyMask

torch_bridge.transformers.register()


def functions(device):
    ids = (torch.arange(600, device=device).view(2, 300) + 40) // 110
    images = torch.where(ids % 2 == 1, ids, -1)
    chunks = utils.chunked_causal_mask_function(70, torch.tensor([0, 20], device=device))
    return {
        "chunks": chunks,
        "images": utils.or_masks(utils.sliding_window_causal_mask_function(50), utils.blockwise_overlay(images)),
        "packed": utils.and_masks(utils.causal_mask_function, utils.packed_sequence_mask_function(ids)),
    }


def never_built(monkeypatch):
    monkeypatch.setattr(LazyMask, "dense", None)
    monkeypatch.setattr(utils, "sdpa_mask", None)


@pytest.mark.parametrize(
    ("name", "queries", "has_holes", "compiled"),
    [
        ("chunks", 100, False, False),
        ("images", 300, True, False),
        SLOW("packed", 300, False, False),
        ("images", 300, False, True),
    ],
)
def test_a_mask_function_beside_padding_builds_no_dense_mask(place, monkeypatch, name, queries, has_holes, compiled):
    padding = torch.arange(300, device=place.device) >= torch.tensor([[0], [20]], device=place.device)
    padding[0, 150:160] = not has_holes
    given = {"batch_size": 2, "q_length": queries, "kv_length": 300, "q_offset": 300 - queries, "kv_offset": 0}
    given |= {"mask_function": functions(place.device)[name], "attention_mask": padding, "device": place.device}
    dense = utils.sdpa_mask(**given, allow_is_causal_skip=False)
    assert (_masks.make_mask(**given) == 0).equal(dense)
    q, k, v = (normal(2, 2, length, 32, device=place.device) for length in (queries, 300, 300))
    want = torch_bridge.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=dense)

    def attend(q, k, v):
        return _attention.forward(None, q, k, v, _masks.make_mask(**given))[0]

    never_built(monkeypatch)
    assert_close((torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(q, k, v), want)


def test_a_function_that_cannot_be_recorded_still_gives_its_mask():
    given = {"batch_size": 1, "q_length": 20, "kv_length": 20, "device": "cpu"}
    mask = _masks.make_mask(mask_function=lambda b, h, i, j: torch.gcd(i, j) == 1, **given)
    assert (mask[0, 0] == 0).equal(torch.gcd(torch.arange(20)[:, None], torch.arange(20)) == 1)


def twins(model, device):
    """Returns the model on eager attention in float32, and on jattn. On a GPU that is in float16."""
    ours = copy.deepcopy(model).to(device, torch.float32 if device == "cpu" else torch.float16)
    ours.set_attn_implementation("jattn")
    return model.to(device), ours


def test_llama4_attends_in_chunks_on_a_padded_batch(place, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1, "num_local_experts": 1}
    config = transformers.Llama4TextConfig(attention_chunk_size=7, pad_token_id=0, attn_implementation="eager", **sizes)
    exact, ours = twins(transformers.Llama4TextModel(config), place.device)
    tokens = torch.randint(1, 64, (2, 30), device=place.device)
    live = torch.arange(30, device=place.device) >= torch.tensor([[0], [6]], device=place.device)
    want = exact(tokens, live).last_hidden_state[live]
    never_built(monkeypatch)
    assert (ours(tokens, live).last_hidden_state[live] - want).norm() < 3e-3 * want.norm()


def test_a_tower_makes_one_call_for_all_images_and_windows(place, monkeypatch):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2, "depth": 2}
    config = qwen.Qwen2_5_VLVisionConfig(
        patch_size=2, window_size=8, fullatt_block_indexes=[1], initializer_range=0.2, **sizes
    )
    config._attn_implementation = "eager"
    exact, ours = twins(qwen.Qwen2_5_VisionTransformerPretrainedModel(config), place.device)
    grid, pixels = torch.tensor([[1, 6, 10], [2, 4, 4]], device=place.device), torch.randn(92, 24, device=place.device)
    calls = []
    for name in ("attention", "varlen_attention"):
        monkeypatch.setitem(FUNCTIONS, name, lambda *x, own=FUNCTIONS[name], **y: calls.append(own) or own(*x, **y))
    of_the_text = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 92]))
    want = exact(pixels, grid).last_hidden_state
    got = ours(pixels.to(ours.dtype), grid, **of_the_text).last_hidden_state
    assert calls == [torch_bridge.varlen_attention] * 2
    assert (got - want).norm() < 5e-3 * want.norm()
