"""Step time, memory and loss of the hybrid example, on jattn and on plain JAX."""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.tables import Tables
from examples import hybrid, train_hybrid

SIZES = {"default": (hybrid.Config(), 2048), "large": (hybrid.Config(layers=8, heads=8, head_dim=128), 8192)}
_CHUNK = 64


class Plain(NamedTuple):
    """`hybrid.Documents` on one device, without jattn. `implementation` is that of `jax.nn.dot_product_attention`."""

    offsets: Array
    positions: Array
    tables: tuple[Array, Array]
    implementation: Any

    @property
    def documents(self) -> Array:
        return (jnp.arange(len(self.positions))[:, None] >= self.offsets[None]).sum(axis=1)

    def softmax(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        cos, sin = (table[self.positions, None] for table in self.tables)

        def rotated(x: Array) -> Array:
            a, b = jnp.split(x, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

        mask = self.documents[:, None] == self.documents[None]
        return jax.nn.dot_product_attention(
            rotated(q), rotated(k), v, mask=mask, is_causal=True, implementation=self.implementation
        )

    def convolve(self, layer: int, x: Array, kernel: Array) -> Array:
        def earlier(distance: int) -> Array:
            return jnp.where(self.positions[:, None] >= distance, jnp.roll(x, distance, axis=0), 0)

        taps = kernel.shape[1]
        return jax.nn.silu(sum(kernel[:, i] * earlier(taps - 1 - i) for i in range(taps))).astype(x.dtype)

    def delta_rule(self, layer: int, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array:
        """Solves all chunks at once. Then a scan carries the float32 state from each to the next."""

        def product(a: Array, b: Array) -> Array:
            return jnp.matmul(a.astype(v.dtype), b.astype(v.dtype), preferred_element_type=jnp.float32)

        def unit(x: Array) -> Array:
            x = jnp.repeat(x, v.shape[1] // x.shape[1], axis=1).astype(jnp.float32)
            return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)

        def chunks(x: Array) -> Array:  # [chunks, heads, tokens, columns]
            return x.reshape(-1, _CHUNK, *x.shape[1:]).swapaxes(1, 2)

        q, k, values, decay, beta = map(chunks, (unit(q), unit(k), v, decay[..., None], beta[..., None]))
        document = chunks(self.documents[:, None, None])
        total = decay.cumsum(axis=2)
        is_seen = np.tri(_CHUNK, dtype=bool) & (document == document.mT)
        fade = jnp.exp(jnp.where(is_seen, total.mT - total, -jnp.inf))
        kept = jnp.where(document == jnp.roll(document[:, :, -1:], 1, axis=0), jnp.exp(-total), 0)
        overlap = beta * fade * product(k, k.mT)
        sides = jnp.concatenate([beta * kept * k, beta * values], axis=-1)
        solved = lax.linalg.triangular_solve(overlap, sides, left_side=True, lower=True, unit_diagonal=True)

        def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
            erased, added, keys, remaining = chunk
            written = added - product(erased, state)
            return remaining * state + product(keys, written), (state, written)

        steps = *jnp.split(solved, [k.shape[-1]], axis=-1), k.mT * fade[:, :, -1:], kept[:, :, -1:]
        _, (states, written) = lax.scan(advance, jnp.zeros_like(product(k[0].mT, values[0])), steps)
        out = product(kept * q, states) + product(fade * product(q, k.mT), written)
        return (out * q.shape[-1] ** -0.5).astype(v.dtype).swapaxes(1, 2).reshape(v.shape)


CONTENDERS: dict[str, tuple[str, Any]] = {
    "kernels": ("mosaic", hybrid.Documents),
    "xla": ("xla", hybrid.Documents),
    "plain": ("xla", Plain),
    "cudnn": ("cudnn", Plain),
}


def measure(size: str, contender: str, steps: int) -> dict[str, float]:
    """Returns a step's median wall time, the memory that XLA sets aside for one, and the mean loss of each fifth."""
    config, tokens = SIZES[size]
    mesh = jax.make_mesh((1, 1), ("data", "sequence"), devices=jax.devices()[:1])
    trainer = train_hybrid.Trainer(config, mesh, steps, *CONTENDERS[contender])
    data = train_hybrid.batches(train_hybrid.documents_of(list(topics.values())), 1, tokens)
    batches = [trainer.place(batch) for batch in itertools.islice(data, steps)]
    state = trainer.start()
    step = trainer.step.lower(state, batches[0]).compile()
    seconds = []
    losses = []
    for batch in batches:
        started = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - started)
        losses.append(float(loss))
    memory: Any = step.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    curve = {f"Loss {i + 1}/5": float(part.mean()) for i, part in enumerate(np.array_split(np.array(losses), 5))}
    mebibytes = (peak - memory.alias_size_in_bytes) / 2**20
    return {"Step, ms": statistics.median(seconds) * 1e3, "Peak, MiB": mebibytes} | curve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["default"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results-training.json"))
    options = parser.parse_args()
    if options.steps < 5:
        parser.error("--steps must be at least 5")
    report = Tables(parser.prog, f"{jax.devices()[0].device_kind} with JAX {jax.__version__}")
    for size in options.sizes:
        rows = {contender: measure(size, contender, options.steps) for contender in options.contenders}
        report.add(f"The {size} size, over {options.steps} steps", rows, options.output)


if __name__ == "__main__":
    main()
