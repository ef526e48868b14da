"""Whole hybrid models of transformers after `apply`, against eager attention and transformers' plain torch."""

import copy
import io
import warnings

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import jattn
import torch_bridge
from tests.support import hybrid_models as hybrid
from tests.support.batches import SLOW
from tests.support.tiny_models import TOLERANCE, distance, run

SOFTMAX = ("softmax attention",)
DELTA = ("convolution", "delta rule")
MAMBA2 = ("convolution", "Mamba-2")
MODELS = {
    "qwen3_next": DELTA,
    "qwen3_5_text": DELTA,
    "olmo_hybrid": DELTA,
    "kimi_linear": DELTA,
    "nemotron_h": MAMBA2,
    "granitemoehybrid": MAMBA2,
    "falcon_h1": MAMBA2,
    "lfm2": ("convolution",),
    "minimax": ("lightning attention",),
}

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture
def eager():
    return hybrid.eager_model("qwen3_5_text")


def assert_close(got, want):
    assert distance(got, want) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_as_with_eager_attention(name):
    eager = hybrid.eager_model(name)
    model, layers = hybrid.served_twin(eager)
    assert set(layers.served.values()) == {SOFTMAX, MODELS[name]} and not layers.unserved
    errors = {case: distance(run(ours, model), run(theirs, eager)) for case, (ours, theirs) in hybrid.CASES.items()}
    assert max(errors.values()) < TOLERANCE, errors


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_the_kernels_a_model_errs_no_more_than_on_eager_attention(name):
    """Both run in bfloat16, and the reference is the same weights in float32. Larger ones magnify rounding."""
    narrow = hybrid.eager_model(name, initializer_range=0.05).to("cuda", torch.bfloat16)
    wide = copy.deepcopy(narrow).float()
    model, _ = hybrid.served_twin(narrow)
    cases = hybrid.CASES | {"beams": (hybrid.searching, hybrid.searching_without_a_cache)}
    ratios = {}
    for case, (ours, theirs) in cases.items():
        with warnings.catch_warnings(action="error", category=jattn.FallbackWarning):
            got = run(ours, model)
        exact = run(theirs, wide)
        ratios[case] = distance(got, exact) / distance(run(theirs, narrow), exact)
    assert max(ratios.values()) < 2, ratios


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", SLOW("minimax")])
@pytest.mark.parametrize("checkpointing", [SLOW(False), True])
def test_each_parameter_has_the_gradient_that_the_documents_give_it_alone(name, checkpointing):
    eager = hybrid.eager_model(name).train()
    model, _ = hybrid.served_twin(eager)
    if checkpointing:
        model.gradient_checkpointing_enable()
    got, want = hybrid.gradients(model, hybrid.packed), hybrid.gradients(eager, hybrid.apart)
    assert got.keys() == want.keys()
    errors = {key: distance(got[key], want[key]) for key in want if want[key].any()}
    assert max(errors.values()) < 10 * TOLERANCE, errors


@pytest.mark.parametrize("form", ["offsets", "seq_idx", "collator", "pairs"])
def test_each_way_to_state_documents(eager, form):
    model, _ = hybrid.served_twin(eager)
    tokens = hybrid.tokens_for(model)[:1]
    positions = hybrid.positions_for(model)
    numbers = (positions == 0).cumsum(1)
    offsets = torch.tensor([0, *hybrid.DOCUMENTS]).cumsum(0).int()
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    collated = collator([{"input_ids": x.tolist()} for x in tokens[0].split(hybrid.DOCUMENTS)])
    hidden = ~(numbers[..., None] == numbers[:, None]).tril()[:, None]
    options = {
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "seq_idx": {"seq_idx": numbers.int()},
        "collator": {key: x for key, x in collated.items() if key not in ("input_ids", "labels")},
        "pairs": {"attention_mask": hidden * torch.finfo(torch.float32).min},
    }[form]
    assert_close(run(lambda model: hybrid.logits_of(model, tokens, **options), model), run(hybrid.apart, eager))


