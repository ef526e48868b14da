"""A byte-level language model in Flax NNX, with linear layers between its softmax ones.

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
    def decay(self) -> Any:
        """Heads remember from a few tokens to a few hundred."""
        return np.geomspace(1 / 2, 1 / 256, self.heads, dtype=np.float32)

    def is_softmax(self, layer: int) -> bool:
        return layer % self.period == self.period - 1

    def kv_heads(self, layer: int) -> int:
        return self.heads // 2 if self.is_softmax(layer) and self.heads % 2 == 0 else self.heads


class Mixer(Protocol):
    """On packed [tokens, heads, dim] arrays."""

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array: ...

    def linear(self, layer: int, q: Array, k: Array, v: Array) -> Array: ...


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=config.dtype, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, dtype=config.dtype, rngs=rngs)
        width = config.width
        kv_width = config.kv_heads(layer) * config.head_dim
        self.config = config
        self.layer = layer
        self.before_mixing = norm(width)
        self.before_mlp = norm(width)
        # A document's first output is q.k times v. With a small epsilon, its gradient explodes where q.k is near 0.
        self.after_mixing = norm(config.head_dim, epsilon=1e-2)
        self.q = linear(width, width)
        self.k = linear(width, kv_width)
        self.v = linear(width, kv_width)
        self.out = linear(width, width)
        self.up = linear(width, 4 * width)
        self.down = linear(4 * width, width)

    def __call__(self, x: Array, mixer: Mixer) -> Array:
        normed = self.before_mixing(x)
        q, k, v = (project(normed).reshape(len(x), -1, self.config.head_dim) for project in (self.q, self.k, self.v))
        if self.config.is_softmax(self.layer):
            mixed = mixer.softmax(self.layer, q, k, v)
        else:
            mixed = mixer.linear(self.layer, nnx.silu(q), nnx.silu(k), v)
        x += self.out(self.after_mixing(mixed).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.before_mlp(x))))


class Model(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(BYTES, config.width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.blocks = nnx.List([Block(config, layer, rngs) for layer in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.head = nnx.Linear(config.width, BYTES, use_bias=False, dtype=config.dtype, rngs=rngs)

    def __call__(self, tokens: Array, mixer: Mixer) -> Array:
        """Returns the next byte's logits."""
        x = self.embed(tokens).astype(self.config.dtype)
        for block in self.blocks:
            x = block(x, mixer)
        return self.head(self.norm(x)).astype(jnp.float32)


class Documents(NamedTuple):
    """Mixes within each document of a packed row, whose tokens lie along the mesh axis "sequence"."""

    config: Config
    offsets: Array  # of the whole row
    positions: Array  # of this device's tokens
    tables: tuple[Array, Array]
    backend: Any

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        q, k = (jattn.apply_rotary(x, *self.tables, positions=self.positions, backend=self.backend) for x in (q, k))
        return jattn.ring_attention(
            q, k, v, axis_name="sequence", causal=True, cu_seqlens=self.offsets, backend=self.backend
        )

    def linear(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        return jattn.ring_linear_attention(
            q, k, v, self.config.decay, axis_name="sequence", cu_seqlens=self.offsets, backend=self.backend
        )[0]


class Requests(NamedTuple):
    """Continues requests. Request b has slot b of each pool, and the b-th run of each cache's pages."""

    config: Config
    memory: list[Any]  # a cache or a pool for each layer, which is replaced as that runs
    offsets: Array
    lengths: Array  # with the new tokens
    tables: tuple[Array, Array]
    backend: Any

    @staticmethod
    def allocate(config: Config, requests: int, longest: int) -> list[Any]:
        pages = requests * -(-longest // PAGE_SIZE)
        dim = config.head_dim
        return [
            jattn.PagedKVCache.empty(pages, PAGE_SIZE, config.kv_heads(layer), dim, config.dtype)
            if config.is_softmax(layer)
            else jnp.zeros((requests, config.heads, dim, dim), jnp.float32)
            for layer in range(config.layers)
        ]

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        pages = np.arange(self.memory[layer].num_pages).reshape(len(self.lengths), -1), self.lengths
        q, self.memory[layer] = jattn.rotary_append_kv(
            self.memory[layer], q, k, v, *self.tables, *pages, cu_seqlens=self.offsets, backend=self.backend
        )
        return jattn.paged_attention(q, self.memory[layer], *pages, cu_seqlens_q=self.offsets, backend=self.backend)

    def linear(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        slots = np.arange(len(self.lengths))
        out, self.memory[layer] = jattn.segmented_linear_attention(
            q, k, v, self.config.decay, self.memory[layer], slots, cu_seqlens=self.offsets, backend=self.backend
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
        logits = nnx.merge(graph, weights)(tokens, Requests(config, memory, offsets, lengths, tables, backend))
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
