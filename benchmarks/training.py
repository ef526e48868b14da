"""Step time, memory and loss of the hybrid example, on jattn and on plain JAX."""

import argparse
import functools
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
_CHUNK = 128


class Plain(NamedTuple):
    """`hybrid.Documents` on one device, without jattn. `implementation` is that of `jax.nn.dot_product_attention`."""

    config: hybrid.Config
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

    def linear(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        """All chunks at once, but for a scan that carries the float32 state from each to the next."""
        shape = v.shape
        dtype = v.dtype
        token = np.arange(_CHUNK)
        q, k, v, document = (x.reshape(-1, _CHUNK, *x.shape[1:]) for x in (q, k, v, self.documents))
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

        def faded(distance: Any, connected: Any) -> Array:
            return jnp.where(connected[..., None], jnp.exp(-self.config.decay * np.maximum(distance, 0)[..., None]), 0)

        before = jnp.roll(document[:, -1:], 1, axis=0)
        last = document[:, -1:]
        gap = token[:, None] - token
        weights = product("cthd,cshd->ctsh", q, k) * faded(gap, (gap >= 0) & (document[..., None] == document[:, None]))
        joining = (k * faded(_CHUNK - 1 - token, document == last)[..., None]).astype(dtype)
        steps = faded(np.array(_CHUNK), (before == last)[:, 0])[..., None, None], product("cshd,cshe->chde", joining, v)
        _, states = lax.scan(lambda state, x: (state * x[0] + x[1], state), jnp.zeros_like(steps[1][0]), steps)
        earlier = product("cthd,chde->cthe", q, states.astype(dtype)) * faded(token + 1, document == before)[..., None]
        out = product("ctsh,cshe->cthe", weights.astype(dtype), v) + earlier
        return (out * shape[-1] ** -0.5).astype(dtype).reshape(shape)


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