@torch.no_grad()
def test_rows_that_are_packed_and_padded(eager):
    model, _ = hybrid.served_twin(eager)
    tokens = hybrid.tokens_for(model)
    positions = torch.stack([hybrid.positions_for(model)[0], torch.arange(hybrid.LENGTH) % 30])
    live = torch.arange(hybrid.LENGTH) < torch.tensor([[hybrid.LENGTH], [60]])
    got = hybrid.logits_of(model, tokens, position_ids=positions, attention_mask=live.long())
    assert_close(got[:1], hybrid.apart(eager))
    assert_close(got[1, :60], hybrid.logits_of(eager, tokens[1, :60].view(2, 30)).flatten(0, 1))


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3_5_text", SLOW("falcon_h1"), SLOW("lfm2")])
def test_a_cache_continues_with_several_tokens(name):
    eager = hybrid.eager_model(name)
    model, _ = hybrid.served_twin(eager)
    cache = transformers.DynamicCache(config=model.config)
    pieces = [model(x, past_key_values=cache).logits for x in hybrid.tokens_for(model).split([70, 2, 1, 7], 1)]
    assert_close(torch.cat(pieces, 1), hybrid.plain(eager))


@pytest.mark.parametrize("name", [name if name == "minimax" else SLOW(name) for name in MODELS])
def test_states_follow_their_beams(name):
    """With a cache, transformers' own MiniMax gets this wrong."""
    eager = hybrid.eager_model(name)
    model, _ = hybrid.served_twin(eager)
    assert_close(run(hybrid.searching, model), run(hybrid.searching_without_a_cache, eager))


@torch.no_grad()
@pytest.mark.parametrize("compiled", [False, SLOW(True)])
def test_a_stored_cache_of_minimax_is_reordered_whole(compiled):
    eager = hybrid.eager_model("minimax")
    model, _ = hybrid.served_twin(eager)
    model = torch.compile(model, backend="aot_eager") if compiled else model
    tokens = hybrid.tokens_for(eager)
    cache = saved_and_loaded(model(tokens[:, :-1]).past_key_values)
    cache.reorder_cache(torch.tensor([1, 0]))
    got = model(tokens.flip(0)[:, -1:], past_key_values=cache).logits
    assert_close(got, hybrid.plain(eager).flip(0)[:, -1:])


def test_no_other_model_changes(eager):
    before = run(hybrid.plain, eager)
    model = type(eager)(eager.config)
    torch_bridge.transformers.apply(model)
    assert eager.config._attn_implementation == "eager"
    assert torch.equal(run(hybrid.plain, eager), before)
    assert model.state_dict().keys() == eager.state_dict().keys()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def applied_again(model):
    assert not torch_bridge.transformers.apply(torch.nn.Sequential(model)).unserved
    return model


@pytest.mark.parametrize("change", [copy.deepcopy, saved_and_loaded, applied_again], ids=lambda f: f.__name__)
def test_a_model_stays_served(eager, change):
    assert_close(run(hybrid.packed, change(hybrid.served_twin(eager)[0])), run(hybrid.apart, eager))


def test_a_saved_model_opens_without_jattn(eager, tmp_path):
    hybrid.served_twin(eager)[0].save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
    assert_close(run(hybrid.plain, loaded), run(hybrid.plain, eager))


def test_a_compiled_model(eager):
    model = torch.compile(hybrid.served_twin(eager)[0], backend="aot_eager")
    assert_close(hybrid.all_gradients(hybrid.plain)(model), hybrid.all_gradients(hybrid.plain)(eager))


def test_a_layer_that_is_not_served_says_why_and_refuses_to_leak():
    eager = hybrid.eager_model("mamba")
    model, layers = hybrid.served_twin(eager)
    assert not layers.served and str(layers).startswith("4 x not served: Mamba-1 has a decay for each entry")
    assert torch.equal(run(hybrid.plain, model), run(hybrid.plain, eager))
    with pytest.raises(NotImplementedError, match="packed documents would leak through MambaMixer"):
        run(hybrid.packed, model)


@pytest.mark.parametrize(("name", "cause"), [("zaya", "convolution of its own"), ("glm5_next_text", "pools keys")])
def test_other_layers_that_would_leak_are_named(name, cause):
    model, layers = hybrid.served_twin(hybrid.eager_model(name))
    assert cause in str(layers)
    with pytest.raises(NotImplementedError, match="packed documents would leak"):
        run(hybrid.packed, model)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"must be or hold a transformers\.PreTrainedModel, got Linear"):
        torch_bridge.transformers.apply(torch.nn.Linear(1, 1))
