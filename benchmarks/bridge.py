"""What a call from PyTorch costs: host time beside torch's SDPA, device time beside JAX's, and memory."""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import jattn
import torch_bridge
from benchmarks import any_size, compat, timing
from benchmarks.host import Call, host_microseconds
from benchmarks.suite import WORKLOADS
from benchmarks.tables import Rows, Tables
from benchmarks.workloads import Softmax, Training, with_gradients

ROUTES = {"Direct launch": True, "DLPack": False}
_LAYOUTS: dict[str, Callable[..., Any]] = {
    "fused": lambda *qkv: torch.cat(qkv, 2).split([x.shape[2] for x in qkv], 2),
    "transposed": lambda *qkv: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv],
}


def small_calls() -> tuple[dict[str, Call], dict[str, Call]]:
    """Ours, and SDPA's under the same names."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, k, v = (normal(1, 128, heads, 128) for heads in (32, 8, 8))
    fused = _LAYOUTS["fused"](q, k, v)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    cache = torch_bridge.PagedKVCache(normal(64, 16, 8, 128), normal(64, 16, 8, 128))
    step = normal(4, 1, 32, 128)
    table = torch.arange(64, dtype=torch.int32, device="cuda").view(4, 16)
    lengths = torch.full_like(table[:, 0], 256)
    new = normal(4, 1, 8, 128)
    pool = normal(4, 8, 128, 128).float()
    slots = table[0, :4]
    decay = torch.ones(8, device="cuda")
    attend = functools.partial(torch_bridge.attention, causal=True)
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)

    def softmax_calls(function: Callable[..., Any], arrange: Callable[[Any], Any]) -> dict[str, Call]:
        plain, views, trained, (d_out,) = (list(map(arrange, x)) for x in ((q, k, v), fused, leaves, [q]))
        return {
            "attention": lambda: function(*plain),
            "attention, fused views": lambda: function(*views),
            "attention, requiring grad": lambda: function(*trained),
            "attention and its backward": lambda: torch.autograd.grad(function(*trained), trained, d_out),
        }

    inputs = itertools.cycle(normal(2000, 128, 8, 128).split(1))  # more addresses than the DLPack route remembers
    longest = [normal(1, 400, heads, 128) for heads in (32, 8, 8)]
    changing = itertools.cycle([[x[:, :length] for x in longest] for length in range(100, 400)])  # none is remembered
    ours = softmax_calls(attend, lambda x: x) | {
        "paged decode": lambda: torch_bridge.paged_attention(step, cache, table, lengths),
        "append": lambda: torch_bridge.append_kv(cache, new, new, table, lengths),
        "linear step": lambda: torch_bridge.segmented_linear_attention(step, new, new, decay, pool, slots),
        "attention, new addresses": lambda: attend(next(inputs), next(inputs), next(inputs)),
        "attention, a new size each time": lambda: attend(*next(changing)),
    }
    return ours, softmax_calls(sdpa, lambda x: x.transpose(1, 2))


def measure_host() -> Rows:
    ours, sdpa = small_calls()
    results = dict[str, dict[str, float]]()
    for name, call in ours.items():
        calls = {"Direct launch": call} | ({"SDPA": sdpa[name]} if name in sdpa else {})
        results[name] = in_turns(host_microseconds, calls)
        with torch_bridge.configure(direct_launch=False):
            results[name]["DLPack"] = host_microseconds(call)
    return results


def from_torch(workload: Any, tensors: list[Any], *, direct: bool) -> Any:
    with torch_bridge.configure(strict=True, direct_launch=direct):
        if isinstance(workload, Softmax) and workload.page_size:
            return [torch_bridge.paged_attention(tensors[0], torch_bridge.PagedKVCache(*tensors[1:3]), *tensors[4:])]
        qkv = [x.detach().requires_grad_(isinstance(workload, Training)) for x in tensors[:3]]
        out = torch_bridge.attention(*qkv, causal=True)
        return [out.detach(), *(torch.autograd.grad(out, qkv, tensors[-1]) if out.requires_grad else ())]


def paced_microseconds(call: Call) -> float:
    """Wall time per call of 20 in a row. Unlike device time, it includes the gaps between kernels."""
    time.sleep(0.2)
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(20):
        result = call()
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / 20 * 1e6


def device_microseconds(call: Call) -> float:
    """The profiler needs the kernels in order, so they come from one thread."""
    with torch.autograd.set_multithreading_enabled(False):
        return timing.microseconds(call)


def in_turns(timer: Callable[[Call], float], calls: dict[str, Call]) -> dict[str, float]:
    """The median of three rounds, in which the callers take turns."""
    rounds = [{caller: timer(call) for caller, call in calls.items()} for _ in range(3)]
    return {caller: statistics.median(one[caller] for one in rounds) for caller in calls}


def checked_calls(name: str) -> dict[str, Call]:
    workload = WORKLOADS[name]
    inputs = workload.inputs()
    tensors = list(map(torch_bridge.to_torch, inputs))
    calls: dict[str, Call] = {"JAX": functools.partial(jax.jit(workload.call), *inputs)}
    calls |= {route: functools.partial(from_torch, workload, tensors, direct=x) for route, x in ROUTES.items()}
    for layout, arrange in _LAYOUTS.items() if name.startswith("F") else ():
        calls[layout] = functools.partial(from_torch, workload, [*arrange(*tensors[:3]), *tensors[3:]], direct=True)
    expected = [torch_bridge.to_torch(x).float() for x in jax.tree.leaves(calls["JAX"]())]
    for caller in list(calls)[1:]:
        for got, want in zip(calls[caller](), expected, strict=True):
            if not (got - want).norm() < 1e-3 * want.norm():
                raise ArithmeticError(f"{name} by {caller} differs from its result in JAX")
    return calls


def measure_fallback() -> Rows:
    """Times F1 on the XLA backend, which GPUs without kernels get, beside the FlashAttention-2 that torch has."""
    q, k, v = WORKLOADS["F1"].inputs()[:3]
    attend = functools.partial(jattn.attention, causal=True, backend="xla")
    forward = jax.jit(attend)
    both_passes = jax.jit(functools.partial(with_gradients, attend, (0, 1, 2)))
    tensors = [torch_bridge.to_torch(x).transpose(1, 2).requires_grad_() for x in (q, k, v)]

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def flash() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)

    pairs: dict[str, tuple[Call, Call]] = {
        "F1": (lambda: forward(q, k, v), flash),
        "F1b": (lambda: both_passes(q, k, v, q), lambda: torch.autograd.grad(flash(), tensors, tensors[0].detach())),
    }
    times = {name: list(map(wall_microseconds, calls)) for name, calls in pairs.items()}
    return {name: {"XLA backend": a, "FlashAttention-2": b, "Ratio": a / b} for name, (a, b) in times.items()}


def wall_microseconds(call: Call) -> float:
    jax.block_until_ready(call())
    return statistics.median(paced_microseconds(call) for _ in range(3))


def measure_growth() -> Rows:
    """In KiB, over 10,000 calls of each pass that follow 1,000."""
    call = small_calls()[0]["attention and its backward"]
    results = {}

    def use(calls: int) -> dict[str, int]:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        in_jax = jax.devices()[0].memory_stats()["bytes_in_use"]
        return {"torch": torch.cuda.memory_allocated(), "JAX": in_jax, "host": resident}

    for route, direct in ROUTES.items():
        with torch_bridge.configure(direct_launch=direct):
            before = use(1000)
            after = use(10_000)
        results[route] = {kind: (after[kind] - before[kind]) / 1024 for kind in before}
    return results


def leaves_room(imports: str) -> bool:
    """Whether torch gets 60 GB after a call by each route, in a process with no settings."""
    program = f"""
