"""`attn_implementation="jattn"`, beside transformers' own implementations."""

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import torch_bridge
from tests.support.batches import SLOW
from torch_bridge import configure

torch_bridge.transformers.register()

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}
PACKINGS = "positions", "positions with a cache", "offsets"
LENGTH = 14


class Models:
    """One model on eager attention in float32, and copies of it. On a GPU those are in float16, as the kernels need."""

    def __init__(self, name, device):
        config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], experts_implementation="eager")
        self.exact = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)
        self.rounded = copy.deepcopy(self.exact).to(torch.float32 if device == "cpu" else torch.float16)
        self.exact.load_state_dict(self.rounded.state_dict())
        self.ours = copy.deepcopy(self.rounded)
        self.ours.set_attn_implementation("jattn")
        self.tokens = torch.randint(1, 64, (2, LENGTH), device=device)
        self.padding = (torch.arange(LENGTH) >= torch.tensor([[0], [6]])).to(device, torch.int64)

    def check(self, compute, ours=None):
        """It may err three times as much as eager attention does in the same precision."""
        got, exact, rounded = (ours or compute)(self.ours), compute(self.exact), compute(self.rounded)
        for a, b, c in zip(got, exact, rounded, strict=True):
            assert (a - b).norm() <= 3 * (c - b).norm() + 1e-5 * b.norm()


def trained(model, logits):
    return logits, torch.cat(
        [x.flatten() for x in torch.autograd.grad(logits.float().square().mean(), list(model.parameters()))]
    )


@pytest.fixture
def models(name, place):
    return Models(name, place.device)


def cases(variants, on_a_cpu):
    """Every model with every variant on a GPU."""
    pairs = itertools.product(MODELS, variants)
    return [pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in on_a_cpu)) for pair in pairs]


@pytest.mark.parametrize("name", MODELS)
def test_training_on_a_left_padded_batch(models):
    models.check(lambda model: trained(model, model(models.tokens, models.padding).logits[models.padding == 1]))


@pytest.mark.parametrize(("name", "cache"), cases(["dynamic", "static"], [("gemma2", "dynamic"), ("gemma2", "static")]))
def test_decoding_from_a_cache(models, cache):
    @torch.no_grad
    def decode(model):
        static = {"max_cache_len": 20} if cache == "static" else {}
        state = (transformers.StaticCache if static else transformers.DynamicCache)(config=model.config, **static)
        steps = zip((0, 8, 11, 12, 13), (8, 11, 12, 13, 14), strict=True)
        logits = [model(models.tokens[:, a:b], models.padding[:, :b], past_key_values=state).logits for a, b in steps]
        return [torch.cat(logits, 1)[models.padding == 1]]

    with configure(bucketing=True):
        models.check(decode)


@pytest.mark.parametrize(("name", "how"), cases(PACKINGS, [("mistral", how) for how in PACKINGS]))
def test_packed_documents_are_as_if_alone(models, how):
    documents = models.tokens.flatten().split([3, 11, 8, 6])
    positions = torch.cat([torch.arange(len(x)) for x in documents]).view(2, -1).to(models.tokens)
    options = {"position_ids": positions, "use_cache": how != "positions"}
    if how == "offsets":
        offsets = torch.tensor([0, 3, 14, 22, 28], dtype=torch.int32, device=positions.device)
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 11, "max_length_k": 11}
    models.check(
        lambda model: trained(model, torch.cat([model(x[None]).logits[0] for x in documents])),
        lambda model: trained(model, model(models.tokens, **options).logits.flatten(0, 1)),
    )


def test_masks_with_holes_and_a_users_own(place):
    models = Models("llama", place.device)
    holes, causal = models.padding.clone(), torch.ones(LENGTH, LENGTH, device=place.device).tril()
    holes[0, 4:7] = 0
    own = (causal * holes[:, None, None]).flip(-1) == 1
    with torch.no_grad():
        models.check(lambda model: [model(models.tokens, holes).logits[holes == 1]])
        models.check(lambda model: [model(models.tokens, torch.where(own, 0, -1e4).to(model.dtype)).logits[0]])


@pytest.mark.parametrize("how", ["positions", "offsets", "a position bias"])
def test_documents_stay_apart_beside_padding(place, how):
    models = Models("llama", place.device)
    live = models.padding.flip(1)
    documents = models.tokens[live == 1].split([3, 11, 5, 3])
    positions = torch.cat([torch.arange(length) for length in (3, 11, 5, 3, 6)]).view(2, -1).to(live)
    options = {"position_ids": positions, "use_cache": False}
    if how == "offsets":
        offsets = torch.tensor([0, 3, 14, 19, 22], dtype=torch.int32, device=place.device)
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if how == "a position bias":
        options["position_bias"] = torch.zeros(1, 4, LENGTH, LENGTH, dtype=models.ours.dtype, device=place.device)
    with torch.no_grad():
        models.check(
            lambda model: [torch.cat([model(x[None]).logits[0] for x in documents])],
            lambda model: [model(models.tokens, live, **options).logits[live == 1]],
        )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_of_positions_that_is_filled_again(place, mode):
    models = Models("llama", place.device)

    def second_batch(model):
        with mode():
            positions = torch.arange(LENGTH, device=place.device)[None] % 5
            model(models.tokens, position_ids=positions)
            positions.copy_(torch.arange(LENGTH))
            return [model(models.tokens, position_ids=positions).logits]

    models.check(second_batch)


