"""Checks and times workloads, each in a process of its own.

Compiling takes far longer than timing. So several processes prepare at once, and then have the GPU in turn.
"""

import contextlib
import faulthandler
import functools
import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.calls import Call, JaxCall, as_graph
from benchmarks.peers import PEERS
from benchmarks.serving import Fp8
from benchmarks.suite import EVERY_WORKLOAD, MAIN, Workload
from benchmarks.workloads import Inputs

type Result = dict[str, Any]

_MOST_ERROR = 1e-2  # relative, in the 2-norm; right bfloat16 results have a third of that or less
_MOST_FP8_ERROR = 1e-1  # where weights are rounded to fp8
_GRAPH_MICROSECONDS = 2000  # about, so that starting a graph is a small part of its time


class _Contender(NamedTuple):
    call: Call
    graph: Call | None
    result: Result


_prepared: list[_Contender] = []  # in a worker: jattn first, and then the peers that work


def in_a_process[Value](function: Callable[[], Value]) -> Value:
    """The calling process stays off the GPU."""
    with worker() as process:
        return process.submit(function).result()


def measure(names: Sequence[str], peers: Sequence[str], *, jobs: int, rounds: int) -> Iterator[tuple[str, Result]]:
    for batch in itertools.batched(names, jobs):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(worker()) for _ in batch]
            futures = [process.submit(prepare, name, peers) for process, name in zip(workers, batch, strict=True)]
            wait(futures)
            for name, process, future in zip(batch, workers, futures, strict=True):
                last: Future[Any] = future if future.exception() else process.submit(time_prepared, name, rounds)
                error = last.exception()
                yield name, _failure(error) if error else last.result()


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
    # A main workload's inputs are several times the L2 cache, so in turn with a copy none of them is found there.
    copy = jax.tree.map(jnp.copy, inputs) if name in MAIN else None

    def enter(contender: str, make: Callable[[Workload, Inputs], Call | None]) -> Result | None:
        if (call := make(workload, inputs)) is None:
            return None
        result = {"status": "ok", "error": _error(workload, inputs, call, _most_error(workload, contender))}
        graph = None if copy is None else as_graph([call, make(workload, copy)], _graph_rounds(workload))
        _prepared.append(_Contender(call, graph, result))
        return result

    cost = _cost_of_compiling(workload, inputs)
    enter("jattn", _ours)
    ours = _prepared[0].result
    ours |= cost | {"peers": {}}
    for peer in peers:
        try:
            if result := enter(peer, PEERS[peer]):
                ours["peers"][peer] = result
        except ImportError as error:
            ours["peers"][peer] = {"status": "missing", "reason": str(error)}
        except Exception as error:  # one library's failure is a result, and should not cost the others theirs
            ours["peers"][peer] = _failure(error)


@time_limit(600)
def time_prepared(name: str, rounds: int) -> Result:
    """The contenders alternate, so that a drift in the card's clock reaches all alike.

    Graphs come first, since the profiler slows a process's launches once it has run.
    """
    calls = 2 * _graph_rounds(EVERY_WORKLOAD[name])
    graphs = [(x.graph, x.result) for x in _prepared if x.graph is not None]
    replayed = [[timing.between_replays(graph) / calls for graph, _ in graphs] for _ in range(rounds)]
    for (_, result), times in zip(graphs, zip(*replayed, strict=True), strict=True):
        result["in_graph"] = statistics.median(times)
    taken = [[timing.by_kernel(contender.call) for contender in _prepared] for _ in range(rounds)]
    for contender, own in zip(_prepared, zip(*taken, strict=True), strict=True):
        contender.result["microseconds"] = statistics.median(total for total, _ in own)
    return _prepared[0].result | {"kernels": taken[-1][0][1]}


def worker() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch"])
    return ProcessPoolExecutor(1, context)


def _ours(workload: Workload, inputs: Inputs) -> JaxCall:
    arguments = [x.copy() if i in workload.donated else x for i, x in enumerate(inputs)]
    return JaxCall(_jitted(workload), arguments, workload.donated)


@functools.cache
def _jitted(workload: Workload) -> Any:
    return jax.jit(workload.call, donate_argnums=workload.donated)


def _cost_of_compiling(workload: Workload, inputs: Inputs) -> Result:
    started = time.perf_counter()
    memory = _jitted(workload).lower(*inputs).compile().memory_analysis()
    seconds = time.perf_counter() - started
    return {"compile_seconds": seconds, "temporary_share": memory.temp_size_in_bytes / workload.bytes}


def _graph_rounds(workload: Workload) -> int:
    """Returns how often a graph takes its two sets of inputs, by the time that a Hopper needs at least."""
    microseconds = max(workload.bytes / 4e6, workload.flops / 8e8)
    return math.ceil(_GRAPH_MICROSECONDS / (2 * microseconds))


def _most_error(workload: Workload, contender: str) -> float:
    has_fp8_weights = contender == "XQA" or (
        isinstance(workload, Fp8) and (workload.fp8_weights or contender == "cuDNN")
    )
    return _MOST_FP8_ERROR if has_fp8_weights else _MOST_ERROR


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
