"""transformers' continuous batching, against one request at a time with eager attention."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import initialization

import torch_bridge
from torch_bridge._ops.functions import FUNCTIONS

SIZES = {"vocab_size": 97, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": None}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 1.0},
    "gpt_oss": {
        "sliding_window": 12,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "batched_mm",
    },
}
NEW_TOKENS = 6


def generate_batch(model, prompts):
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    page = {"page_size" if "page_size" in fields else "block_size": 16}
    batching = transformers.ContinuousBatchingConfig(**page, num_blocks=64, max_batch_tokens=32)
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


@pytest.mark.parametrize("name", MODELS)
def test_each_token_is_the_one_that_eager_attention_picks(place, name, monkeypatch):
    if place.route == "dlpack":
        monkeypatch.setattr(initialization, "decide_use_cuda_graphs", without_graphs)
    if place.device == "cpu":  # transformers gives page tables only to an accelerator
        monkeypatch.setattr(initialization, "is_torch_xpu_available", lambda: True)
        monkeypatch.setattr(initialization, "decide_use_cuda_graphs", without_graphs)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    dtype = torch.float32 if place.device == "cpu" else torch.float16
    eager = copy.deepcopy(model.to(place.device, dtype)).float()
    torch_bridge.transformers.apply(model)
    called = set()
    for op in ("varlen_attention", "paged_attention"):
        monkeypatch.setitem(FUNCTIONS, op, noting(op, called))

    prompts = [torch.randint(1, 97, (length,)).tolist() for length in (45, 3, 20)]
    generated = generate_batch(model, prompts)
    assert "varlen_attention" in called and ("paged_attention" in called or name != "llama")
    assert model.config._attn_implementation == "jattn"
    for prompt in prompts:
        tokens = torch.tensor(prompt + generated[tuple(prompt)], device=place.device)
        logits = eager(tokens[None]).logits[0, len(prompt) - 1 : -1]
        behind = logits.amax(-1) - logits.gather(-1, tokens[len(prompt) :, None])[:, 0]
        assert len(behind) == NEW_TOKENS and behind.max() <= 32 * torch.finfo(dtype).eps * logits.abs().max()


def without_graphs(cb_config, **_):
    cb_config.use_cuda_graph = (False, False)


def noting(name, called):
    op = FUNCTIONS[name]
    return lambda *arguments, **keywords: called.add(name) or op(*arguments, **keywords)
