"""The forward and the backward pass of the convolution, on checked and flattened arguments. The second is plain JAX."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import put, take
from jattn._backends.xla import convolution as plain
from jattn._transforms import autodiff, sharding
from pallas_kernels.core.types import F32, like
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.survey import surveyed

type Operands = tuple[Convolution, Any]
"""A call and its pool, if it has one."""


def convolve(problem: Convolution, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    state_type = problem.final_type() if pool is None else like(pool)

    def forward(operands: Operands) -> tuple[Array, Array]:
        types = like(problem.x), state_type if pool is None else operands[1]
        out, states = dispatch.run("convolution", operands, types, backend=backend)
        return out, states

    def save(operands: Operands) -> tuple[Any, Convolution]:
        """Keeps the requests' own states and not the pool, so that the pool is still updated in place."""
        kept, pool = operands
        if pool is not None:
            sequence, _ = plain.requests_of(surveyed(kept))
            kept = replace(kept, initial=autodiff.name_states(plain.first_states(kept, sequence, pool)))
        return forward(operands), kept

    def pull_back(kept: Convolution, cotangents: Any, wanted: Operands) -> Operands:
        d_out, d_states = cotangents
        d_out = jnp.zeros_like(kept.x) if d_out is None else d_out
        d_states = jnp.zeros_like(kept.x, state_type.dtype, state_type.shape) if d_states is None else d_states
        gradients, d_states = _gradients(surveyed(kept), d_out, d_states)
        if pool is not None:
            return replace(autodiff.no_gradients(wanted[0]), **gradients), d_states
        return replace(
            autodiff.no_gradients(wanted[0]), initial=None if kept.initial is None else d_states, **gradients
        ), None

    if problem.accepted is not None:
        return autodiff.without_gradient("accepted", (problem, pool), forward)
    if problem.pool is not None and problem.pool.checkpoints is not None:
        return autodiff.without_gradient("checkpoint_at", (problem, pool), forward)
    return autodiff.differentiable((problem, pool), forward, pull_back, save)


def _gradients(problem: Convolution, d_out: Array, d_states: Array) -> tuple[dict[str, Any], Array]:
    """Returns the gradients of x and the weights, and that of the initial states or the pool."""
    sequence, ending = plain.requests_of(problem)
    has_pool = problem.pool is not None

    def results(inputs: dict[str, Any], initial: Array) -> tuple[Array, Array]:
        own = replace(problem, **inputs)
        return plain.outputs(own, initial), plain.states_after(own, initial, ending.tokens)

    initial: Any = problem.initial if has_pool else plain.first_states(problem, sequence, None)
    inputs = {"x": problem.x, "kernel": problem.kernel, "bias": problem.bias}
    _, back = jax.vjp(results, inputs, sharding.varying_like(initial, problem))
    d_final = take(d_states, ending.slot) if has_pool and d_states.size else d_states
    d_final = d_final.astype(F32) if d_states.size else jnp.zeros_like(initial)
    gradients, d_initial = back(sharding.varying_like((d_out, d_final), problem))
    if not has_pool:
        return gradients, d_initial.astype(d_states.dtype)
    return gradients, put(d_states, ending.slot, jnp.where(sequence.source[:, None, None] >= 0, d_initial, 0.0))
