"""A training step and a generation step of transformers' Qwen3.5, on jattn and on SDPA with FLA."""

import argparse
import contextlib
import importlib.metadata
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import torch
import transformers

import torch_bridge
from benchmarks import measuring, timing
from benchmarks.tables import Tables

CONTENDERS = "jattn", "SDPA with FLA"
SIZES = {
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "hidden_size": 1280,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TRAINING = 2, 4096
PROMPTS = 8, 1100
_TRAINING_STEPS = 8
_NEW_TOKENS = 32


class Contender:
    """All have the same random weights in bfloat16, and the same tokens."""

    def __init__(self, name: str, sizes: dict[str, Any]) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = transformers.Qwen3_5TextConfig(**sizes)
            options = {"attn_implementation": "sdpa", "dtype": torch.bfloat16}
            self.model = transformers.AutoModelForCausalLM.from_config(config, **options)
            self.batch = torch.randint(config.vocab_size, TRAINING)
            self.prompts = torch.randint(config.vocab_size, PROMPTS)
        if name == "jattn":
            torch_bridge.transformers.apply(self.model)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.losses = list[torch.Tensor]()

    def train(self) -> None:
        loss = self.model.train()(self.batch, labels=self.batch, use_cache=False).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.losses.append(loss.detach())

    @torch.no_grad()
    def generate(self) -> list[float]:
        """Returns the time for the prompts, and then that of each step."""
        cache = transformers.DynamicCache(config=self.model.eval().config)
        tokens = [self.prompts]

        def step() -> None:
            tokens.append(self.model(tokens[-1], past_key_values=cache, logits_to_keep=1).logits.argmax(-1))

        return [_milliseconds(step) for _ in range(1 + _NEW_TOKENS)]


def _milliseconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def prepare(name: str) -> None:
    """Compiles and tunes, on a model that is small enough for all contenders to do so at once."""
    small = Contender(name, SIZES | {"num_hidden_layers": 4, "vocab_size": 1024})
    small.train()
    small.generate()


def measure(name: str) -> dict[str, float]:
    own = Contender(name, SIZES)
    training = [_milliseconds(own.train) for _ in range(1 + _TRAINING_STEPS)]
    runs = [own.generate() for _ in range(3)]
    return {
        "Training step, ms": statistics.median(training[1:]),
        "Peak, GiB": torch.cuda.max_memory_allocated() / 2**30,
        "First loss": float(own.losses[0]),
        "Last loss": float(own.losses[-1]),
        "Prompts, ms": statistics.median(run[0] for run in runs),
        "Generation step, ms": statistics.median(step for run in runs for step in run[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qwen", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results-qwen.json"))
    options = parser.parse_args()
    try:
        setting = measuring.in_a_process(timing.setting)
        # Without FLA, transformers would quietly take its own plain torch.
        packages = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "triton", "fla-core")}
    except (timing.NoHopperError, importlib.metadata.PackageNotFoundError) as error:
        parser.error(str(error))
    versions = ", ".join(f"{name} {version.partition('+')[0]}" for name, version in packages.items())
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(measuring.worker()) for name in CONTENDERS}
        for future in [process.submit(prepare, name) for name, process in workers.items()]:
            future.result()
        rows = {}
        for name, process in workers.items():
            rows[name] = process.submit(measure, name).result()
            process.shutdown()  # the next needs its memory
    Tables(parser.prog, f"{setting}, {versions}").add("Qwen3.5 with 1B parameters", rows, options.output)


if __name__ == "__main__":
    main()
