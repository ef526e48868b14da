"""The recurrent layers of hybrid models, and the convolution before them."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jattn
from benchmarks.workloads import Inputs, Samples, normals
from jattn._backends.family import BackendName
from tests.support import oracle


@dataclass(frozen=True)
class Gated:
    """One token per request is a step on a donated pool. More is a scan from initial to final states."""

    family: Literal["gated_delta", "kda", "mamba2"]
    batch: int
    length: int
    key_heads: int = 16
    heads: int = 32
    dims: tuple[int, int] = (128, 128)
    transposed: bool = False
    packed: bool = False
    backend: BackendName = "mosaic"

    trained = 0, 1, 2, 3, 4, 5
    ceiling = "copy"
    flops = 0

    @property
    def donated(self) -> tuple[int, ...]:
        return (5,) if self.length == 1 else ()

    @property
    def bytes(self) -> int:
        dim, value_dim = self.dims
        gates = 4 * self.heads * (1 + (dim if self.family == "kda" else 1))
        per_token = 4 * (self.key_heads * dim + self.heads * value_dim) + gates
        return self.batch * (self.length * per_token + 8 * self.heads * dim * value_dim)

    def inputs(self) -> Inputs:
        """q, k, v, decay, beta or the weight, states, slots and offsets. The gates are unbounded."""
        dim, value_dim = self.dims
        tokens = (self.batch * self.length,) if self.packed else (self.batch, self.length)
        channels = (dim,) if self.family == "kda" else ()
        state = (value_dim, dim) if self.transposed else (dim, value_dim)
        qkv = normals(*[(*tokens, self.key_heads, dim)] * 2, (*tokens, self.heads, value_dim))
        shapes = (*tokens, self.heads, *channels), (*tokens, self.heads), (self.batch, self.heads, *state)
        decay, strength, states = normals(*shapes, dtype=jnp.float32)
        rates = jnp.geomspace(1, 0.002, self.heads).reshape(-1, *[1] * len(channels))
        indices = jnp.arange(self.batch), jnp.arange(self.batch + 1) * self.length
        return *qkv, jax.nn.softplus(decay) * rates, jax.nn.sigmoid(strength), states, *indices

    def call(self, *inputs: Array) -> Any:
        q, k, v, decay, strength, states, slots, offsets = inputs
        options: dict[str, Any] = self._rule(strength) | {"transposed": self.transposed, "backend": self.backend}
        options["cu_seqlens"] = offsets if self.packed else None
        if self.length == 1:
            return jattn.segmented_linear_attention(q, k, v, decay, states, slots, **options)
        return jattn.linear_attention(q, k, v, decay, initial_state=states, **options)

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        """The last request's last head, which forgets slowest."""
        axes = 1 if self.packed else 2
        by_request = (x.reshape(self.batch, self.length, *x.shape[axes:]) for x in (*inputs[:5], out))
        q, k, v, decay, strength, got = (np.asarray(x[-1, :, -1:]) for x in by_request)
        state = np.asarray(inputs[5][-1, -1:])
        exact, _state = oracle.gated_recurrence(
            q, k, v, decay, state.mT if self.transposed else state, **self._rule(strength)
        )
        return [(got, exact)]

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """The last request's last 200 tokens, on the last head of k."""
        axes = 1 if self.packed else 2

        def own(x: Array) -> np.ndarray:
            x = x.reshape(self.batch, self.length, *x.shape[axes:])
            return np.asarray(x[-1, :, -(x.shape[2] // self.key_heads) :])

        *arrays, strength, d_out = map(own, (*inputs[:5], inputs[-1]))
        state = np.asarray(inputs[5][-1, -d_out.shape[1] :])
        _, state = oracle.gated_recurrence(*(x[:-200] for x in arrays), state, **self._rule(strength[:-200]))
        last = (x[-200:] for x in arrays)
        exact = oracle.gated_gradients(*last, state, d_out[-200:], 0 * state, **self._rule(strength[-200:]))
        names = "q", "k", "v", "decay", "beta"
        return [(own(x)[-200:], exact[name]) for name, x in zip(names, gradients, strict=False)]

    def _rule(self, strength: Any) -> dict[str, Any]:
        return {"weight": strength} if self.family == "mamba2" else {"beta": strength, "normalize": True}


@dataclass(frozen=True)
class ShortConv:
    """Width 4 with SiLU. One token per request is a step on a donated pool."""

    batch: int
    length: int
    channels: int = 8192

    trained = 0, 1
    ceiling = "copy"
    flops = 0

    @property
    def donated(self) -> tuple[int, ...]:
        return (2,) if self.length == 1 else ()

    @property
    def bytes(self) -> int:
        return 4 * self.batch * self.channels * (self.length + 3)

    @property
    def training_bytes(self) -> int:
        """The backward pass reads x and the cotangent, and writes the gradient of x."""
        return self.bytes + 6 * self.batch * self.channels * self.length

    def inputs(self) -> Inputs:
        """x, the kernel, states and slots."""
        shapes = (self.batch, self.length, self.channels), (self.channels, 4), (self.batch, 3, self.channels)
        return *normals(*shapes), jnp.arange(self.batch)

    def call(self, x: Array, kernel: Array, states: Array, slots: Array) -> Any:
        if self.length == 1:
            return jattn.segmented_causal_conv(x, kernel, states, slots, activation="silu", backend="mosaic")
        return jattn.causal_conv(x, kernel, activation="silu", initial_state=states, backend="mosaic")

    def samples(self, inputs: Inputs, out: Array, *_: Array) -> Samples:
        x, kernel, state = map(np.asarray, (inputs[0][-1, :200], inputs[1], inputs[2][-1]))
        return [(out[-1, :200], oracle.convolution(x, kernel, None, state, activation="silu")[0])]

    def gradient_samples(self, inputs: Inputs, gradients: Inputs) -> Samples:
        """The first 16 channels."""
        x, states, d_out, d_x = (np.asarray(own[..., :16]) for own in (inputs[0], inputs[2], inputs[-1], gradients[0]))
        kernel = np.asarray(inputs[1][:16])
        exact = [
            oracle.convolution_gradients(x[b], kernel, None, states[b], d_out[b], 0 * states[b], activation="silu")
            for b in range(self.batch)
        ]
        return [(d_x[-1], exact[-1]["x"]), (gradients[1][:16], sum(own["kernel"] for own in exact))]
