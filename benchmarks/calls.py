"""A contender's call on one set of inputs, and several such calls as one CUDA graph."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

type Call = Callable[[], Any]

_AS_GRAPH = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}


@dataclass
class JaxCall:
    """A jitted function with its arguments. One that is donated comes back as the second result."""

    function: Callable[..., Any]
    arguments: list[Any]
    donated: tuple[int, ...] = ()

    def __call__(self) -> Any:
        result = self.function(*self.arguments)
        for i in self.donated:
            self.arguments[i] = result[1]
        return result


@dataclass
class _TorchGraph:
    graph: Any
    calls: Sequence[Call]  # they own the memory that the graph reads
    results: list[Any]

    def __call__(self) -> Any:
        self.graph.replay()
        return self.results


def as_graph(calls: Sequence[Any], rounds: int) -> Call:
    """Returns a call that starts a graph of all those calls in turn, so many times over."""
    return _xla_graph(calls, rounds) if isinstance(calls[0], JaxCall) else _torch_graph(calls, rounds)


def _xla_graph(calls: Sequence[JaxCall], rounds: int) -> Call:
    """Each round has its own parameters, or XLA would merge equal calls. Donated arrays pass through all."""
    donated = calls[0].donated

    def run(updated: list[dict[int, Any]], by_round: list[list[dict[int, Any]]]) -> Any:
        results = []
        for read, number in itertools.product(by_round, range(len(calls))):
            arguments = read[number] | updated[number]
            result = calls[0].function(*(arguments[i] for i in sorted(arguments)))
            updated[number] = dict.fromkeys(donated, result[1])
            results.append(result[0] if donated else result)
        return results, updated

    read = [{i: x for i, x in enumerate(call.arguments) if i not in donated} for call in calls]
    updated = [{i: call.arguments[i].copy() for i in donated} for call in calls]
    program = jax.jit(run, donate_argnums=0, compiler_options=_AS_GRAPH)
    return JaxCall(program, [updated, [read] * rounds], donated=(0,))


def _torch_graph(calls: Sequence[Call], rounds: int) -> Call:
    import torch

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # a backward pass remembers the stream of its first use
        for call in calls:
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = [call() for call in list(calls) * rounds]
    return _TorchGraph(graph, calls, results)