import {imports}
q = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16, device="cuda")
torch_bridge.wrap(lambda x: x.sum())(torch_bridge.attention(q, q, q)).item()
jax.numpy.ones(1).block_until_ready()
torch.empty(60 * 10**9, dtype=torch.uint8, device="cuda")
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    return subprocess.run([sys.executable, "-c", program], env=environment, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bridge", description=__doc__)
    parts = ["room", "host", "drop-ins", "growth", "sizes", "fallback", "device"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results-bridge.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("the benchmark needs a Hopper GPU")

    report = Tables(parser.prog, f"{timing.setting()} and torch {torch.__version__.partition('+')[0]}")
    show = functools.partial(report.add, path=options.output)
    if "room" in options.parts:
        room = {x: leaves_room(x) for x in ("torch, torch_bridge, jax", "jax, torch, torch_bridge")}
        print(f"torch can still allocate 60 GB: {room}")
    if "host" in options.parts:  # before the profiler has started, which slows every launch
        show("Host time per warm call, µs", measure_host())
    if "drop-ins" in options.parts:
        show("Host time of the drop-ins, µs", compat.measure())
    if "growth" in options.parts:
        show("Growth of memory over 10,000 calls, KiB", measure_growth())
    if "sizes" in options.parts:
        rows = {name: in_turns(device_microseconds, any_size.contenders(name)) for name in any_size.CALLS}
        show("Device time with the sizes given at launch, µs", rows)
    if "fallback" in options.parts:
        show("Wall time of the fallback, µs", measure_fallback())
    if "device" in options.parts:
        calls = {name: checked_calls(name) for name in ("F1", "F1b", "P1/16")}
        for title, timer in (("Wall time in a row, µs", paced_microseconds), ("Device time, µs", device_microseconds)):
            show(title, {name: in_turns(timer, one) for name, one in calls.items()})


if __name__ == "__main__":
    main()
