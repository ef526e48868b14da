"""Workloads of serving. Each is a variant of one in workloads.py, to be compared with it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from benchmarks.workloads import Inputs, Linear, Samples, Softmax, normals
from tests.support import oracle

_FP8 = jnp.float8_e4m3fn


@dataclass(frozen=True)
class _Variant:
    base: Softmax

    donated: tuple[int, ...] = ()

    @property
    def ceiling(self) -> str:
        return self.base.ceiling

    @property
    def flops(self) -> float:
        return self.base.flops

    @property
    def key_bytes(self) -> int:
        return 4 * self.base.dim * self.base.kv_heads * sum(self.base.kv_lens)


@dataclass(frozen=True, kw_only=True)
class Paged(_Variant):
    """A quantised cache has a scale per head, or per token and with zero points."""

    dtype: str = "bfloat16"
    per_token: bool = False
    split_size: int | None = None
    shared: int = 0  # keys that all requests have in common
    declared: bool = True  # whether the call is told so

    @property
    def bytes(self) -> int:
        distinct = 1 - self.shared * (len(self.base.kv_lens) - 1) / sum(self.base.kv_lens)
        bits = 4 if self.dtype == "int4" else 8 * jnp.dtype(self.dtype).itemsize
        return self.base.bytes - int(
            self.key_bytes * (1 - distinct * (bits + self.per_token * 64 / self.base.dim) / 16)
        )

    def inputs(self) -> Inputs:
        """q, the cache, the table and the key lengths."""
        q, k, v, _, table, lengths = self.base.inputs()
        cache = jattn.PagedKVCache(k, v)
        entries = self.shared // k.shape[1]
        if self.dtype != "bfloat16":
            names = "k_scale", "v_scale", "k_zero", "v_zero"
            codings: Any = dict.fromkeys(names, "per_token") if self.per_token else jattn.calibrate_kv(k, v, self.dtype)
            pages = jnp.arange(len(k))
            cache = jattn.PagedKVCache.empty(
                len(k), k.shape[1], self.base.kv_heads, self.base.dim, self.dtype, **codings
            )
            cache = jattn.append_kv(cache, k, v, pages[:, None], pages * 0 + k.shape[1])
        return q, cache, table.at[:, :entries].set(table[0, :entries]), lengths

    def call(self, *inputs: Any) -> Any:
        shared = self.shared if self.shared and self.declared else None
        return jattn.paged_attention(*inputs, split_size=self.split_size, shared_prefix_len=shared, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        """The last request's last queries, on the last KV head."""
        q, cache, table, _ = inputs
        group = self.base.heads // self.base.kv_heads

        def own(x: Any) -> Any:
            """Of a leaf of the cache, with a last axis of channels."""
            return np.asarray(x[-1] if x.ndim == 1 else x[table[-1], :, -1].reshape(table.shape[1] * x.shape[1], 1, -1))

        def values(stored: Any, scale: Any, zero: Any) -> Any:
            return (oracle.stored_values(stored) - (0 if zero is None else zero)) * (1 if scale is None else scale)

        mine = jax.tree.map(own, cache)
        rows = (-1, slice(-40, None), slice(-group, None))
        k = values(mine.k, mine.k_scale, mine.k_zero)
        v = values(mine.v, mine.v_scale, mine.v_zero)
        return [(out[rows], oracle.attention(np.asarray(q[rows]), k, v, causal=True)[0])]


@dataclass(frozen=True)
class Fp8(_Variant):
    """Dense attention on fp8 q, k and v, with a descale for each request and head."""

    fp8_weights: bool = False

    output_scale = 64.0  # for a peer whose output is in fp8 too

    @property
    def bytes(self) -> int:
        return self.base.bytes * 3 // 4 - self.key_bytes // 4

    def inputs(self) -> Inputs:
        q, k, v, _ = self.base.inputs()
        return *((64 * x).astype(_FP8) for x in (q, k, v)), jnp.full((len(q), self.base.kv_heads), 1 / 64, jnp.float32)

    def call(self, q: Array, k: Array, v: Array, descale: Array) -> Any:
        descales: dict[str, Any] = dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale)
        options: dict[str, Any] = {"causal": self.base.causal, "fp8_weights": self.fp8_weights, "backend": "mosaic"}
        return jattn.attention(q, k, v, **descales, **options)

    def samples(self, inputs: Inputs, out: Array) -> Samples:
        out = out.astype(jnp.float32) / self.output_scale if out.dtype == _FP8 else out
        return self.base.samples(tuple(x.astype(jnp.bfloat16) / 64 for x in inputs[:3]), out)


@dataclass(frozen=True)
class Drafts:
    """Chains are verified, and either write `snapshots` or have all their tokens replayed. A `tree` is binary."""

    base: Linear
    snapshots: bool = False
    tree: bool = False

    ceiling = "copy"
    flops = 0

    @property
    def donated(self) -> tuple[int, ...]:
        return (7,)

    @property
    def bytes(self) -> int:
        state = 4 * self.base.batch * self.base.heads * self.base.dim**2
        return self.base.bytes + state * (self.base.length - 1 if self.snapshots else 1)

    def inputs(self) -> Inputs:
        """Those of `Linear`, then the snapshots or a copy of the pool, the mask and what is accepted."""
        inputs = self.base.inputs()
        batch, length = (self.base.batch, self.base.length)
        mask = self._mask()
        (snapshots,) = normals((batch, length, *inputs[4].shape[1:]), dtype=jnp.float32) if self.snapshots else (None,)
        accepted = np.tile(np.flatnonzero(mask[-1]), (batch, 1)) if self.tree else np.full(batch, length)
        return (
            *inputs,
            inputs[4] if snapshots is None else snapshots,
            jnp.tile(mask, (batch, 1, 1)),
            jnp.int32(accepted),
        )

    def call(self, *inputs: Array) -> Any:
        q, k, v, decay, pool, slots, _, updated, mask, accepted = inputs
        if self.snapshots:
            return jattn.verify_linear_attention(q, k, v, decay, pool, slots, snapshots=updated, backend="mosaic")
        out = jattn.verify_linear_attention(
            q, k, v, decay, updated, slots, tree_mask=mask if self.tree else None, backend="mosaic"
        )
        out, updated, accepted = jax.lax.optimization_barrier((out, updated, accepted))  # as if it followed from `out`
        return out, jattn.commit_linear_attention(k, v, decay, updated, slots, accepted, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array, *states: Array) -> Samples:
        """The last request's last head."""
        q, k, v, out = (x.reshape(inputs[0].shape)[-1, self._mask()[-1], -1:] for x in (*inputs[:3], out))
        want = oracle.recurrence(*map(np.asarray, (q, k, v, inputs[3][-1:], inputs[4][-1, -1:])))
        return [(out, want[0]), *((x.reshape(-1, *x.shape[-2:])[-1:], want[1]) for x in states)]

    def _mask(self) -> Any:
        mask = np.eye(self.base.length, dtype=bool)
        for node in range(1, len(mask)):
            mask[node] |= mask[(node - 1) // 2 if self.tree else node - 1]
        return mask
