"""The backward pass for a `HeadDecay`: up to three more scans, and a kernel for the decay.

d_q            = a forward scan of (d_out, v, k)
d_k            = a reverse scan of (v, d_out, q)
d_v, d_initial = a reverse scan of (k, q, d_out)

The last two both read q and d_out from the end on, so they share a launch if their shapes are the same.
"""

from dataclasses import replace

from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.portable.states import move_states
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence
from pallas_kernels.problems.states import Move, past_the_scan
from pallas_kernels.tiled.linear.decay_gradient import decay_gradient
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.scan import linear_scans
from pallas_kernels.tiled.memory.alignment import cut_to


def linear_gradients(target: Target, backward: LinearBackward) -> dict[str, Array]:
    problem = replace(backward.problem, returns_states=False)
    wanted = backward.wanted
    d_out = backward.d_out
    swapped = replace(problem, transposed=not problem.transposed)
    of_q = replace(swapped, q=d_out, k=problem.v, v=problem.k)
    in_reverse = {}
    if "k" in wanted:
        in_reverse["k"] = replace(swapped, q=problem.v, k=d_out, v=problem.q, initial=backward.d_final)
    if wanted & {"v", "initial"}:
        of_v = replace(problem, q=problem.k, k=problem.q, v=d_out, initial=backward.d_final)
        in_reverse["v"] = replace(of_v, returns_states="initial" in wanted)
    gradients = _scans(target, {"q": of_q}, reverse=False) if "q" in wanted else {}
    are_alike = problem.k.shape[-1] == problem.v.shape[-1]
    for together in [in_reverse] if in_reverse and are_alike else [{name: x} for name, x in in_reverse.items()]:
        gradients |= _scans(target, together, reverse=True)
    if "decay" in wanted:
        gradients["decay"] = decay_gradient(LinearScan.of(problem), d_out, backward.d_final)
    return {name: gradients[name] for name in wanted}


def _scans(target: Target, problems: dict[str, Recurrence], *, reverse: bool) -> dict[str, Array]:
    """Returns each scan's output under its name, and a final state as the gradient of the initial one."""
    scans = {name: LinearScan.of(problem, reverse=reverse) for name, problem in problems.items()}
    types = [
        (x.out_type(), replace(x, k=problems[name].k, v=problems[name].v).final_type()) for name, x in scans.items()
    ]
    results = linear_scans(target, list(scans.values()), types, shortest=1)
    gradients = {}
    for (name, scan), (out, final) in zip(scans.items(), results, strict=True):
        gradients[name] = cut_to(problems[name].v.shape[-1], out)
        if final is None:
            continue
        tokens = scan.tokens
        if tokens.is_packed or tokens.lengths is not None:
            final = move_states(target, Move(tokens, None, past_the_scan), scan.initial, final)
        gradients["initial"] = final
    return gradients
