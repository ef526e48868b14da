"""Checks and times each workload on jattn's kernels and on every peer that is installed."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # peers on torch need memory too

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.peers import PEERS, Call
from benchmarks.suite import BASELINES, WORKLOADS, Workload
from benchmarks.workloads import Inputs

_MOST_ERROR = 1e-2  # relative, in the 2-norm; right bfloat16 results have a third of that or less


def checked_time(workload: Workload, inputs: Inputs, call: Call) -> dict[str, float]:
    results = map(jnp.from_dlpack, jax.tree.leaves(call()))
    errors = [
        np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(want)
        for got, want in workload.samples(inputs, *results)
    ]
    if not (error := float(np.max(errors))) < _MOST_ERROR:
        raise ArithmeticError(f"the result is off by {error:.2g} of its norm")
    return {"microseconds": timing.microseconds(call), "error": error}


def measure_jattn(workload: Workload, inputs: Inputs, ceilings: timing.Ceilings) -> dict[str, Any]:
    started = time.perf_counter()
    compiled = jax.jit(workload.call, donate_argnums=workload.donated).lower(*inputs).compile()
    compile_seconds, memory = time.perf_counter() - started, compiled.memory_analysis()
    assert memory is not None
    arguments = [x.copy() if i in workload.donated else x for i, x in enumerate(inputs)]

    def call() -> Any:
        result = compiled(*arguments)
        for i in workload.donated:
            arguments[i] = result[1]
        return result

    result: dict[str, Any] = checked_time(workload, inputs, call)
    if workload.ceiling == "matmul":
        rate, unit, ceiling = workload.flops / 1e6, "TFLOP/s", ceilings.matmul_tflop_per_s
    else:
        rate, unit, ceiling = workload.bytes / 1e3, "GB/s", getattr(ceilings, f"{workload.ceiling}_gb_per_s")
    rate /= result["microseconds"]
    return result | {
        "rate": rate,
        "unit": unit,
        "share_of_ceiling": rate / ceiling,
        "compile_seconds": compile_seconds,
        "temporary_share": memory.temp_size_in_bytes / workload.bytes,
    }


def measure_peer(name: str, workload: Workload, inputs: Inputs, ours: float) -> dict[str, Any] | None:
    try:
        if (call := PEERS[name](workload, inputs)) is None:
            return None
        result = checked_time(workload, inputs, call)
    except ImportError as error:
        return {"status": "missing", "reason": str(error)}
    except Exception as error:  # one library's failure is a result, and should not cost the others theirs
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:300]}
    return result | {"status": "ok", "ratio": result["microseconds"] / ours}


def describe(name: str, result: dict[str, Any]) -> str:
    peers = [
        f"{peer} {one['microseconds']:.0f} ({one['ratio']:.2f})" if one["status"] == "ok" else f"{peer} {one['status']}"
        for peer, one in result["peers"].items()
    ]
    return (
        f"{name:<14}{result['microseconds']:>7.1f}{result['rate']:>7.0f} {result['unit']:<8}"
        f"{result['share_of_ceiling']:>7.0%}{result['temporary_share']:>8.1%}{result['compile_seconds']:>8.1f} s  "
    ) + ", ".join(peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"))
    options, device = parser.parse_args(), jax.devices()[0]
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if getattr(device, "compute_capability", None) != "9.0":
        parser.error(f"the benchmark needs a Hopper GPU, and JAX found {device.device_kind}")

    ceilings = timing.ceilings()
    results: dict[str, Any] = {}
    report = {
        "device": device.device_kind,
        "jax": jax.__version__,
        "ceilings": ceilings._asdict(),
        "workloads": results,
    }
    print(
        "{}, JAX {}: copy {:.0f} GB/s, read {:.0f} GB/s, matrix product {:.0f} TFLOP/s".format(
            device.device_kind, jax.__version__, *ceilings
        )
    )
    print("workload           µs   rate         ceiling scratch   compile  peer µs (peer's time / ours)")
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        inputs = workload.inputs()
        result = results[name] = measure_jattn(workload, inputs, ceilings)
        peers = {peer: measure_peer(peer, workload, inputs, result["microseconds"]) for peer in options.peers}
        result["peers"] = {peer: one for peer, one in peers.items() if one is not None}
        print(describe(name, result), flush=True)
        options.output.write_text(json.dumps(report, indent=1) + "\n")
    if {"P6", "P6/prompts", "P6/decodes"} <= set(results):
        halves = results["P6/prompts"]["microseconds"] + results["P6/decodes"]["microseconds"]
        print(f"P6 takes {results['P6']['microseconds'] / halves:.2f} times as long as its halves run separately")
    for name in results:
        if {f"{name}b", f"{name}b/det"} <= set(results):
            forward, fast, slow = (results[name + suffix]["microseconds"] for suffix in ("", "b", "b/det"))
            print(f"{name}'s deterministic backward pass takes {(slow - forward) / (fast - forward):.2f} times as long")
    for name, baseline in BASELINES.items():
        if {name, baseline} <= set(results):
            ratio = results[baseline]["microseconds"] / results[name]["microseconds"]
            print(f"{name} runs at {ratio:.2f} times the speed of {baseline}")
    print(f"Saved in {options.output}, with the reason for each peer that is missing or failed")


if __name__ == "__main__":
    main()
