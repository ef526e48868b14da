"""What is timed: bfloat16 and random data, at head dim 128 unless a workload says otherwise."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from jattn._backends.family import BackendName
from tests.support import oracle

type Inputs = tuple[Any, ...]
type Samples = list[tuple[Any, Any]]
"""Pairs of a part of an output and its float64 value."""

_FLOPS_PER_BYTE = 200  # roughly where a Hopper's limit turns from memory to arithmetic


def normals(*shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> list[Array]:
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
    deterministic: bool = False
    window: int | None = None  # the most keys that a causal query sees
    dtype: str = "bfloat16"
    backend: BackendName = "mosaic"

    trained = 0, 1, 2
    donated = ()

    @property
    def packed(self) -> bool:
        return len(set(self.q_lens)) > 1

    @property
    def ceiling(self) -> str:
        return "read" if self.flops < _FLOPS_PER_BYTE * self.bytes else "matmul"

    @property
    def flops(self) -> float:
        pairs = 0.0
        for q, k in zip(self.q_lens, self.kv_lens, strict=True):
            pairs += np.minimum(np.arange(k - q, k) + 0.5, self.window or k).sum() if self.causal else q * k
        return 4 * pairs * self.heads * self.dim

    @property
    def bytes(self) -> int:
        keys = sum(min(k, q - 1 + (self.window or k)) for q, k in zip(self.q_lens, self.kv_lens, strict=True))
        return 2 * jnp.dtype(self.dtype).itemsize * self.dim * (sum(self.q_lens) * self.heads + keys * self.kv_heads)

    @property
    def mask(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window and (self.window - 1, None)}

    def inputs(self) -> Inputs:
        """q, k, v, offsets, and with pages the table and the key lengths."""
        tokens = (sum(self.q_lens),) if self.packed else (len(self.q_lens), self.q_lens[0])
        keys = tokens
        indices = [np.array(_offsets(self.q_lens))]
        if self.page_size:
            counts = -(-np.array(self.kv_lens) // self.page_size)
            table = np.zeros((len(counts), counts.max()), int)
            table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
            keys = (int(counts.sum()), self.page_size)
            indices = [*indices, table, np.array(self.kv_lens)]
        shapes = (*tokens, self.heads, self.dim), *[(*keys, self.kv_heads, self.dim)] * 2
        return *normals(*shapes, dtype=self.dtype), *(jnp.asarray(x, jnp.int32) for x in indices)

    def call(self, q: Array, k: Array, v: Array, offsets: Array, *pages: Array) -> Any:
        options: dict[str, Any] = self.mask | {"deterministic": self.deterministic, "backend": self.backend}
        if pages:
            cache = jattn.PagedKVCache(k, v)
            return jattn.paged_attention(q, cache, *pages, cu_seqlens_q=offsets if self.packed else None, **options)
        if self.packed:
            return jattn.varlen_attention(q, k, v, offsets, offsets, **options)
        return jattn.attention(q, k, v, **options)

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        """The last queries of the first and the last request, on the last KV head."""
        group = self.heads // self.kv_heads
        offsets = _offsets(self.q_lens)
        samples = []
        q, out = (x.reshape(-1, self.heads, self.dim) for x in (inputs[0], out))
        for b in {0, len(self.q_lens) - 1}:
            keys = inputs[4][b] if self.page_size else slice(offsets[b], offsets[b + 1]) if self.packed else b
            k, v = (np.asarray(x[keys, ..., -1, :]).reshape(-1, 1, self.dim)[: self.kv_lens[b]] for x in inputs[1:3])
            rows = slice(max(offsets[b], offsets[b + 1] - 40), offsets[b + 1]), slice(-group, None)
            samples.append((out[rows], oracle.attention(np.asarray(q[rows]), k, v, **self.mask)[0]))
        return samples

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """The first request's last rows. Only under a causal mask do those keys' gradients need no other queries."""
        end = self.q_lens[0]
        group = self.heads // self.kv_heads
        q, k, v, d_out, *got = (
            np.asarray(x.reshape(-1, *x.shape[-2:])[:end, -(group if x.shape[-2] == self.heads else 1) :])
            for x in (*inputs[:3], inputs[-1], *gradients[:3])
        )
        want = oracle.attention_gradients(q[-200:], k, v, d_out[-200:], np.zeros((1, 1)), **self.mask)
        return [(x[-200:], want[name][-200:]) for name, x in zip("qkv" if self.causal else "q", got, strict=False)]


@dataclass(frozen=True)
class Merge:
    shape: tuple[int, ...]

    donated = ()
    ceiling = "copy"
    flops = 0

    @property
    def bytes(self) -> int:
        parts, tokens, heads, dim = self.shape
        return (parts + 1) * tokens * heads * (2 * dim + 4)

    def inputs(self) -> Inputs:
        return *normals(self.shape), *normals(self.shape[:-1], dtype=jnp.float32)

    def call(self, outs: Array, lses: Array) -> Any:
        return jattn.merge_states(outs, lses, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        return [(out[-8:], oracle.merge(*(np.asarray(x[:, -8:]) for x in inputs))[0])]


@dataclass(frozen=True)
class Linear:
    """One token per request is a step on a donated pool. More is a scan from initial to final states."""

    batch: int
    length: int
    heads: int
    packed: bool = False
    dim: int = 128
    backend: BackendName = "mosaic"

    trained = 0, 1, 2, 4
    ceiling = "copy"
    flops = 0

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
        states = normals((self.batch, self.heads, self.dim, self.dim), dtype=jnp.float32)
        slots = jnp.arange(self.batch)
        offsets = jnp.arange(self.batch + 1) * self.length
        return *normals(*[(*tokens, self.heads, self.dim)] * 3), decay, *states, slots, offsets

    def call(self, q: Array, k: Array, v: Array, decay: Array, states: Array, slots: Array, offsets: Array) -> Any:
        options: dict[str, Any] = {"cu_seqlens": offsets if self.packed else None, "backend": self.backend}
        if self.length == 1:
            return jattn.segmented_linear_attention(q, k, v, decay, states, slots, **options)
        return jattn.linear_attention(q, k, v, decay, initial_state=states, **options)

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        """The last request's last head, which forgets slowest."""
        q, k, v, out = (x.reshape(self.batch, self.length, self.heads, -1)[-1, :8192, -1:] for x in (*inputs[:3], out))
        return [(out, oracle.recurrence(*map(np.asarray, (q, k, v, inputs[3][-1:], inputs[4][-1, -1:])))[0])]

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """The gradient of q needs only earlier tokens, and those of k and v only later ones."""
        samples = []
        state = np.asarray(inputs[4][-1, -1:])
        for name, gradient, tokens in zip("qkv", gradients[:3], (slice(200), *[slice(-200, None)] * 2), strict=True):
            q, k, v, d_out, got = (np.asarray(x[-1, tokens, -1:]) for x in (*inputs[:3], inputs[-1], gradient))
            samples.append((got, oracle.recurrence_gradients(q, k, v, inputs[3][-1:], state, d_out, 0 * state)[name]))
        return samples


