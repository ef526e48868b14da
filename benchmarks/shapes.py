"""Shapes from real models, away from the main workloads."""

from typing import Any

import numpy as np

from benchmarks.latent import Absorbed
from benchmarks.workloads import Linear, Softmax, Training

# Heads, KV heads and head dim, and the window of the layers that have one.
_MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"heads": 12, "kv_heads": 12, "dim": 64},
    "bert": {"heads": 16, "kv_heads": 16, "dim": 64, "causal": False},
    "llama-1b": {"heads": 32, "kv_heads": 8, "dim": 64},
    "gpt-oss": {"heads": 64, "kv_heads": 8, "dim": 64, "window": 128},
    "siglip": {"heads": 16, "kv_heads": 16, "dim": 72, "causal": False},
    "phi2": {"heads": 32, "kv_heads": 32, "dim": 80},
    "phi3": {"heads": 32, "kv_heads": 32, "dim": 96},
    "llama-8b": {"heads": 32, "kv_heads": 8, "dim": 128},
    "llama-70b-tp8": {"heads": 8, "kv_heads": 1, "dim": 128},
    "mistral": {"heads": 32, "kv_heads": 8, "dim": 128, "window": 4096},
    "qwen2": {"heads": 28, "kv_heads": 4, "dim": 128},
    "qwen3": {"heads": 64, "kv_heads": 4, "dim": 128},
    "gemma2": {"heads": 16, "kv_heads": 8, "dim": 256},
    "gemma3": {"heads": 16, "kv_heads": 8, "dim": 256, "window": 1024},
    "qwen3-next": {"heads": 16, "kv_heads": 2, "dim": 256},
}

_PROMPTS = {
    "gpt2": ["512x128"],
    "bert": ["32x512"],
    "llama-1b": ["2x8192"],
    "gpt-oss": ["4x4096"],
    "siglip": ["32x1024"],
    "phi2": ["8x2048"],
    "phi3": ["4x4096"],
    "llama-8b": ["1x128", "1x1024", "128x128", "64x~256"],
    "llama-70b-tp8": ["1x131072"],
    "mistral": ["1x16384"],
    "qwen2": ["4x2048"],
    "qwen3": ["2x4096"],
    "gemma2": ["2x4096"],
    "gemma3": ["2x8192"],
    "qwen3-next": ["1x16384"],
}
_TRAINED = {
    "gpt2": ["512x128"],
    "bert": ["32x512"],
    "llama-1b": ["2x8192"],
    "gpt-oss": ["4x4096"],
    "phi3": ["4x4096"],
    "llama-8b": ["1x1024", "64x~256"],
    "mistral": ["1x16384"],
    "qwen3": ["2x4096"],
    "gemma2": ["2x4096"],
}
_DECODES = {
    "gpt2": ["512x128"],
    "llama-1b": ["64x4096"],
    "gpt-oss": ["256x2048"],
    "phi3": ["16x2048"],
    "llama-8b": ["1x128", "1x4096", "8x2048", "512x256", "64x~2048"],
    "llama-70b-tp8": ["1x131072", "128x4096"],
    "mistral": ["16x16384"],
    "qwen2": ["32x8192"],
    "qwen3": ["64x4096"],
    "gemma2": ["32x4096"],
    "qwen3-next": ["8x32768"],
}
_CHUNKS = [(4, "32x4096"), (16, "4x16384"), (128, "1x32768"), (512, "1x65536")]  # new tokens, for llama-8b


def _lengths(size: str) -> tuple[int, ...]:
    """ "64x~256" is 64 lengths that are spread log-normally about 256."""
    batch, length = map(int, size.replace("~", "").split("x"))
    spread = np.random.default_rng(0).lognormal(size=batch) if "~" in size else np.ones(batch)
    return tuple(int(n) for n in np.ceil(length * spread))


def _prompt(model: str, size: str) -> Softmax:
    return Softmax(_lengths(size), _lengths(size), **_MODELS[model])


def _paged(model: str, size: str, tokens: int = 1) -> Softmax:
    return Softmax((tokens,) * len(_lengths(size)), _lengths(size), 16, **_MODELS[model])


def _each(sizes: dict[str, list[str]]) -> list[tuple[str, str]]:
    return [(model, size) for model in sizes for size in sizes[model]]


SHAPES: dict[str, Softmax | Training | Absorbed | Linear] = {
    **{f"prefill/{model}/{size}": _prompt(model, size) for model, size in _each(_PROMPTS)},
    **{f"train/{model}/{size}": Training(_prompt(model, size)) for model, size in _each(_TRAINED)},
    **{f"decode/{model}/{size}": _paged(model, size) for model, size in _each(_DECODES)},
    **{f"chunk/{tokens}/{size}": _paged("llama-8b", size, tokens) for tokens, size in _CHUNKS},
    **{
        f"latent/{heads}/{size}": Absorbed(_lengths(size), heads)
        for heads, size in [(128, "1x4096"), (16, "512x512"), (64, "8x32768")]
    },
    "scan/128/1x2048": Linear(1, 2048, 32),
    "scan/128/128x128": Linear(128, 128, 32),
    "scan/64/8x4096": Linear(8, 4096, 32, dim=64),
    "scan/256/4x4096": Linear(4, 4096, 8, dim=256),
    "step/128/1": Linear(1, 1, 32),
    "step/64/512": Linear(512, 1, 32, dim=64),
}
