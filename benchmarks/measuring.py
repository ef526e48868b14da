"""Checks and times workloads, each in a process of its own.

Compiling takes far longer than timing. So several processes prepare at once, and then have the GPU in turn.
"""

import contextlib
import faulthandler
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.peers import PEERS, Call
from benchmarks.suite import EVERY_WORKLOAD, Workload
from benchmarks.workloads import Inputs

type Result = dict[str, Any]

_MOST_ERROR = 1e-2  # relative, in the 2-norm; right bfloat16 results have a third of that or less
_MOST_ERRORS = {"XQA": 1e-1}  # of peers that trade accuracy for speed

_prepared: list[tuple[Call, Result]] = []  # in a worker: jattn's first, and then those of the peers that work


def in_a_process[Value](function: Callable[[], Value]) -> Value:
    """The calling process stays off the GPU."""
    with worker() as process:
        return process.submit(function).result()


def measure(names: Sequence[str], peers: Sequence[str], *, jobs: int, rounds: int) -> Iterator[tuple[str, Result]]:
    for batch in itertools.batched(names, jobs):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(worker()) for _ in batch]
            futures = [process.submit(prepare, name, peers) for process, name in zip(workers, batch, strict=True)]
            errors = [future.exception() for future in futures]
            for name, process, error in zip(batch, workers, errors, strict=True):
                yield name, _failure(error) if error else process.submit(time_prepared, rounds).result()


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Only the end of its process stops a kernel that hangs."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@time_limit(3600)  # peers compile and tune at first use
def prepare(name: str, peers: Sequence[str]) -> None:
    workload = EVERY_WORKLOAD[name]
    inputs = workload.inputs()
    call, ours = _compiled(workload, inputs)
    ours |= {"status": "ok", "error": _error(workload, inputs, call, _MOST_ERROR), "peers": {}}
    _prepared.append((call, ours))
    for peer in peers:
        try:
            if (theirs := PEERS[peer](workload, inputs)) is not None:
                most = _MOST_ERRORS.get(peer, _MOST_ERROR)
                ours["peers"][peer] = {"status": "ok", "error": _error(workload, inputs, theirs, most)}
                _prepared.append((theirs, ours["peers"][peer]))
        except ImportError as error:
            ours["peers"][peer] = {"status": "missing", "reason": str(error)}
        except Exception as error:  # one library's failure is a result, and should not cost the others theirs
            ours["peers"][peer] = _failure(error)


@time_limit(600)
def time_prepared(rounds: int) -> Result:
    """The contenders alternate, so that a drift in the card's clock reaches all alike."""
    taken = [[timing.by_kernel(call) for call, _ in _prepared] for _ in range(rounds)]
    for (_, result), own in zip(_prepared, zip(*taken, strict=True), strict=True):
        result["microseconds"] = statistics.median(total for total, _ in own)
    return _prepared[0][1] | {"kernels": taken[-1][0][1]}


def worker() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch"])
    return ProcessPoolExecutor(1, context)


def _compiled(workload: Workload, inputs: Inputs) -> tuple[Call, Result]:
    started = time.perf_counter()
    compiled = jax.jit(workload.call, donate_argnums=workload.donated).lower(*inputs).compile()
    seconds = time.perf_counter() - started
    memory = compiled.memory_analysis()
    assert memory is not None
    arguments = [x.copy() if i in workload.donated else x for i, x in enumerate(inputs)]

    def call() -> Any:
        result = compiled(*arguments)
        for i in workload.donated:
            arguments[i] = result[1]
        return result

    return call, {"compile_seconds": seconds, "temporary_share": memory.temp_size_in_bytes / workload.bytes}


def _error(workload: Workload, inputs: Inputs, call: Call, most: float) -> float:
    results = map(jnp.from_dlpack, jax.tree.leaves(call()))
    errors = [
        np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(want)
        for got, want in workload.samples(inputs, *results)
    ]
    if not (error := float(np.max(errors))) < most:
        raise ArithmeticError(f"the result is off by {error:.2g} of its norm")
    return error


def _failure(error: BaseException) -> Result:
    return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:300]}
