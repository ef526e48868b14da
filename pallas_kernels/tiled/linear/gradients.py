"""The backward pass for a `HeadDecay`: up to three more scans, and a kernel for the decay.

d_q            = a forward scan of (d_out, v, k)
d_k            = a reverse scan of (v, d_out, q)
d_v, d_initial = a reverse scan of (k, q, d_out)
"""

from dataclasses import replace
from typing import Any

from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.portable.states import move_states
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence
from pallas_kernels.problems.states import Move, past_the_scan
from pallas_kernels.tiled.linear.decay_gradient import decay_gradient
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.scan import linear_scan
from pallas_kernels.tiled.memory.alignment import cut_to


def linear_gradients(target: Target, backward: LinearBackward) -> dict[str, Array]:
    problem = replace(backward.problem, returns_states=False)
    wanted = backward.wanted
    d_out = backward.d_out
    swapped = replace(problem, transposed=not problem.transposed)
    gradients = {}
    if "q" in wanted:
        gradients["q"], _ = _scan(target, replace(swapped, q=d_out, k=problem.v, v=problem.k), reverse=False)
    if "k" in wanted:
        of_k = replace(swapped, q=problem.v, k=d_out, v=problem.q, initial=backward.d_final)
        gradients["k"], _ = _scan(target, of_k, reverse=True)
    if wanted & {"v", "initial"}:
        of_v = replace(problem, q=problem.k, k=problem.q, v=d_out, initial=backward.d_final)
        of_v = replace(of_v, returns_states="initial" in wanted)
        gradients["v"], gradients["initial"] = _scan(target, of_v, reverse=True)
    if "decay" in wanted:
        gradients["decay"] = decay_gradient(LinearScan.of(problem), d_out, backward.d_final)
    return {name: gradients[name] for name in wanted}


def _scan(target: Target, problem: Recurrence, *, reverse: bool) -> tuple[Array, Any]:
    scan = LinearScan.of(problem, reverse=reverse)
    tokens = scan.tokens
    final_type = replace(scan, k=problem.k, v=problem.v).final_type()
    out, final = linear_scan(target, scan, (scan.out_type(), final_type), shortest=1)
    if final is not None and (tokens.is_packed or tokens.lengths is not None):
        final = move_states(target, Move(tokens, None, past_the_scan), scan.initial, final)
    return cut_to(problem.v.shape[-1], out), final
