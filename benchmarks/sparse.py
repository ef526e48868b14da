"""Workloads of sparse attention, at DeepSeek-V3.2's widths."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from benchmarks.latent import LATENT, ROPE, SCALE, latent_pages
from benchmarks.workloads import Inputs, Samples, normals
from tests.support import oracle

_INDEX_HEADS = 64
_INDEX_DIM = 128
_SAMPLED = 3  # tokens


@dataclass(frozen=True)
class Chosen:
    """One request's tokens, each on its own random rows of the cache, or without a `count` on all."""

    tokens: int
    keys: int
    count: int | None
    heads: int = 128
    dtype: str = "bfloat16"

    trained = 0, 1, 2
    donated = ()
    ceiling = "matmul"

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.heads * (self.count or self.keys) * (2 * LATENT + ROPE)

    @property
    def bytes(self) -> int:
        by_token = 2 * self.heads * (2 * LATENT + ROPE) + 4 * (self.count or 0)
        return self.tokens * by_token + self.keys * (LATENT + ROPE) * jnp.dtype(self.dtype).itemsize

    def inputs(self) -> Inputs:
        """q_latent, q_rope, the cache, its table, the length and the indices."""
        rows = 1, self.tokens, self.heads
        order = np.random.default_rng(0).random((1, self.tokens, self.keys)).argsort()
        indices = [jnp.asarray(order[..., : self.count], jnp.int32)] if self.count else []
        return *normals((1,), (*rows, LATENT), (*rows, ROPE))[1:], *latent_pages((self.keys,), self.dtype), *indices

    def call(self, *inputs: Any) -> Any:
        indices = inputs[5] if self.count else None
        return jattn.mla_attention(*inputs[:5], scale=SCALE, causal=False, indices=indices, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        out = out.reshape(inputs[0].shape)
        return [(out[0, t, None], oracle.attention(*self._of_token(inputs, t), scale=SCALE)[0]) for t in (0, -1)]

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """A row of the cache gets shares from most tokens, so only q's gradient is sampled."""
        cotangents = np.asarray(inputs[-1][0, -1:]), np.zeros((1, 1))
        want = oracle.attention_gradients(*self._of_token(inputs, -1), *cotangents, scale=SCALE)["q"]
        return [(gradients[0].reshape(self.tokens, self.heads, -1)[-1:, :, :LATENT], want[..., :LATENT])]

    def _of_token(self, inputs: Inputs, token: int) -> tuple[Any, Any, Any]:
        q_latent, q_rope, cache, table = inputs[:4]
        q = np.concatenate([np.asarray(x[0, token, None]) for x in (q_latent, q_rope)], axis=-1)
        k = oracle.wide(cache.kv[table[0]]).reshape(-1, 1, LATENT + ROPE) * float(cache.scale or 1)
        k = k[np.asarray(inputs[5][0, token])] if self.count else k
        return q, k, k[..., :LATENT]


@dataclass(frozen=True)
class Indexer:
    """Every token chooses among all keys."""

    tokens: int
    keys: int
    count: int = 2048

    donated = ()
    ceiling = "matmul"

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.keys * _INDEX_HEADS * _INDEX_DIM

    @property
    def bytes(self) -> int:
        return self.tokens * (2 * _INDEX_HEADS * (_INDEX_DIM + 1) + 4 * self.count) + 2 * self.keys * _INDEX_DIM

    def inputs(self) -> Inputs:
        by_head = self.tokens, _INDEX_HEADS
        return *normals((*by_head, _INDEX_DIM), (self.keys, _INDEX_DIM), by_head), jnp.full(self.tokens, self.keys)

    def call(self, q: Array, k: Array, weights: Array, ends: Array) -> Any:
        return jattn.select_keys(q, k, weights, self.count, ends=ends, backend="mosaic")

    def samples(self, inputs: Inputs, indices: Array) -> Samples:
        """The scores of the last tokens' keys, which do not depend on their order or on ties."""
        q, k, weights, _ = map(np.asarray, inputs)
        scores = oracle.key_scores(q[-_SAMPLED:], k, weights[-_SAMPLED:])
        chosen = np.take_along_axis(scores, np.asarray(indices[-_SAMPLED:]), axis=1)
        return [(np.sort(chosen), np.sort(scores)[:, -self.count :])]
