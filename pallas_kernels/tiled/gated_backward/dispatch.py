"""Runs the kernels of one backward pass with gates.

    reverse_scan     d_v, d_initial, and the gradient of the state after each chunk
    states_scan      the state before each chunk, and what its tokens write
    chunk_gradients  d_q, d_k, d_decay and d_strength

The forward pass keeps only its inputs. What the scans record lives for the length of this pass.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, like
from pallas_kernels.core.views import dense
from pallas_kernels.problems.recurrence import LinearBackward
from pallas_kernels.problems.rules import Delta
from pallas_kernels.tiled.delta.correction import DeltaCorrection
from pallas_kernels.tiled.gated_backward.chunks import chunk_gradients
from pallas_kernels.tiled.gated_backward.inverses import inverses_type
from pallas_kernels.tiled.gated_backward.records import Record
from pallas_kernels.tiled.gated_backward.reverse_scan import Reversed, reverse_scan
from pallas_kernels.tiled.gated_backward.states_scan import states_scan
from pallas_kernels.tiled.gated_backward.tasks import Inputs
from pallas_kernels.tiled.memory.alignment import aligned, aligned_recurrence, cut_to


def gated_gradients(target: Target, backward: LinearBackward) -> dict[str, Array]:
    if backward.problem.group > 1:
        return _sum_over_members(target, backward)
    problem = aligned_recurrence(backward.problem)
    d_out = aligned(backward.d_out)
    types = backward.gradient_types()
    correction = DeltaCorrection() if isinstance(problem.rule, Delta) else None
    needs_chunks = bool(backward.wanted - {"v", "initial"})
    records = (Record.of_states(problem), inverses_type(problem)) if needs_chunks else (None, None)
    results = Reversed(like(d_out), types.get("initial"), *records)
    d_v, d_initial, d_states, inverses = reverse_scan(target, problem, correction, d_out, backward.d_final, results)
    gradients = {"v": d_v, "initial": d_initial}
    if d_states is not None:
        history = states_scan(target, problem, correction, inverses)
        inputs = Inputs(problem, d_out, None if correction is None else d_v, history, d_states)
        gradients |= chunk_gradients(target, inputs)._asdict()
    return {name: cut_to(own.shape[-1], gradients[name]).astype(own.dtype) for name, own in types.items()}


def _sum_over_members(target: Target, backward: LinearBackward) -> dict[str, Array]:
    """Gives each of the query heads that read one state a pass of its own. The first takes the final state's share."""
    problem = backward.problem
    q = dense(problem.q)
    d_out = dense(backward.d_out)
    members = [
        gated_gradients(
            target,
            LinearBackward(
                replace(problem, q=q[:, member :: problem.group]),
                d_out[:, member :: problem.group],
                None if member else backward.d_final,
                backward.wanted,
            ),
        )
        for member in range(problem.group)
    ]

    def joined(name: str, shares: list[Array]) -> Array:
        if name == "q":
            return jnp.stack(shares, axis=2).reshape(q.shape)
        return jnp.stack(shares).sum(axis=0, dtype=F32).astype(shares[0].dtype)

    return {name: joined(name, [own[name] for own in members]) for name in backward.wanted}
