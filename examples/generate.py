"""Answers several prompts in one batch with SmolLM2, in plain JAX, on a paged KV cache.

python examples/generate.py "What is the capital of France?" "Name three colours."
"""

import argparse
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jattn

PAGE_SIZE = 16
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Explain in one sentence, to someone who has never used a computer, what a GPU is good at.",
]

type Weights = dict[str, Any]


@dataclass(frozen=True)
class Config:
    """Of a Llama-style model."""

    layers: int
    kv_heads: int
    head_dim: int
    rope_base: float
    norm_epsilon: float


class Batch(NamedTuple):
    """The new tokens of all requests, packed."""

    tokens: Any
    positions: Any
    cu_seqlens: Any
    kv_lens: Any
    page_table: Any


def load(folder: Path, dtype: Any) -> tuple[Config, Weights]:
    """Reads a checkpoint in transformers' format. The layers' weights are stacked, for `lax.scan`."""
    from safetensors.flax import load_file

    raw = json.loads((folder / "config.json").read_text())
    rope = raw.get("rope_parameters") or raw
    plain = rope.get("rope_type", "default") == "default" and raw.get("hidden_act", "silu") == "silu"
    if raw["model_type"] != "llama" or not plain or any(map(raw.get, ("rope_scaling", "attention_bias", "mlp_bias"))):
        raise ValueError(f"{folder} must hold a Llama-style model with SiLU, no biases and no rotary scaling")
    head_dim = raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
    config = Config(
        raw["num_hidden_layers"], raw["num_key_value_heads"], head_dim, rope["rope_theta"], raw["rms_norm_eps"]
    )
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{folder} holds no .safetensors file")
    tensors = {name: x.astype(dtype) for file in files for name, x in load_file(file).items()}
    names = [name.removeprefix("model.layers.0.") for name in tensors if name.startswith("model.layers.0.")]
    layers = {
        name.split(".")[-2]: jnp.stack([tensors[f"model.layers.{i}.{name}"] for i in range(config.layers)])
        for name in names
    }
    embedding = tensors["model.embed_tokens.weight"]
    return config, {
        "embedding": embedding,
        "head": tensors.get("lm_head.weight", embedding),
        "norm": tensors["model.norm.weight"],
        "layers": layers,
    }


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + epsilon)).astype(x.dtype) * weight


def rotate(x: Array, positions: Array, base: float) -> Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    angle = positions[:, None, None] * base ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("config", "backend"), donate_argnames="cache")
def step(
    config: Config, weights: Weights, cache: jattn.PagedKVCache, batch: Batch, backend: Any
) -> tuple[Array, jattn.PagedKVCache]:
    """Runs any mix of prompts and decodes. Returns the logits of each request's last token, and the cache."""

    def layer(carry: tuple[Array, jattn.PagedKVCache], inputs: tuple[Array, Weights]) -> tuple[Any, None]:
        (x, cache), (number, w) = carry, inputs
        table = batch.page_table + number * (cache.num_pages // config.layers)  # the layers share one cache
        h = rms_norm(x, w["input_layernorm"], config.norm_epsilon)
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, config.head_dim) for name in "qkv")
        q, k = (rotate(y, batch.positions, config.rope_base) for y in (q, k))

        cache = jattn.append_kv(cache, k, v, table, batch.kv_lens, cu_seqlens=batch.cu_seqlens, backend=backend)
        out = jattn.paged_attention(q, cache, table, batch.kv_lens, cu_seqlens_q=batch.cu_seqlens, backend=backend)

        x += out.reshape(len(x), -1) @ w["o_proj"].T
        h = rms_norm(x, w["post_attention_layernorm"], config.norm_epsilon)
        return (x + (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T, cache), None

    (x, cache), _ = lax.scan(
        layer, (weights["embedding"][batch.tokens], cache), (jnp.arange(config.layers), weights["layers"])
    )
    last = rms_norm(x[batch.cu_seqlens[1:] - 1], weights["norm"], config.norm_epsilon)
    return jnp.dot(last, weights["head"].T, preferred_element_type=jnp.float32), cache


class Requests:
    """Keeps the cache and the lengths of a batch of requests, each with room for `capacity` tokens."""

    def __init__(self, config: Config, weights: Weights, count: int, capacity: int, backend: str | None = None) -> None:
        self.config, self.weights, self.backend, self.capacity = config, weights, backend, capacity
        self.lengths = np.zeros(count, np.int32)
        self.table = np.arange(count * -(-capacity // PAGE_SIZE)).reshape(count, -1)
        shape = config.layers * self.table.size, PAGE_SIZE, config.kv_heads, config.head_dim
        self.cache = jattn.PagedKVCache.empty(*shape, weights["embedding"].dtype)

    def feed(self, new: Sequence[Sequence[int]]) -> Array:
        """Takes at least one token for each request, and returns the logits of the next."""
        counts = np.array([len(tokens) for tokens in new])
        lengths = self.lengths + counts
        if counts.min() < 1 or lengths.max() > self.capacity:
            raise ValueError(f"each request needs a new token and has room for {self.capacity}, got lengths {lengths}")
        positions = np.concatenate([np.arange(*span) for span in zip(self.lengths, lengths, strict=True)])
        batch = Batch(np.concatenate(new), positions, np.cumsum([0, *counts]), lengths, self.table)
        logits, self.cache = step(self.config, self.weights, self.cache, batch, self.backend)
        self.lengths = lengths
        return logits


def greedy(requests: Requests, prompts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yields the next token of every request, again and again."""
    while True:
        tokens = np.asarray(requests.feed(prompts).argmax(axis=-1)).tolist()
        yield tokens
        prompts = [[token] for token in tokens]


def main() -> None:
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: float32 on a CPU, else bfloat16"
    )
    parser.add_argument("--backend", choices=["mosaic", "xla"])
    options = parser.parse_args()
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    try:
        folder = Path(options.model)
        if not folder.is_dir():
            folder = Path(
                snapshot_download(options.model, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"])
            )
        config, weights = load(folder, options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load --model {options.model}: {error}")

    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    requests = Requests(config, weights, len(prompts), max(map(len, prompts)) + options.max_new_tokens, options.backend)
    answers: list[list[int]] = [[] for _ in prompts]
    for _, tokens in zip(range(options.max_new_tokens), greedy(requests, prompts), strict=False):
        for answer, token in zip(answers, tokens, strict=True):
            if tokenizer.eos_token_id not in answer:
                answer.append(token)
        if all(tokenizer.eos_token_id in answer for answer in answers):
            break
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
