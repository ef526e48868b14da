"""What is timed: bfloat16 and random data, at head dim 128 unless a workload says otherwise."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from tests import oracle

type Inputs = tuple[Any, ...]
type Samples = list[tuple[Any, Any]]
"""Pairs of a part of an output and its float64 value."""

_FLOPS_PER_BYTE = 200  # roughly where a Hopper's limit turns from memory to arithmetic


def _normals(*shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> list[Array]:
    return [jax.random.normal(jax.random.key(i, impl="rbg"), shape, dtype) for i, shape in enumerate(shapes)]


def _offsets(lengths: tuple[int, ...]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


@dataclass(frozen=True)
class Softmax:
    """Dense if all lengths are equal, else packed. With a page size, the keys are in shuffled pages."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int | None = None
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    causal: bool = True

    donated = ()

    @property
    def packed(self) -> bool:
        return len(set(self.q_lens)) > 1

    @property
    def ceiling(self) -> str:
        return "read" if self.flops < _FLOPS_PER_BYTE * self.bytes else "matmul"

    @property
    def flops(self) -> float:
        pairs = sum(q * k - self.causal * q * q / 2 for q, k in zip(self.q_lens, self.kv_lens, strict=True))
        return 4 * pairs * self.heads * self.dim

    @property
    def bytes(self) -> int:
        return 4 * self.dim * (sum(self.q_lens) * self.heads + sum(self.kv_lens) * self.kv_heads)

    def inputs(self) -> Inputs:
        """q, k, v, offsets, and with pages the table and the key lengths."""
        tokens = (sum(self.q_lens),) if self.packed else (len(self.q_lens), self.q_lens[0])
        keys, indices = tokens, [np.array(_offsets(self.q_lens))]
        if self.page_size:
            counts = -(-np.array(self.kv_lens) // self.page_size)
            table = np.zeros((len(counts), counts.max()), int)
            table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
            keys, indices = (int(counts.sum()), self.page_size), [*indices, table, np.array(self.kv_lens)]
        shapes = (*tokens, self.heads, self.dim), *[(*keys, self.kv_heads, self.dim)] * 2
        return *_normals(*shapes), *(jnp.asarray(x, jnp.int32) for x in indices)

    def call(self, q: Array, k: Array, v: Array, offsets: Array, *pages: Array) -> Any:
        options: dict[str, Any] = {"causal": self.causal, "backend": "mosaic"}
        if pages:
            cache = jattn.PagedKVCache(k, v)
            return jattn.paged_attention(q, cache, *pages, cu_seqlens_q=offsets if self.packed else None, **options)
        if self.packed:
            return jattn.varlen_attention(q, k, v, offsets, offsets, **options)
        return jattn.attention(q, k, v, **options)

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        """The last queries of the first and the last request, on the last KV head."""
        group, offsets, samples = self.heads // self.kv_heads, _offsets(self.q_lens), []
        q, out = (x.reshape(-1, self.heads, self.dim) for x in (inputs[0], out))
        for b in {0, len(self.q_lens) - 1}:
            keys = inputs[4][b] if self.page_size else slice(offsets[b], offsets[b + 1]) if self.packed else b
            k, v = (np.asarray(x[keys, ..., -1, :]).reshape(-1, 1, self.dim)[: self.kv_lens[b]] for x in inputs[1:3])
            rows = slice(max(offsets[b], offsets[b + 1] - 40), offsets[b + 1]), slice(-group, None)
            samples.append((out[rows], oracle.attention(np.asarray(q[rows]), k, v, causal=self.causal)[0]))
        return samples


@dataclass(frozen=True)
class Merge:
    shape: tuple[int, ...]

    donated, ceiling, flops = (), "copy", 0

    @property
    def bytes(self) -> int:
        parts, tokens, heads, dim = self.shape
        return (parts + 1) * tokens * heads * (2 * dim + 4)

    def inputs(self) -> Inputs:
        return *_normals(self.shape), *_normals(self.shape[:-1], dtype=jnp.float32)

    def call(self, outs: Array, lses: Array) -> Any:
        return jattn.merge_states(outs, lses, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        return [(out[-8:], oracle.merge(*(np.asarray(x[:, -8:]) for x in inputs))[0])]


@dataclass(frozen=True)
class Linear:
    """One token per request is a step on a donated pool. More is a scan from initial to final states."""

    batch: int
    length: int
    heads: int
    packed: bool = False

    dim, ceiling, flops = 128, "copy", 0

    @property
    def donated(self) -> tuple[int, ...]:
        return (4,) if self.length == 1 else ()

    @property
    def bytes(self) -> int:
        return 8 * self.batch * self.heads * self.dim * (self.length + self.dim)

    def inputs(self) -> Inputs:
        """q, k, v, decay, states, slots and offsets."""
        tokens = (self.batch * self.length,) if self.packed else (self.batch, self.length)
        decay = 2.0 ** (-8.0 * jnp.arange(1, self.heads + 1) / self.heads)
        states = _normals((self.batch, self.heads, self.dim, self.dim), dtype=jnp.float32)
        slots, offsets = jnp.arange(self.batch), jnp.arange(self.batch + 1) * self.length
        return *_normals(*[(*tokens, self.heads, self.dim)] * 3), decay, *states, slots, offsets

    def call(self, q: Array, k: Array, v: Array, decay: Array, states: Array, slots: Array, offsets: Array) -> Any:
        options: dict[str, Any] = {"cu_seqlens": offsets if self.packed else None, "backend": "mosaic"}
        if self.length == 1:
            return jattn.segmented_linear_attention(q, k, v, decay, states, slots, **options)
        return jattn.linear_attention(q, k, v, decay, initial_state=states, **options)

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        """The last request's last head, which forgets slowest."""
        q, k, v, out = (x.reshape(self.batch, self.length, self.heads, -1)[-1, :4096, -1:] for x in (*inputs[:3], out))
        return [(out, oracle.recurrence(*map(np.asarray, (q, k, v, inputs[3][-1:], inputs[4][-1, -1:])))[0])]


type Workload = Softmax | Merge | Linear

_UNEVEN = 8192, 4096, 2048, 1024, 512, 256, 128, 77, 33, 18

WORKLOADS: dict[str, Workload] = {
    "F1": Softmax((4096,) * 4, (4096,) * 4),
    "F2": Softmax((8192,) * 2, (8192,) * 2, heads=16, kv_heads=16, causal=False),
    "F3": Softmax((1024,) * 16, (1024,) * 16, kv_heads=32, dim=64),
    "F4": Softmax(_UNEVEN, _UNEVEN),
    "P1/16": Softmax((1,) * 64, (4096,) * 64, 16),
    "P1/64": Softmax((1,) * 64, (4096,) * 64, 64),
    "P2": Softmax((1,), (131072,), 64),
    "P3": Softmax((1,) * 256, (1024,) * 256, 16),
    "P3/uneven": Softmax((1,) * 129, (1024,) * 128 + (131072,), 16),
    "P5": Softmax((1024,) * 4, (8192,) * 4, 64),
    "P5/8": Softmax((1024,) * 4, (8192,) * 4, 8),
    "P6": Softmax((1024,) * 2 + (1,) * 62, (4096,) * 64, 64),
    "P6/prompts": Softmax((1024,) * 2, (4096,) * 2, 64),
    "P6/decodes": Softmax((1,) * 62, (4096,) * 62, 64),
    "G1": Merge((8, 4096, 32, 128)),
    "L1": Linear(8, 4096, 32),
    "L2": Linear(1, 32768, 16),
    "L3": Linear(256, 1, 32),
    "L3/packed": Linear(256, 1, 32, packed=True),
}
