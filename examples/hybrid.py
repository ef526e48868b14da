"""A byte-level language model in Flax NNX, in the manner of Qwen3-Next: Gated DeltaNet between gated softmax layers.

The model leaves the mixing of tokens to a `Mixer`, so the same weights train on packed text and serve from a cache.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jattn

BYTES = 256
PAGE_SIZE = 16
TAPS = 4  # of the convolution


@dataclass(frozen=True)
class Config:
    layers: int = 4
    heads: int = 4
    head_dim: int = 64
    period: int = 4  # the last of so many layers is a softmax one
    dtype: Any = jnp.bfloat16  # of activations. Weights are float32

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_heads(self) -> int:
        """Two heads share their keys: two of q in a softmax layer, and two of v in the others."""
        return self.heads if self.heads % 2 else self.heads // 2

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def channels(self) -> int:
        """The convolution takes q, k and v side by side."""
        return 2 * self.key_width + self.width

    def is_softmax(self, layer: int) -> bool:
        return layer % self.period == self.period - 1

    def linear(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
        return nnx.Linear(inputs, outputs, use_bias=False, dtype=self.dtype, rngs=rngs)

    def by_head(self, x: Array) -> Array:
        return x.reshape(len(x), -1, self.head_dim)


class Mixer(Protocol):
    """It takes packed tokens: q, k and v of [tokens, heads, dim], x of [tokens, channels], gates of [tokens, heads]."""

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array: ...

    def convolve(self, layer: int, x: Array, kernel: Array) -> Array: ...

    def delta_rule(self, layer: int, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array: ...


class GatedSoftmax(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layer = layer
        self.q = config.linear(config.width, config.width, rngs)
        self.kv = config.linear(config.width, 2 * config.key_width, rngs)
        self.gate = config.linear(config.width, config.width, rngs)
        self.q_norm = nnx.RMSNorm(config.head_dim, dtype=config.dtype, rngs=rngs)
        self.k_norm = nnx.RMSNorm(config.head_dim, dtype=config.dtype, rngs=rngs)

    def __call__(self, x: Array, mixer: Mixer) -> Array:
        q = self.config.by_head(self.q(x))
        k, v = jnp.split(self.config.by_head(self.kv(x)), 2, axis=1)
        out = mixer.softmax(self.layer, self.q_norm(q), self.k_norm(k), v)
        return out.reshape(x.shape) * nnx.sigmoid(self.gate(x))


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layer = layer
        self.qkv = config.linear(config.width, config.channels, rngs)
        self.gates = config.linear(config.width, 2 * config.heads, rngs)
        self.gate = config.linear(config.width, config.width, rngs)
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), (config.channels, TAPS)) * TAPS**-0.5)
        # At first, heads remember from a few tokens to a few hundred.
        self.log_rate = nnx.Param(jnp.linspace(np.log(1 / 2), np.log(1 / 256), config.heads))
        self.step_bias = nnx.Param(jnp.zeros(config.heads))
        # A document's first output is q.k times v. With a small epsilon, its gradient explodes where q.k is near 0.
        self.norm = nnx.RMSNorm(config.head_dim, epsilon=1e-3, dtype=config.dtype, rngs=rngs)

    def __call__(self, x: Array, mixer: Mixer) -> Array:
        config = self.config
        qkv = mixer.convolve(self.layer, self.qkv(x), self.kernel[...])
        q, k, v = jnp.split(config.by_head(qkv), [config.key_heads, 2 * config.key_heads], axis=1)
        step, strength = jnp.split(self.gates(x).astype(jnp.float32), 2, axis=1)
        decay = jnp.exp(self.log_rate[...]) * nnx.softplus(step + self.step_bias[...])
        out = mixer.delta_rule(self.layer, q, k, v, decay, nnx.sigmoid(strength))
        return self.norm(out).reshape(x.shape) * nnx.silu(self.gate(x))


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        width = config.width
        self.before_mixing = nnx.RMSNorm(width, dtype=config.dtype, rngs=rngs)
        self.mixing = (GatedSoftmax if config.is_softmax(layer) else GatedDeltaNet)(config, layer, rngs)
        self.out = config.linear(width, width, rngs)
        self.before_mlp = nnx.RMSNorm(width, dtype=config.dtype, rngs=rngs)
        self.up = config.linear(width, 6 * width, rngs)
        self.down = config.linear(3 * width, width, rngs)

    def __call__(self, x: Array, mixer: Mixer) -> Array:
        x += self.out(self.mixing(self.before_mixing(x), mixer))
        gate, up = jnp.split(self.up(self.before_mlp(x)), 2, axis=1)
        return x + self.down(nnx.silu(gate) * up)


class Model(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(BYTES, config.width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.blocks = nnx.List([Block(config, layer, rngs) for layer in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.head = config.linear(config.width, BYTES, rngs)

    def __call__(self, tokens: Array, mixer: Mixer) -> Array:
        """Returns the next byte's logits."""
        x = self.embed(tokens).astype(self.config.dtype)
        for block in self.blocks:
            x = block(x, mixer)
        return self.head(self.norm(x)).astype(jnp.float32)


