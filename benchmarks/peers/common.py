"""What the peers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.calls import Call, JaxCall
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs, Softmax, Training, with_gradients

type Peer = Callable[[Workload, Inputs], Call | None]


def forward_of(workload: Workload) -> Any:
    return workload.forward if isinstance(workload, Training) else workload


def jitted(function: Callable[..., Any], *arrays: Any, **options: Any) -> JaxCall:
    return JaxCall(jax.jit(functools.partial(function, **options)), list(arrays))


def also_training(peer: Peer) -> Peer:
    """For a peer in JAX, whose call takes q, k and v first. None of them is timed in a deterministic mode."""

    def prepare(workload: Workload, inputs: Inputs) -> Call | None:
        if not isinstance(workload, Training):
            return peer(workload, inputs)
        forward: Any = (
            None if getattr(workload.forward, "deterministic", False) else peer(workload.forward, inputs[:-1])
        )
        return forward and jitted(
            functools.partial(with_gradients, forward.function, (0, 1, 2)), *forward.arguments, inputs[-1]
        )

    return prepare


def jax_mask(workload: Softmax) -> dict[str, Any]:
    return {"is_causal": workload.causal, "local_window_size": workload.window and (workload.window - 1, 0)}


def tensors(*arrays: Any) -> list[Any]:
    import torch

    return [torch.from_dlpack(jax.block_until_ready(array)).clone() for array in arrays]


def both_passes(output: Call, trained: Sequence[Any], d_out: Any) -> Call:
    import torch

    for tensor in trained:
        tensor.requires_grad_()

    def call() -> Any:
        # The profiler splits kernels into calls by their order, so all must come from one thread.
        with torch.autograd.set_multithreading_enabled(False):
            out = output()
            return out.detach(), *torch.autograd.grad(out, trained, d_out)

    return call


def on_tensors(attend: Callable[..., Any], workload: Workload, inputs: Inputs) -> Call:
    """For a peer in torch, whose function takes q, k and v."""
    qkv = tensors(*inputs[:3])
    output = functools.partial(attend, *qkv)
    return both_passes(output, qkv, *tensors(inputs[-1])) if isinstance(workload, Training) else output
