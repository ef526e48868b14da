"""A Llama-style model in plain JAX, whose layers share one paged cache."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jattn

PAGE_SIZE = 16

type Weights = dict[str, Any]


class CacheType(NamedTuple):
    """`k` and `v` each have a scale per head or per channel, which is calibrated, or per token."""

    dtype: Any
    k: Any = "token"
    v: Any = "token"
    zero_points: bool = False


CACHE_TYPES = {
    "plain": None,
    "fp8": CacheType("float8_e4m3fn", "head", "head"),
    "int8": CacheType("int8", "token", "token"),
    "int4": CacheType("int4", "channel", "token", zero_points=True),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Of a Llama-style model."""

    layers: int
    kv_heads: int
    head_dim: int
    rope_base: float
    norm_epsilon: float


class Batch(NamedTuple):
    """The new tokens of all requests, packed. Rows after the last offset are padding."""

    tokens: Any
    cu_seqlens: Any
    kv_lens: Any
    page_table: Any


class Memory(NamedTuple):
    """Layer i has the i-th share of the cache's pages."""

    cache: jattn.PagedKVCache
    codings: dict[str, Array]  # calibrated scales and zero points, stacked over the layers
    tables: tuple[Array, Array]  # of the rotary embedding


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


@functools.partial(jax.jit, static_argnames=("config", "backend"), donate_argnames="memory")
def forward(config: Config, weights: Weights, memory: Memory, batch: Batch, backend: Any) -> tuple[Array, Memory]:
    """Runs any mix of prompts and decodes. Returns each token's last hidden state."""
    pages = memory.cache.num_pages // config.layers

    def layer(carry: tuple[Array, jattn.PagedKVCache], inputs: Any) -> tuple[Any, None]:
        x, shared = carry
        number, w, codings = inputs
        cache = dataclasses.replace(shared, **codings)
        places = jnp.where(batch.page_table < 0, -1, batch.page_table + number * pages), batch.kv_lens
        h = rms_norm(x, w["input_layernorm"], config.norm_epsilon)
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, config.head_dim) for name in "qkv")

        q, cache = jattn.rotary_append_kv(
            cache, q, k, v, *memory.tables, *places, cu_seqlens=batch.cu_seqlens, backend=backend
        )
        out = jattn.paged_attention(q, cache, *places, cu_seqlens_q=batch.cu_seqlens, backend=backend)

        x += out.reshape(len(x), -1) @ w["o_proj"].T
        h = rms_norm(x, w["post_attention_layernorm"], config.norm_epsilon)
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        return (x, dataclasses.replace(cache, **{name: getattr(shared, name) for name in codings})), None

    layers = jnp.arange(config.layers), weights["layers"], memory.codings
    (x, cache), _ = lax.scan(layer, (weights["embedding"][batch.tokens], memory.cache), layers)
    return rms_norm(x, weights["norm"], config.norm_epsilon), memory._replace(cache=cache)


@jax.jit
def logits(weights: Weights, hidden: Array, rows: Array) -> Array:
    return jnp.dot(hidden[rows], weights["head"].T, preferred_element_type=jnp.float32)


def alone(tokens: Sequence[int]) -> Batch:
    """One prompt, in the first pages."""
    count = len(tokens)
    return Batch(np.array(tokens), np.array([0, count]), np.array([count]), np.arange(-(-count // PAGE_SIZE))[None])


def allocate(
    config: Config, weights: Weights, pages: int, length: int, kind: CacheType | None = None, sample: Sequence[int] = ()
) -> Memory:
    """`pages` for each layer, and requests of up to `length`. Scales are calibrated on the `sample` tokens."""
    shape = config.layers * pages, PAGE_SIZE, config.kv_heads, config.head_dim
    tables = jattn.rotary_tables(length, config.head_dim, base=config.rope_base)
    if kind is None:
        return Memory(jattn.PagedKVCache.empty(*shape, weights["embedding"].dtype), {}, tables)
    per_token: dict[str, Any] = {}
    codings: dict[str, Array] = {}
    for name, per in (("k", kind.k), ("v", kind.v)):
        names = [f"{name}_scale", f"{name}_zero"][: 1 + kind.zero_points]
        if per == "token":
            per_token |= dict.fromkeys(names, "per_token")
        else:
            calibrate = functools.partial(jattn.calibrate_kv, dtype=kind.dtype, per=per, zero_points=kind.zero_points)
            found = jax.vmap(calibrate)(*_keys_and_values(config, weights, sample))
            codings |= {name: found[name] for name in names}
    return Memory(jattn.PagedKVCache.empty(*shape, kind.dtype, **per_token), codings, tables)


def _keys_and_values(config: Config, weights: Weights, tokens: Sequence[int]) -> list[Array]:
    """[layers, tokens, heads, dim], as a plain cache holds them."""
    batch = alone(tokens)
    _, (cache, *_) = forward(
        config, weights, allocate(config, weights, batch.page_table.size, len(tokens)), batch, None
    )
    return [x.reshape(config.layers, -1, *x.shape[2:])[:, : len(tokens)] for x in (cache.k, cache.v)]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: float32 on a CPU, else bfloat16"
    )
    parser.add_argument("--backend", choices=["mosaic", "mosaic_mma", "xla"])


def from_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[Config, Weights, Any]:
    """With the tokenizer."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    try:
        folder = Path(options.model)
        if not folder.is_dir():
            folder = Path(
                snapshot_download(options.model, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"])
            )
        config, weights = load(folder, options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))
        return config, weights, AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load --model {options.model}: {error}")


def reference_text(*topics: str) -> str:
    """From Python's language reference, which comes with every interpreter."""
    from pydoc_data.topics import topics as texts

    return "\n".join(texts[topic] for topic in topics)


def calibration_tokens(tokenizer: Any, length: int) -> list[int]:
    """Rotated keys change with their position, so the sample is as long as a request can be."""
    chat = [{"role": "user", "content": reference_text("import", "specialnames")[:20_000]}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    return np.resize(tokens, max(length, 512)).tolist()
