"""Answers prompts with SmolLM2 by continuous batching, and prints each line as it is finished.

python -m examples.generate --cache int8 "What is the capital of France?" "Name three colours."

Every step has the same shapes, so it is compiled once, however requests come and go.
"""

import argparse
import collections
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples import llama
from examples.llama import PAGE_SIZE

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Explain in one sentence, to someone who has never used a computer, what a GPU is good at.",
    "Name three colours.",
    "Say hello in Spanish.",
]


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    stop_token: int | None = None
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens that the model has seen

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.max_new_tokens - 1) // PAGE_SIZE)

    @property
    def unseen(self) -> list[int]:
        return [*self.prompt, *self.answer][self.cached :]

    @property
    def is_finished(self) -> bool:
        return len(self.answer) == self.max_new_tokens or self.answer[-1:] == [self.stop_token]


class Engine:
    """Runs up to `slots` requests and `budget` tokens at a time. A longer prompt goes in over several steps."""

    def __init__(
        self, config: llama.Config, weights: llama.Weights, memory: llama.Memory, slots: int, budget: int, backend: Any
    ) -> None:
        self.config = config
        self.weights = weights
        self.memory = memory
        self.backend = backend
        self.slots = slots
        self.budget = budget
        self.free = list(range(memory.cache.num_pages // config.layers))
        self.width = min(len(self.free), len(memory.tables[0]) // PAGE_SIZE)
        self.waiting = collections.deque[Request]()
        self.running = list[Request]()

    def submit(self, request: Request) -> None:
        """It may come at any time, between the steps of `stream` too."""
        if not len(request.prompt) or request.max_new_tokens < 1 or request.pages_needed > self.width:
            raise ValueError(
                f"a request needs a prompt and a new token, and has room for {self.width * PAGE_SIZE} tokens: "
                f"got {len(request.prompt)} and {request.max_new_tokens}"
            )
        self.waiting.append(request)

    def stream(self) -> Iterator[tuple[Request, Any]]:
        """Yields a request whenever its answer has grown, with the logits that the new token was chosen from."""
        while self.waiting or self.running:
            self._admit()
            yield from self._step()

    def _admit(self) -> None:
        """A request takes all the pages that it may need, so none is ever evicted."""
        while self.waiting and len(self.running) < self.slots and self.waiting[0].pages_needed <= len(self.free):
            request = self.waiting.popleft()
            request.pages = [self.free.pop() for _ in range(request.pages_needed)]
            self.running.append(request)

    def _step(self) -> list[tuple[Request, Any]]:
        self.running.sort(key=lambda request: not request.answer)  # decodes first, so that no prompt holds them up
        tokens = np.zeros(self.budget, np.int32)
        offsets = np.zeros(self.slots + 1, np.int32)
        lengths = np.zeros(self.slots, np.int32)
        table = np.full((self.slots, self.width), -1, np.int32)
        for slot, request in enumerate(self.running):
            new = request.unseen[: self.budget - offsets[slot]]
            offsets[slot + 1 :] += len(new)
            tokens[offsets[slot] : offsets[slot + 1]] = new
            table[slot, : len(request.pages)] = request.pages
            lengths[slot] = request.cached = request.cached + len(new)

        batch = llama.Batch(tokens, offsets, lengths, table)
        hidden, self.memory = llama.forward(self.config, self.weights, self.memory, batch, self.backend)
        logits = np.asarray(llama.logits(self.weights, hidden, offsets[1:] - 1))

        grown = [(request, row) for request, row in zip(self.running, logits, strict=False) if not request.unseen]
        for request, row in grown:
            request.answer.append(int(row.argmax()))
            if request.is_finished:
                self.free += request.pages
                self.running.remove(request)
        return grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--cache", choices=llama.CACHE_TYPES, default="plain")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--slots", type=int, default=3, help="requests that run at once")
    parser.add_argument("--budget", type=int, default=32, help="tokens in one step")
    llama.add_options(parser)
    options = parser.parse_args()
    if min(options.max_new_tokens, options.slots, options.budget) < 1:
        parser.error("--max-new-tokens, --slots and --budget must be at least 1")
    config, weights, tokenizer = llama.from_options(parser, options)

    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    requests = [Request(prompt, options.max_new_tokens, tokenizer.eos_token_id) for prompt in prompts]
    most = max(request.pages_needed for request in requests)
    kind = llama.CACHE_TYPES[options.cache]
    memory = llama.allocate(
        config,
        weights,
        options.slots * most,
        most * PAGE_SIZE,
        kind,
        llama.calibration_tokens(tokenizer, most * PAGE_SIZE),
    )
    engine = Engine(config, weights, memory, options.slots, options.budget, options.backend)
    printed = dict.fromkeys(requests, 0)
    for number, request in enumerate(requests):
        print(f"{number}> {options.prompts[number]}")
        engine.submit(request)
    for request, _ in engine.stream():
        text = tokenizer.decode(request.answer, skip_special_tokens=True)[printed[request] :]
        end = len(text) if request.is_finished else text.rfind("\n") + 1 or (len(text) > 80) * (text.rfind(" ") + 1)
        for line in text[:end].splitlines():
            print(f"{requests.index(request)}: {line}", flush=True)
        printed[request] += end


if __name__ == "__main__":
    main()
