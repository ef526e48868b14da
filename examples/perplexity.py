"""Measures a model's perplexity with each type of cache: python -m examples.perplexity."""

import argparse
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from examples import llama
from examples.llama import CacheType

_TOPICS = "execmodel", "types", "exceptions", "objects"

VARIANTS = {
    "plain": None,
    "fp8, per head": CacheType("float8_e4m3fn", "head", "head"),
    "fp8, per token": CacheType("float8_e4m3fn"),
    "int8, per head": CacheType("int8", "head", "head"),
    "int8, per token": CacheType("int8"),
    "int8, K per channel, V per token, zero points": CacheType("int8", "channel", zero_points=True),
    "int4, per head": CacheType("int4", "head", "head"),
    "int4, per token, zero points": CacheType("int4", zero_points=True),
    "int4, K per channel, V per token, zero points": CacheType("int4", "channel", zero_points=True),
}


def perplexity(config: llama.Config, weights: llama.Weights, memory: llama.Memory, windows: Any, backend: Any) -> float:
    """Each window starts anew. Every key, a token's own too, is read from the cache."""
    losses = []
    for tokens in windows:
        hidden, memory = llama.forward(config, weights, memory, llama.alone(tokens), backend)
        rows = np.arange(len(tokens) - 1)
        losses.append(-np.asarray(jax.nn.log_softmax(llama.logits(weights, hidden, rows))[rows, tokens[1:]]))
    return float(np.exp(np.mean(losses, dtype=float)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: part of Python's language reference")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=4)
    llama.add_options(parser)
    options = parser.parse_args()
    try:
        text = options.text.read_text() if options.text else llama.reference_text(*_TOPICS)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read --text: {error}")
    config, weights, tokenizer = llama.from_options(parser, options)
    tokens = tokenizer(text, verbose=False).input_ids
    count = options.windows * options.length
    if options.length < 2 or not 0 < count <= len(tokens):
        parser.error(f"--windows of --length 2 or more must fit in the text's {len(tokens)} tokens")
    windows = np.reshape(tokens[:count], (-1, options.length))
    pages = -(-options.length // llama.PAGE_SIZE)
    print(f"{count} tokens of a text whose SHA-256 starts {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    results = list[float]()
    sample = llama.calibration_tokens(tokenizer, options.length)
    for name, kind in VARIANTS.items():
        memory = llama.allocate(config, weights, pages, options.length, kind, sample)
        results.append(perplexity(config, weights, memory, windows, options.backend))
        print(f"{name:<48}{results[-1]:>9.3f}{results[-1] / results[0] - 1:>+9.2%}", flush=True)


if __name__ == "__main__":
    main()
