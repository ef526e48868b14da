"""Models of transformers with latents, indexers or wide heads after `apply`, against eager attention."""

import collections
import copy
import warnings

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import jattn
from tests.support import hybrid_models as hybrid
from tests.support.batches import SLOW
from tests.support.tiny_models import TOLERANCE, attempt, distance, run
from torch_bridge._ops.functions import FUNCTIONS

pytestmark = pytest.mark.usefixtures("optimised")

# With few heads, the ReLU leaves many scores at 0, and torch breaks such ties in any way.
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 8}
LATENTS = {"kv_lora_rank": 64, "qk_rope_head_dim": 64, "head_dim": 64, "qk_head_dim": 72, "num_hidden_layers": 2}
V4_LAYERS = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]
MODELS = {
    "deepseek_v3": LATENTS,
    "deepseek_v32": LATENTS | INDEXER,
    "glm_moe_dsa": LATENTS | INDEXER | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": INDEXER
    | {"head_dim": 64, "num_key_value_heads": 1, "num_hidden_layers": 3, "layer_types": V4_LAYERS}
    | {"compress_rates": dict(zip(V4_LAYERS[:2], (4, 16), strict=True))},
    "gemma4_text": {"global_head_dim": 512, "num_hidden_layers": 2},
    "minimax_m3_vl_text": {"num_key_value_heads": 2, "index_block_size": 8, "index_topk_blocks": 3},
}
OPS = {
    "deepseek_v3": {"attention", "mla_attention"},
    "deepseek_v32": {"select_keys", "mla_attention"},
    "glm_moe_dsa": {"select_keys", "mla_attention"},
    "deepseek_v4": {"select_keys", "mla_attention", "attention"},
    "gemma4_text": {"attention"},
    "minimax_m3_vl_text": {"attention"},
}
REFUSE_PACKING = "deepseek_v4", "minimax_m3_vl_text"
COUNTS_TOKENS = hasattr(transformers.masking_utils, "create_compression_mask")  # 5.17 has masks for pairs


def eager_model(name, **changes):
    if name == "minimax_m3_vl_text":
        kind = "indexed_attention" if COUNTS_TOKENS else "minimax_m3_sparse"
        changes |= {"num_hidden_layers": 2, "layer_types": ["full_attention", kind]}
    model = hybrid.eager_model(name, **MODELS[name] | {"initializer_range": 0.1} | changes)
    if name == "minimax_m3_vl_text" and not COUNTS_TOKENS:
        model.set_attn_implementation("sdpa")  # a token may choose only padding, and eager then averages all values
    return model


def unpadded_generation(model):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"pad_token_id": 0, "prefix_allowed_tokens_fn": lambda _, ids: [7 + len(ids) % 90]}
    return torch.stack(model.generate(hybrid.tokens_for(model), **options).logits).float()


def cases_of(name):
    cases = hybrid.CASES | {"unpadded": (unpadded_generation, unpadded_generation)}
    return {case: x for case, x in cases.items() if case != "packed" or name not in REFUSE_PACKING}


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of each op."""
    made = collections.defaultdict(list)

    def noted(name, function):
        return lambda *arguments, **keywords: made[name].append(arguments) or function(*arguments, **keywords)

    for name, function in list(FUNCTIONS.items()):
        monkeypatch.setitem(FUNCTIONS, name, noted(name, function))
    return made


@pytest.mark.parametrize("name", [SLOW(x) if x in ("glm_moe_dsa", "gemma4_text") else x for x in MODELS])
def test_a_model_is_as_with_eager_attention(name, calls):
    eager = eager_model(name)
    model, layers = hybrid.served_twin(eager)
    assert not layers.unserved
    errors = {}
    for case, (ours, theirs) in cases_of(name).items():
        if (want := attempt(theirs, eager) if case == "static cache" else run(theirs, eager)) is not None:
            errors[case] = distance(run(ours, model), want)
    assert max(errors.values()) < TOLERANCE, errors
    assert calls.keys() - {"varlen_attention"} == OPS[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_the_kernels_a_model_errs_no_more_than_on_eager_attention(name):
    """Both run in bfloat16, and the reference is the same weights in float32."""
    narrow = eager_model(name, initializer_range=0.05).to("cuda", torch.bfloat16)
    wide = copy.deepcopy(narrow).float()
    model, _ = hybrid.served_twin(narrow)
    ratios = {}
    for case in ("padded", "gradients", "unpadded"):
        ours, theirs = cases_of(name)[case]
        with warnings.catch_warnings(action="error", category=jattn.FallbackWarning):
            got = run(ours, model)
        exact = run(theirs, wide)
        ratios[case] = distance(got, exact) / distance(run(theirs, narrow), exact)
    assert max(ratios.values()) < 2, ratios


@pytest.mark.parametrize("name", REFUSE_PACKING)
def test_groups_of_keys_would_span_documents(name):
    with pytest.raises(NotImplementedError, match="packed documents would leak through"):
        run(hybrid.packed, hybrid.served_twin(eager_model(name))[0])


@torch.no_grad()
@pytest.mark.parametrize("form", ["rows", SLOW("offsets"), SLOW("holes")])
def test_an_indexer_chooses_within_its_own_document(form):
    eager = eager_model("deepseek_v32")
    model, _ = hybrid.served_twin(eager)
    tokens = hybrid.tokens_for(model)
    if form == "holes":
        live = (torch.arange(hybrid.LENGTH) % 7 != 3).long().expand(2, -1)
        got, want = (hybrid.logits_of(x, tokens, attention_mask=live)[live == 1] for x in (model, eager))
    elif form == "offsets":
        offsets = torch.tensor([0, *hybrid.DOCUMENTS]).cumsum(0).int()
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "position_ids": hybrid.positions_for(model)}
        got, want = hybrid.logits_of(model, tokens[:1], **options), hybrid.apart(eager)
    else:
        got = hybrid.logits_of(model, tokens, position_ids=torch.arange(hybrid.LENGTH)[None] % 40).view(4, 40, -1)
        want = hybrid.logits_of(eager, tokens.view(4, 40))
    assert distance(got, want) < TOLERANCE


def test_a_decode_on_blocks_reads_only_those(calls):
    run(unpadded_generation, hybrid.served_twin(eager_model("minimax_m3_vl_text"))[0])
    assert calls["attention"][-1][1].shape[1] == 3 * 8


@pytest.mark.parametrize("name", ["deepseek_v32", SLOW("deepseek_v3")])
def test_an_adapter_on_the_up_projection_is_not_passed_over(name, calls):
    eager = eager_model(name)
    for layer in eager.model.layers:
        layer.self_attn.kv_b_proj.register_forward_hook(lambda _module, _inputs, out: 1.5 * out)
    model, _ = hybrid.served_twin(eager)
    assert distance(run(hybrid.generating, model), run(hybrid.generating, eager)) < TOLERANCE
    assert "mla_attention" not in calls


@pytest.mark.parametrize("name", ["deepseek_v32", SLOW("deepseek_v4"), SLOW("minimax_m3_vl_text")])
def test_a_served_model_is_copied_compiled_and_switched_back(name):
    eager = eager_model(name)
    model = copy.deepcopy(hybrid.served_twin(eager)[0])
    want = run(hybrid.plain, eager)
    assert distance(run(hybrid.plain, torch.compile(model, backend="aot_eager")), want) < TOLERANCE
    model.set_attn_implementation("eager")
    assert distance(run(hybrid.plain, model), want) < TOLERANCE