@dataclass(frozen=True)
class Training:
    """A forward pass, and the backward pass from its output to the inputs that it calls `trained`."""

    forward: Any

    donated = ()

    @property
    def ceiling(self) -> str:
        return self.forward.ceiling

    @property
    def flops(self) -> float:
        return 3.5 * self.forward.flops

    @property
    def bytes(self) -> int:
        return getattr(self.forward, "training_bytes", 2 * self.forward.bytes)

    def inputs(self) -> Inputs:
        """The output's cotangent comes last."""
        inputs = self.forward.inputs()
        out = jax.tree.leaves(jax.eval_shape(self.forward.call, *inputs))[0]
        return *inputs, jax.random.normal(jax.random.key(9, impl="rbg"), out.shape, out.dtype)

    def call(self, *inputs: Array) -> Any:
        return with_gradients(self.forward.call, self.forward.trained, *inputs)

    def samples(self, inputs: Inputs, out: Array, *gradients: Array) -> Samples:
        return self.forward.samples(inputs, out) + self.forward.gradient_samples(inputs, gradients)


def with_gradients(function: Callable[..., Any], positions: tuple[int, ...], *inputs: Array) -> tuple[Array, ...]:
    """Returns the function's first result and the gradients at `positions`. The last input is the cotangent."""

    def output(*chosen: Array) -> Array:
        arguments = dict(enumerate(inputs[:-1])) | dict(zip(positions, chosen, strict=True))
        return jax.tree.leaves(function(*arguments.values()))[0]

    out, pull_back = jax.vjp(output, *(inputs[i] for i in positions))
    return out, *pull_back(inputs[-1].reshape(out.shape))
