"""One attention layer of DeepSeek-V3 with random weights: a prompt in two chunks, and then decode.

The weights have the names and shapes of transformers' `DeepseekV3Attention`.
"""

import argparse
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jattn

type Weights = dict[str, Array]

YARN = {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}


@dataclass(frozen=True)
class Config:
    hidden: int = 7168
    heads: int = 128
    q_rank: int = 1536
    latent_dim: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    v_dim: int = 128
    scale: float = 192**-0.5 * (1 + 0.1 * YARN["mscale_all_dim"] * math.log(YARN["factor"])) ** 2


class Layer(NamedTuple):
    weights: Weights
    tables: tuple[Array, Array]


class Batch(NamedTuple):
    """The new tokens of all requests, packed."""

    x: Any
    cu_seqlens: Any
    kv_lens: Any
    page_table: Any


@functools.partial(jax.jit, static_argnames=("config", "continued", "backend"), donate_argnames="cache")
def prefill(
    config: Config, layer: Layer, cache: jattn.LatentCache, batch: Batch, *, continued: bool, backend: Any = None
) -> tuple[Array, jattn.LatentCache]:
    """The new tokens attend to each other at dims 192 and 128, which takes 3.4 times less arithmetic than absorbed."""
    q_nope, q_rope, latent, k_rope, cache = _append(config, layer, cache, batch, backend)
    k, v = (jnp.einsum("tl,hdl->thd", latent, up) for up in _up_projections(config, layer))
    q = jnp.concatenate([q_nope, q_rope], axis=-1)
    offsets = batch.cu_seqlens
    options = {"scale": config.scale, "return_lse": True, "backend": backend}
    out, lse = jattn.varlen_attention(q, k, v, offsets, offsets, k_rope=k_rope, causal=True, **options)
    if continued:  # every new token sees the whole cached prefix, which may be empty
        prefix = batch._replace(kv_lens=batch.kv_lens - jnp.diff(offsets))
        earlier, earlier_lse = _absorbed(config, layer, cache, prefix, q_nope, q_rope, causal=False, **options)
        out, _ = jattn.merge_states([earlier, out], [earlier_lse, lse], backend=backend)
    return _output(layer, out), cache


@functools.partial(jax.jit, static_argnames=("config", "backend"), donate_argnames="cache")
def decode(
    config: Config, layer: Layer, cache: jattn.LatentCache, batch: Batch, *, backend: Any = None
) -> tuple[Array, jattn.LatentCache]:
    """For one token of each request, or a few drafts."""
    q_nope, q_rope, _, _, cache = _append(config, layer, cache, batch, backend)
    out, _ = _absorbed(
        config, layer, cache, batch, q_nope, q_rope, scale=config.scale, return_lse=True, backend=backend
    )
    return _output(layer, out), cache


def _append(config: Config, layer: Layer, cache: jattn.LatentCache, batch: Batch, backend: Any) -> tuple[Any, ...]:
    w = layer.weights
    q = _normed(batch.x @ w["q_a_proj"].T, w["q_a_layernorm"]) @ w["q_b_proj"].T
    q_nope, q_rope = jnp.split(q.reshape(len(q), config.heads, -1), [config.nope_dim], axis=-1)
    latent, k_rope = jnp.split(batch.x @ w["kv_a_proj_with_mqa"].T, [config.latent_dim], axis=-1)
    latent = _normed(latent, w["kv_a_layernorm"])
    places = (batch.page_table, batch.kv_lens)
    q_rope, k_rope, cache = jattn.mla_append(
        cache, q_rope, latent, k_rope, *layer.tables, *places, cu_seqlens=batch.cu_seqlens, backend=backend
    )
    return q_nope, q_rope, latent, k_rope, cache


def _absorbed(
    config: Config, layer: Layer, cache: jattn.LatentCache, batch: Batch, q_nope: Array, q_rope: Array, **options: Any
) -> tuple[Array, Array]:
    """K's projection moves onto the queries and V's onto the output, so the cache is never expanded."""
    k_up, v_up = _up_projections(config, layer)
    q_latent = jnp.einsum("thd,hdl->thl", q_nope, k_up)
    places = (batch.page_table, batch.kv_lens)
    out, lse = jattn.mla_attention(q_latent, q_rope, cache, *places, cu_seqlens_q=batch.cu_seqlens, **options)
    return jnp.einsum("thl,hdl->thd", out, v_up), lse


def _up_projections(config: Config, layer: Layer) -> list[Array]:
    both = layer.weights["kv_b_proj"].reshape(config.heads, -1, config.latent_dim)
    return jnp.split(both, [config.nope_dim], axis=1)


def _output(layer: Layer, out: Array) -> Array:
    return out.reshape(len(out), -1) @ layer.weights["o_proj"].T


def _normed(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


def random_weights(config: Config, dtype: Any) -> Weights:
    shapes = {
        "q_a_proj": (config.q_rank, config.hidden),
        "q_b_proj": (config.heads * (config.nope_dim + config.rope_dim), config.q_rank),
        "kv_a_proj_with_mqa": (config.latent_dim + config.rope_dim, config.hidden),
        "kv_b_proj": (config.heads * (config.nope_dim + config.v_dim), config.latent_dim),
        "o_proj": (config.hidden, config.heads * config.v_dim),
    }
    rng = np.random.default_rng(0)
    norms = {"q_a_layernorm": config.q_rank, "kv_a_layernorm": config.latent_dim}
    weights = {name: rng.standard_normal(shape, np.float32) * shape[1] ** -0.5 for name, shape in shapes.items()}
    weights |= {name: rng.uniform(0.5, 1.5, size) for name, size in norms.items()}
    return {name: jnp.asarray(x, dtype) for name, x in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=Config.heads)
    parser.add_argument("--hidden", type=int, default=Config.hidden)
    config = Config(**vars(parser.parse_args()))
    chunks = (96, 32, 1, 1, 1)
    layer = Layer(random_weights(config, jnp.bfloat16), jattn.rotary_tables(sum(chunks), config.rope_dim, yarn=YARN))
    x = jax.random.normal(jax.random.key(0), (sum(chunks), config.hidden), jnp.bfloat16)
    table = jnp.array([[2, 0, 3]])

    def batch(start: int, end: int) -> Batch:
        return Batch(x[start:end], jnp.array([0, end - start]), jnp.array([end]), table)

    whole, _ = prefill(config, layer, jattn.LatentCache.empty(4, 64, jnp.bfloat16), batch(0, len(x)), continued=False)
    cache = jattn.LatentCache.empty(4, 64, jnp.bfloat16)
    start = 0
    for size in chunks:
        step: Any = decode if size == 1 else functools.partial(prefill, continued=start > 0)
        out, cache = step(config, layer, cache, batch(start, start + size))
        got, want = (np.asarray(y, np.float32) for y in (out, whole[start : start + size]))
        difference = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"{'decode' if size == 1 else 'prefill'} of {size} on {start} cached: {difference:.2%} from one prefill")
        start += size


if __name__ == "__main__":
    main()
