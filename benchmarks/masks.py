"""Workloads with masks that skip work: 2 x 8192 tokens, with 32 heads on 8 of dim 128."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from benchmarks.workloads import Inputs, Samples, normals
from tests.support import oracle

type Pattern = Literal["documents", "prefix", "chunks", "blocks"]

BATCH = 2
LENGTH = 8192
HEADS = 32
KV_HEADS = 8
DIM = 128
BLOCK = 128
DOCUMENTS = (3000, 1200, 700, 2100, 192, 1000), (517, 4096, 1500, 79, 2000)
PREFIXES = 1000, 3000
CHUNK = 2048
_KEPT_BLOCKS = 8  # in each row, with the one on the diagonal
_CHECKED_ROWS = slice(None, None, 211)


def data_of(pattern: Pattern) -> np.ndarray[Any, Any]:
    """Returns the int32 array that a pattern's rule reads."""
    if pattern == "documents":
        return np.stack([np.repeat(np.arange(len(row), dtype=np.int32), row) for row in DOCUMENTS])
    if pattern == "blocks":
        draws = np.random.default_rng(0).random((BATCH, LENGTH // BLOCK, LENGTH // BLOCK)) + np.eye(LENGTH // BLOCK)
        return (draws >= np.sort(draws)[..., -_KEPT_BLOCKS, None]).astype(np.int32)
    return np.array(PREFIXES, np.int32)


def rule_of(pattern: Pattern, data: Any) -> Any:
    """Returns a function of (b, h, i, j), which works alike on the arrays of JAX, NumPy and torch."""
    return {
        "documents": lambda b, h, i, j: (j <= i) & (data[b, i] == data[b, j]),
        "prefix": lambda b, h, i, j: (j <= i) | (j < data[b]),
        "chunks": lambda b, h, i, j: (j <= i) & (i // CHUNK == j // CHUNK),
        "blocks": lambda b, h, i, j: data[b, i // BLOCK, j // BLOCK] != 0,
    }[pattern]


@functools.cache
def dense_of(pattern: Pattern) -> np.ndarray[Any, Any]:
    """Returns [batch, 1, queries, keys] flags."""
    shape = BATCH, 1, LENGTH, LENGTH
    return np.broadcast_to(rule_of(pattern, data_of(pattern))(*np.ix_(*map(np.arange, shape))), shape)


@dataclass(frozen=True)
class Masked:
    """Documents come as `segment_ids`, blocks as a `BlockMask`, and the others as rules, unless all come `as_array`.

    Finding the tiles to visit is part of the time.
    """

    pattern: Pattern
    as_array: bool = False

    trained = 0, 1, 2
    donated = ()
    ceiling = "matmul"

    @property
    def flops(self) -> float:
        return 4.0 * np.count_nonzero(dense_of(self.pattern)) * HEADS * DIM

    @property
    def bytes(self) -> int:
        return 4 * DIM * BATCH * LENGTH * (HEADS + KV_HEADS)

    def inputs(self) -> Inputs:
        """q, k, v, and what says the mask."""
        data = dense_of(self.pattern) if self.as_array else data_of(self.pattern)
        return *normals(*((BATCH, LENGTH, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))), jnp.asarray(data)

    def call(self, q: Array, k: Array, v: Array, data: Array) -> Any:
        attend = functools.partial(jattn.attention, q, k, v, backend="mosaic")
        if self.as_array:
            return attend(mask=data)
        if self.pattern == "documents":
            return attend(segment_ids=data, causal=True)
        return attend(mask=jattn.BlockMask(data[:, None]) if self.pattern == "blocks" else rule_of(self.pattern, data))

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        """Some queries all along the last sequence, on the last head."""
        *heads, mask = self._last_head(inputs)
        return [(out[-1, _CHECKED_ROWS, -1:], oracle.attention(*heads, mask=mask)[0])]

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """The same rows of q's gradient, which need no other query."""
        *heads, mask = self._last_head(inputs)
        d_out = np.asarray(inputs[-1][-1, _CHECKED_ROWS, -1:])
        exact = oracle.attention_gradients(*heads, d_out, np.zeros(d_out.shape[:2]), mask=mask)
        return [(gradients[0][-1, _CHECKED_ROWS, -1:], exact["q"])]

    def _last_head(self, inputs: Inputs) -> tuple[Any, ...]:
        q, k, v = (np.asarray(x[-1, :, -1:]) for x in inputs[:3])
        return q[_CHECKED_ROWS], k, v, dense_of(self.pattern)[-1, :, _CHECKED_ROWS]