class Documents(NamedTuple):
    """Mixes within each document of a packed row, whose tokens lie along the mesh axis "sequence"."""

    offsets: Array  # of the whole row
    positions: Array  # of this device's tokens
    tables: tuple[Array, Array]
    backend: Any

    @property
    def options(self) -> dict[str, Any]:
        return {"axis_name": "sequence", "cu_seqlens": self.offsets, "backend": self.backend}

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        q, k = (jattn.apply_rotary(x, *self.tables, positions=self.positions, backend=self.backend) for x in (q, k))
        out: Array = jattn.ring_attention(q, k, v, causal=True, **self.options)
        return out

    def convolve(self, layer: int, x: Array, kernel: Array) -> Array:
        return jattn.ring_causal_conv(x, kernel, activation="silu", **self.options)[0]

    def delta_rule(self, layer: int, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array:
        return jattn.ring_linear_attention(q, k, v, decay, beta=beta, normalize=True, **self.options)[0]


class Requests(NamedTuple):
    """Continues requests. Request b has slot b of each pool, and the b-th run of each cache's pages."""

    memory: list[dict[str, Any]]  # each layer's cache or its two pools, which are replaced as it runs
    offsets: Array
    lengths: Array  # with the new tokens
    tables: tuple[Array, Array]
    backend: Any

    @staticmethod
    def allocate(config: Config, requests: int, longest: int) -> list[dict[str, Any]]:
        pages = requests * -(-longest // PAGE_SIZE)
        dim = config.head_dim
        return [
            {"cache": jattn.PagedKVCache.empty(pages, PAGE_SIZE, config.key_heads, dim, config.dtype)}
            if config.is_softmax(layer)
            else {
                "inputs": jnp.zeros((requests, TAPS - 1, config.channels), config.dtype),
                "states": jnp.zeros((requests, config.heads, dim, dim), jnp.float32),
            }
            for layer in range(config.layers)
        ]

    @property
    def options(self) -> dict[str, Any]:
        return {"slots": np.arange(len(self.lengths)), "cu_seqlens": self.offsets, "backend": self.backend}

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        own = self.memory[layer]
        pages = np.arange(own["cache"].num_pages).reshape(len(self.lengths), -1), self.lengths
        q, own["cache"] = jattn.rotary_append_kv(
            own["cache"], q, k, v, *self.tables, *pages, cu_seqlens=self.offsets, backend=self.backend
        )
        return jattn.paged_attention(q, own["cache"], *pages, cu_seqlens_q=self.offsets, backend=self.backend)

    def convolve(self, layer: int, x: Array, kernel: Array) -> Array:
        own = self.memory[layer]
        out, own["inputs"] = jattn.segmented_causal_conv(x, kernel, own["inputs"], activation="silu", **self.options)
        return out

    def delta_rule(self, layer: int, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array:
        own = self.memory[layer]
        out, own["states"] = jattn.segmented_linear_attention(
            q, k, v, decay, own["states"], beta=beta, normalize=True, **self.options
        )
        return out


def generate(model: Model, prompts: list[bytes], count: int, temperature: float, backend: Any) -> tuple[Any, Any]:
    """Returns `count` more bytes for each prompt, and the logits that they were drawn from."""
    config = model.config
    graph, weights = nnx.split(model)
    lengths = np.array([len(x) for x in prompts])
    tables = jattn.rotary_tables(longest := int(lengths.max()) + count, config.head_dim)

    @functools.partial(jax.jit, donate_argnames="memory")
    def step(weights: Any, memory: list[Any], tokens: Any, offsets: Any, lengths: Any, key: Array) -> Any:
        logits = nnx.merge(graph, weights)(tokens, Requests(memory, offsets, lengths, tables, backend))
        last = logits[offsets[1:] - 1]
        return memory, last, jnp.argmax(last + temperature * jax.random.gumbel(key, last.shape), axis=-1)

    memory = Requests.allocate(config, len(prompts), longest)
    made = []
    tokens = np.array(list(b"".join(prompts)))
    offsets = np.cumsum([0, *lengths])
    for i in range(count):
        memory, logits, tokens = step(weights, memory, tokens, offsets, lengths + i, jax.random.key(i))
        made.append((tokens, logits))
        offsets = np.arange(len(prompts) + 1)
    new, logits = (np.stack(x, axis=1) for x in zip(*made, strict=True))
    return [bytes(row.tolist()) for row in new], logits
