"""Workloads of multi-head latent attention, at DeepSeek-V3's widths."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from benchmarks.workloads import Inputs, Samples, Softmax, normals
from jattn._backends.family import BackendName
from tests.support import oracle

LATENT = 512
ROPE = 64
HEAD = 128
SCALE = (HEAD + ROPE) ** -0.5

_PAGE = 64


def latent_pages(kv_lens: tuple[int, ...], dtype: str) -> tuple[jattn.LatentCache, Array, Array]:
    """A cache of shuffled pages, its table and the key lengths."""
    counts = -(-np.array(kv_lens) // _PAGE)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    (kv,) = normals((int(counts.sum()), _PAGE, LATENT + ROPE))
    cache = jattn.LatentCache(kv) if dtype == "bfloat16" else jattn.LatentCache((64 * kv).astype(dtype), scale=1 / 64)
    return cache, jnp.asarray(table), jnp.asarray(kv_lens, jnp.int32)


@dataclass(frozen=True)
class Absorbed:
    kv_lens: tuple[int, ...]
    heads: int
    tokens: int = 1
    dtype: str = "bfloat16"
    backend: BackendName = "mosaic"

    donated = ()

    @property
    def ceiling(self) -> str:
        return "matmul" if self.tokens * self.heads > 64 else "read"

    @property
    def flops(self) -> float:
        return 2 * sum(self.kv_lens) * self.tokens * self.heads * (2 * LATENT + ROPE)

    @property
    def bytes(self) -> int:
        queries = 2 * len(self.kv_lens) * self.tokens * self.heads * (2 * LATENT + ROPE)
        return queries + sum(self.kv_lens) * (LATENT + ROPE) * jnp.dtype(self.dtype).itemsize

    def inputs(self) -> Inputs:
        rows = len(self.kv_lens), self.tokens, self.heads
        return *normals((1,), (*rows, LATENT), (*rows, ROPE))[1:], *latent_pages(self.kv_lens, self.dtype)

    def call(self, *inputs: Any) -> Any:
        return jattn.mla_attention(*inputs, scale=SCALE, backend=self.backend)

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        """The last heads of the first and the last request."""
        q_latent, q_rope, cache, table, _ = inputs
        samples = []
        for b in (0, -1):
            q = np.concatenate([np.asarray(x[b, :, -2:]) for x in (q_latent, q_rope)], axis=-1)
            k = oracle.wide(cache.kv[table[b]]).reshape(-1, 1, LATENT + ROPE)[: self.kv_lens[b]]
            k = k if cache.scale is None else k * float(cache.scale)
            want = oracle.attention(q, k, k[..., :LATENT], causal=True, scale=SCALE)[0]
            samples.append((out.reshape(q_latent.shape)[b, :, -2:], want))
        return samples


@dataclass(frozen=True)
class LatentAppend:
    """Packed prompts, into a donated cache."""

    lengths: tuple[int, ...]
    heads: int

    donated = (3,)
    ceiling = "copy"
    flops = 0

    @property
    def bytes(self) -> int:
        return 2 * sum(self.lengths) * (2 * self.heads * ROPE + 2 * LATENT + 3 * ROPE)

    def inputs(self) -> Inputs:
        """q_rope, latent, k_rope, the pages, cos, sin, the table, the lengths and the offsets."""
        count = sum(self.lengths)
        cache, *indices = latent_pages(self.lengths, "bfloat16")
        tables = jattn.rotary_tables(max(self.lengths), ROPE)
        offsets = jnp.cumsum(jnp.array([0, *self.lengths]))
        return *normals((count, self.heads, ROPE), (count, LATENT), (count, ROPE)), cache.kv, *tables, *indices, offsets

    def call(self, q_rope: Array, latent: Array, k_rope: Array, pages: Array, *rest: Array) -> Any:
        q_rope, k_rope, cache = jattn.mla_append(
            jattn.LatentCache(pages), q_rope, latent, k_rope, *rest[:-1], cu_seqlens=rest[-1], backend="mosaic"
        )
        return q_rope, cache.kv, k_rope

    def samples(self, inputs: Inputs, q_rope: Array, pages: Array, k_rope: Array) -> Samples:
        """The last request's last page, which is full."""
        q, latent, k = (np.asarray(x[-_PAGE:]) for x in inputs[:3])
        q, k = (oracle.latent_rotary(x, *inputs[4:6], np.arange(-_PAGE, 0) + self.lengths[-1]) for x in (q, k[:, None]))
        cached = np.concatenate([oracle.wide(latent), k[:, 0]], axis=-1)
        return [(q_rope[-_PAGE:], q), (k_rope[-_PAGE:], k[:, 0]), (pages[inputs[6][-1, -1]], cached)]


@dataclass(frozen=True)
class Unabsorbed:
    """Causal, packed prefill at dims 192 and 128, in which all heads share the last 64 channels of k."""

    base: Softmax

    donated = ()
    ceiling = "matmul"

    @property
    def flops(self) -> float:
        return self.base.flops * (2 * HEAD + ROPE) / (2 * self.base.dim)

    @property
    def bytes(self) -> int:
        return 2 * sum(self.base.q_lens) * (self.base.heads * (4 * HEAD + ROPE) + ROPE)

    def inputs(self) -> Inputs:
        rows = sum(self.base.q_lens), self.base.heads
        arrays = normals((*rows, HEAD + ROPE), (*rows, HEAD), (*rows, HEAD), (rows[0], ROPE))
        return *arrays, jnp.cumsum(jnp.array([0, *self.base.q_lens]))

    def call(self, q: Array, k: Array, v: Array, k_rope: Array, offsets: Array) -> Any:
        return jattn.varlen_attention(q, k, v, offsets, offsets, k_rope=k_rope, causal=True, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        """The last request's last queries, on the last head."""
        q, k, v, k_rope = (
            np.asarray(x[-self.base.q_lens[-1] :]) for x in (*(x[:, -1:] for x in inputs[:3]), inputs[3])
        )
        return [
            (out[-40:, -1:], oracle.attention(q[-40:], np.concatenate([k, k_rope[:, None]], -1), v, causal=True)[0])
        ]
