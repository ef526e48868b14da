"""The serving loop, against transformers on a tiny Llama with random weights."""

import jax
import numpy as np
import pytest

from examples import generate, llama
from tests.support.batches import BF16, FP32

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTHS = (300, 3), (1, 6), (37, 1), (290, 4), (20, 2)  # of prompts and answers


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, and transformers' reading of that."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.08, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder, transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def serve(model, dtype, backend, cache="plain"):
    """Returns the largest error of the logits, over their largest value. The last request arrives late.

    The pages hold only one of the long requests at a time, and a step a fraction of its prompt.
    """
    rng, (config, weights) = np.random.default_rng(0), llama.load(model[0], dtype)
    memory = llama.allocate(config, weights, 24, 320, llama.CACHE_TYPES[cache], rng.integers(99, size=200))
    engine, compiled = generate.Engine(config, weights, memory, 3, 48, backend), llama.forward._cache_size()
    *early, late = logits = {generate.Request(rng.integers(99, size=n).tolist(), new): [] for n, new in LENGTHS}
    for request in early:
        engine.submit(request)
    for request, row in engine.stream():
        logits[request].append(row)
        if request is early[0] and request.is_finished:
            engine.submit(late)
    assert llama.forward._cache_size() <= compiled + 1 and sorted(engine.free) == list(range(24))
    assert [len(request.answer) for request in logits] == [new for _, new in LENGTHS]
    with torch.no_grad():
        want = [model[1](torch.tensor([[*x.prompt, *x.answer[:-1]]])).logits[0, -len(x.answer) :] for x in logits]
    return abs(np.concatenate(list(logits.values())) - np.concatenate(want)).max() / abs(np.concatenate(want)).max()


def test_the_loop_computes_what_transformers_does_and_compiles_once(model):
    with jax.default_matmul_precision("highest"):
        assert serve(model, FP32, "xla") < 5e-5


def test_a_calibrated_cache_is_close(model, monkeypatch):
    monkeypatch.setitem(llama.CACHE_TYPES, "int8", llama.CacheType("int8", "channel", zero_points=True))
    assert 1e-3 < serve(model, FP32, "xla", "int8") < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("cache", llama.CACHE_TYPES)
def test_the_kernels_err_no_more_than_xla(model, cache):
    rounding = serve(model, BF16, "xla", cache)  # what bfloat16 and the cache's type cost the whole model
    assert serve(model, BF16, "mosaic", cache) <= 2 * rounding and (cache != "plain" or rounding < 0.05)
