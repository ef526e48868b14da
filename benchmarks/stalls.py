"""What changing sizes cost a torch program: chats with a Llama in transformers, and an engine's mixed steps.

Each figure comes from a new process, with a store of compiled kernels that is empty or that the last one has filled.
"""

import argparse
import functools
import importlib.metadata
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_bridge
from benchmarks import timing
from benchmarks.tables import Rows, Tables

LLAMA = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
PROMPTS = 40, 100, 23, 300, 41, 41
NEW_TOKENS = 48
_WARM_CHATS = 30

LIMITS = {"max_tokens": 8192, "max_requests": 256, "max_table_width": 2048}
STEPS = 1000
_PAGE = 16
_PAGES = 2**14


def _seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def chats(implementation: str, compares: bool) -> dict[str, float]:
    """The weights are random, and every chat runs to its last token.

    Processes differ in speed by more than warm chats do. So one that `compares` lets both implementations take turns.
    """
    import transformers

    torch_bridge.transformers.register()
    torch.manual_seed(0)
    with torch.device("cuda"):
        options = {"attn_implementation": implementation, "dtype": torch.bfloat16}
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA), **options).eval()
        prompts = [torch.randint(LLAMA["vocab_size"], (1, length)) for length in PROMPTS]

    def chat(prompt: Tensor) -> float:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        mask = torch.ones_like(prompt)
        return _seconds(lambda: model.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths))

    times = list(map(chat, prompts))
    row = {"Six chats, s": sum(times), "The first, s": times[0]}
    if not compares:
        return row
    warm: dict[str, list[float]] = {"jattn": [], "sdpa": []}
    for name in [*warm] * _WARM_CHATS:
        model.set_attn_implementation(name)
        warm[name].append(chat(prompts[-1]))
    return row | {f"A warm chat on {name}, s": statistics.median(own[1:]) for name, own in warm.items()}


class Step(NamedTuple):
    tokens: int
    offsets: Tensor
    kv_lens: Tensor
    table: Tensor
    slots: Tensor


def draw_step(draw: random.Random) -> Step:
    """Requests, tokens and the table's width are even on a log scale. Up to four requests are prompts."""

    def up_to(limit: int) -> int:
        return int((limit + 1) ** draw.random())

    requests = up_to(LIMITS["max_requests"])
    width = up_to(LIMITS["max_table_width"])
    lengths = [1] * requests
    for i in draw.sample(range(requests), min(requests, draw.randint(0, 4))):
        lengths[i] = up_to(min(width * _PAGE, LIMITS["max_tokens"] - sum(lengths) + 1))
    as_tensor = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
    kv_lens = as_tensor([draw.randint(length, width * _PAGE) for length in lengths])
    table = torch.randint(_PAGES, (requests, width), dtype=torch.int32, device="cuda")
    slots = as_tensor(draw.sample(range(LIMITS["max_requests"]), requests))
    return Step(sum(lengths), as_tensor([0, *itertools.accumulate(lengths)]), kv_lens, table, slots)


def hybrid_ops() -> dict[str, Callable[[Step], Any]]:
    """Returns the ops of one softmax layer and one of Gated DeltaNet, each as a function of a step."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    rows = LIMITS["max_tokens"]
    cache = torch_bridge.PagedKVCache(normal(_PAGES, _PAGE, 8, 128), normal(_PAGES, _PAGE, 8, 128))
    q, k, keys, values = (normal(rows, heads, 128) for heads in (32, 8, 16, 32))
    gates = torch.rand(rows, 32, device="cuda")
    states = torch.zeros(LIMITS["max_requests"], 32, 128, 128, device="cuda")
    channels, taps, windows = normal(rows, 8192), normal(8192, 4), normal(LIMITS["max_requests"], 3, 8192)

    def delta_rule(x: Step) -> Any:
        key, value, gate = (tensor[: x.tokens] for tensor in (keys, values, gates))
        options = {"beta": gate, "normalize": True, "cu_seqlens": x.offsets}
        return torch_bridge.segmented_linear_attention(key, key, value, gate, states, x.slots, **options)

    return {
        "append_kv": lambda x: torch_bridge.append_kv(
            cache, k[: x.tokens], k[: x.tokens], x.table, x.kv_lens, cu_seqlens=x.offsets
        ),
        "paged_attention": lambda x: torch_bridge.paged_attention(
            q[: x.tokens], cache, x.table, x.kv_lens, cu_seqlens_q=x.offsets
        ),
        "segmented_causal_conv": lambda x: torch_bridge.segmented_causal_conv(
            channels[: x.tokens], taps, windows, x.slots, cu_seqlens=x.offsets
        ),
        "segmented_linear_attention": delta_rule,
    }


def steps() -> Rows:
    ops = hybrid_ops()
    draw = random.Random(0)
    example = draw_step(draw)
    rows = {}
    for name, op in ops.items():
        started = time.perf_counter()
        programs = torch_bridge.precompile(op, example, **LIMITS, progress=False)
        rows[name] = {"Programs": programs, "precompile, s": time.perf_counter() - started}
    times = [
        {name: _seconds(functools.partial(op, step)) for name, op in ops.items()}
        for step in map(draw_step, [draw] * STEPS)
    ]
    for name, row in rows.items():
        row["Longest step, ms"] = 1e3 * max(step[name] for step in times)
    totals = {column: sum(row[column] for row in rows.values()) for column in ("Programs", "precompile, s")}
    return rows | {"All four": totals | {"Longest step, ms": 1e3 * max(sum(step.values()) for step in times)}}


def _in_a_new_process[Value](function: Callable[..., Value], *arguments: Any) -> Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["chats", "steps"], default=["chats", "steps"])
    parser.add_argument("--output", type=Path, default=Path("benchmark-results-stalls.json"))
    options = parser.parse_args()
    try:
        setting = _in_a_new_process(timing.setting)
    except timing.NoHopperError as error:
        parser.error(str(error))
    versions = (f"{name} {importlib.metadata.version(name).partition('+')[0]}" for name in ("torch", "transformers"))
    report = Tables(parser.prog, ", ".join([setting, *versions]))
    with tempfile.TemporaryDirectory() as store:
        os.environ["JATTN_CACHE_DIR"] = store
        if "chats" in options.parts:
            runs = {
                "SDPA": ("sdpa", False),
                "jattn, empty store": ("jattn", False),
                "jattn, full store": ("jattn", True),
            }
            rows = {name: _in_a_new_process(chats, *run) for name, run in runs.items()}
            report.add("Chats with a Llama of 1B parameters", rows, options.output)
        if "steps" in options.parts:
            for title in ("with an empty store", "after a restart"):
                report.add(f"1,000 mixed steps, {title}", _in_a_new_process(steps), options.output)


if __name__ == "__main__":
    main()