def test_offsets_that_leave_out_live_tokens_are_refused():
    models, offsets = Models("llama", "cpu"), torch.tensor([0, 5, 14, 22], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seq_lens_q end at 22, and this layer has 28 tokens"):
        models.ours(models.tokens, models.padding, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_the_offsets_of_the_text_leave_an_image_alone():
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision |= {"image_size": 8, "patch_size": 2, "initializer_range": 0.2}
    config = transformers.LlavaConfig(text_config=dict(SIZES), vision_config=vision, image_token_index=63)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    offsets = torch.tensor([0, 1, 20], dtype=torch.int32)
    given = {"input_ids": torch.tensor([[5, 6, *[63] * 16, 7, 8]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    given |= {"position_ids": torch.tensor([[0, *range(19)]]), "use_cache": False}
    want = model(**given).logits
    model.set_attn_implementation("jattn")
    got = model(**given, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(4,), (1, 4, 1, 1)])
def test_a_keyword_is_honoured_or_refused(shape):
    attend, layer = transformers.AttentionInterface()["jattn"], torch.nn.Module()
    q = torch.zeros(1, 4, 1, 16)
    assert (attend(layer, q, q, q + 1, None, sinks=torch.zeros(shape))[0] == 0.5).all()
    for name in ("block_indices", "never_heard_of"):
        with pytest.raises(NotImplementedError, match=f"jattn does not know what '{name}' does"):
            attend(layer, q, q, q, None, **{name: torch.zeros(1)})


@pytest.mark.parametrize("how", ["plain", "padded", SLOW("positions"), SLOW("offsets")])
def test_a_compiled_model_builds_no_mask(place, how):
    """Of the graph's tensors, only one with an entry for each pair would have the length on two axes."""
    models, shapes = Models("mistral", place.device), []
    options, live = {"use_cache": False}, torch.ones_like(models.padding)
    if how == "padded":
        options["attention_mask"] = live = models.padding
    if how in ("positions", "offsets"):
        options["position_ids"] = torch.arange(LENGTH, device=place.device).expand(2, -1) % 9
    if how == "offsets":
        offsets = torch.tensor([0, 9, 14, 23, 28], dtype=torch.int32, device=place.device)
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    def noting(graph, _):
        values = (node.meta.get("val") for node in graph.graph.nodes)
        shapes.extend([str(size) for size in x.shape] for x in values if isinstance(x, torch.Tensor))
        return make_boxed_func(graph)

    torch.compiler.reset()
    compiled = torch.compile(models.ours, fullgraph=True, backend=aot_autograd(fw_compiler=noting))
    models.check(
        lambda model: trained(model, model(models.tokens, **options).logits[live == 1]),
        lambda model: trained(model, compiled(models.tokens, **options).logits[live == 1]),
    )
    assert shapes and not any(shape.count(str(LENGTH)) > 1 for shape in shapes)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["checkpointing", "each layer compiled", "inductor", "sdpa compiled"])
def test_the_ways_to_train(place, how):
    models = Models("mistral", place.device)
    torch.compiler.reset()
    if how == "checkpointing":
        models.ours.gradient_checkpointing_enable()
        models.ours.train()
    elif how == "each layer compiled":
        for layer in models.ours.model.layers:
            layer.compile(fullgraph=True, backend="aot_eager")
    elif how == "inductor":
        models.ours.compile(fullgraph=True, dynamic=True)
    else:  # registering jattn has labelled the mask functions that it uses too
        models.ours.set_attn_implementation("sdpa")
        models.ours.compile(fullgraph=True, backend="aot_eager")
    live = models.padding == 1
    models.check(lambda model: trained(model, model(models.tokens, models.padding, use_cache=False).logits[live]))


@pytest.mark.slow
def test_compiled_generation_from_a_static_cache(place):
    models = Models("mistral", place.device)
    options = {"attention_mask": models.padding, "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": place.route != "direct"}
    with configure(bucketing=True):
        static, dynamic = (
            models.ours.generate(models.tokens, cache_implementation=x, **options) for x in ("static", None)
        )
    torch.testing.assert_close(static.logits, dynamic.logits, atol=0.05, rtol=0)


@pytest.mark.slow
def test_smollm2_generates_and_trains_as_with_sdpa():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="jattn"
        )
    except OSError as error:
        pytest.skip(f"needs to download {name}: {error}")
    batch = tokenizer(
        ["The capital of France is", "Water boils at a temperature of about one hundred"],
        padding=True,
        return_tensors="pt",
    )
    assert not batch.attention_mask.all()
    predicted = batch.attention_mask.roll(1, 1) * batch.attention_mask == 1

    def run():
        text = tokenizer.batch_decode(
            model.generate(**batch, max_new_tokens=4, do_sample=False), skip_special_tokens=True
        )
        loss = model(**batch, labels=batch.input_ids.where(predicted, -100)).loss
        return text, torch.autograd.grad(loss, list(model.parameters()))

    text, gradients = run()
    model.set_attn_implementation("sdpa")
    expected_text, expected = run()
    assert text == expected_text and "Paris" in text[0]
    assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(gradients, expected, strict=True))
