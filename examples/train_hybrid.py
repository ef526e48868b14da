"""Trains a small Gated DeltaNet hybrid on packed text, and then generates with it through a paged cache and pools.

python -m examples.train_hybrid
JAX_NUM_CPU_DEVICES=8 python -m examples.train_hybrid --data 2 --sequence 4

The text is Python's language reference, unless you name files. Two blank lines end a document.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from tqdm import tqdm

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

import jattn
from examples import hybrid

MOST_DOCUMENTS = 63  # in a row. Then the rest of it is padding
PROMPTS = ['The "while" statement ', "A class definition ", "If the expression is "]


class Batch(NamedTuple):
    """[rows, tokens], and for the offsets [rows, documents + 1]. Padding has the target -1."""

    tokens: Any
    targets: Any
    positions: Any
    offsets: Any


_TOKENS = jax.P("data", "sequence")
SPECS = Batch(_TOKENS, _TOKENS, _TOKENS, jax.P("data"))


def documents_of(texts: Sequence[str]) -> list[bytes]:
    documents = dict.fromkeys(part.strip().encode() for text in texts for part in text.split("\n\n\n"))
    return [document for document in documents if len(document) > 1]


def batches(documents: Sequence[bytes], rows: int, tokens: int) -> Iterator[Batch]:
    """A document that does not fit goes on in the next row."""
    rng = np.random.default_rng(0)
    rest = b""
    shuffled = (documents[i] for _ in itertools.count() for i in rng.permutation(len(documents)))
    while True:
        shapes = *[(rows, tokens)] * 3, (rows, MOST_DOCUMENTS + 1)
        batch = Batch(*(np.full(shape, fill, np.int32) for shape, fill in zip(shapes, (0, -1, 0, 0), strict=True)))
        for row, document in itertools.product(range(rows), range(MOST_DOCUMENTS)):
            start = batch.offsets[row, document]
            rest = rest if len(rest) > 1 else next(shuffled)
            text = np.frombuffer(rest[: tokens - start + 1], np.uint8)
            end = start + len(text) - 1
            rest = rest[len(text) - 1 :]
            batch.tokens[row, start:end] = text[:-1]
            batch.targets[row, start:end] = text[1:]
            batch.positions[row, start:end] = np.arange(end - start)
            batch.offsets[row, document + 1] = end
        yield batch


class Trainer:
    """The weights are replicated. Rows lie along the mesh axis "data", and their tokens along "sequence"."""

    def __init__(
        self,
        config: hybrid.Config,
        mesh: Any,
        steps: int,
        backend: Any,
        mixer: Callable[..., hybrid.Mixer] = hybrid.Documents,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.backend = backend
        self.mixer = mixer
        rates = optax.warmup_cosine_decay_schedule(0.0, 0.25 / config.width, steps // 10 + 1, steps + 2)
        self.optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rates, b2=0.95))
        self.graph = nnx.graphdef(nnx.eval_shape(self._new_model))
        self.step = jax.jit(self._step, donate_argnums=0)

    def start(self) -> Any:
        """The weights and the optimiser's state."""

        def new() -> Any:
            return (weights := nnx.state(self._new_model())), self.optimiser.init(weights)

        return jax.jit(new, out_shardings=jax.NamedSharding(self.mesh, jax.P()))()

    def place(self, batch: Batch) -> Batch:
        return jax.device_put(batch, Batch(*(jax.NamedSharding(self.mesh, spec) for spec in SPECS)))

    def train(self, data: Iterator[Batch], steps: int) -> tuple[hybrid.Model, list[float]]:
        """Returns the model on one device, and each step's loss."""
        state = self.start()
        losses = list[Array]()
        for batch in (bar := tqdm(itertools.islice(data, steps), total=steps, unit="step")):
            state, loss = self.step(state, self.place(batch))
            if losses:  # the step before, so that the devices need not wait for the host
                bar.set_postfix(loss=f"{float(losses[-1]):.3f}", refresh=False)
            losses.append(loss)
        return nnx.merge(self.graph, jax.device_put(jax.device_get(state[0]))), list(map(float, losses))

    def loss(self, weights: Any, batch: Batch) -> Array:
        """In nats per byte."""
        tables = jattn.rotary_tables(batch.tokens.shape[1], self.config.head_dim)

        def on_device(weights: Any, batch: Batch) -> Array:
            def of_row(row: Batch) -> Array:
                mixer = self.mixer(row.offsets, row.positions, tables, self.backend)
                logits = nnx.merge(self.graph, weights)(row.tokens, mixer)
                return optax.softmax_cross_entropy_with_integer_labels(logits, row.targets.clip(0))

            live = batch.targets >= 0
            total, count = lax.psum(
                (jnp.where(live, lax.map(of_row, batch), 0).sum(), live.sum()), ("data", "sequence")
            )
            return total / count

        return jax.shard_map(on_device, mesh=self.mesh, in_specs=(jax.P(), SPECS), out_specs=jax.P())(weights, batch)

    def _new_model(self) -> hybrid.Model:
        return hybrid.Model(self.config, nnx.Rngs(0))

    def _step(self, state: Any, batch: Batch) -> tuple[Any, Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(self.loss)(weights, batch)
        updates, moments = self.optimiser.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="of UTF-8 text")
    sizes = {
        "steps": (300, "of training"),
        "tokens": (2048, "in a row"),
        "rows": (None, "in a step: by default one for each of --data"),
        "data": (1, "devices that split the rows"),
        "sequence": (1, "devices that split each row"),
        "layers": (4, "of which every fourth is a softmax one"),
        "heads": (4, "of a layer's output"),
        "head-dim": (64, "channels of a head"),
        "new-bytes": (160, "to generate for each prompt"),
    }
    for name, (default, meaning) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning + f" ({default})" * bool(default))
    parser.add_argument("--prompt", action="append", help="may be repeated")
    parser.add_argument("--backend", choices=["mosaic", "mosaic_mma", "xla"])
    options = parser.parse_args(arguments)
    options.rows = options.data if options.rows is None else options.rows
    for name in (name for name in sizes if getattr(options, name.replace("-", "_")) < 1):
        parser.error(f"--{name} must be at least 1")
    if options.rows % options.data or options.tokens % (2 * options.sequence) or options.head_dim % 2:
        parser.error("--rows must be a multiple of --data, --tokens of twice --sequence, and --head-dim of 2")
    if (devices := options.data * options.sequence) > jax.device_count():
        parser.error(f"--data and --sequence need {devices} devices, and there are {jax.device_count()}")
    try:
        documents = documents_of([path.read_text("utf-8-sig") for path in options.files] or list(topics.values()))
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text: {error}")
    if not documents or not all(prompts := options.prompt or PROMPTS):
        parser.error("the text and the prompts must not be empty")

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    config = hybrid.Config(options.layers, options.heads, options.head_dim, dtype=dtype)
    mesh = jax.make_mesh((options.data, options.sequence), ("data", "sequence"), devices=jax.devices()[:devices])
    trainer = Trainer(config, mesh, options.steps, options.backend)
    model, losses = trainer.train(batches(documents, options.rows, options.tokens), options.steps)
    print(f"The loss went from {losses[0]:.3f} to {np.mean(losses[-len(losses) // 10 :]):.3f} nats per byte.")
    answers, _ = hybrid.generate(model, [x.encode() for x in prompts], options.new_bytes, 0.7, options.backend)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(f"\n> {prompt}{answer.decode(errors='replace')}")


if __name__ == "__main__":
    main()
