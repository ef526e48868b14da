"""The forward and the backward pass of the convolution, on checked and flattened arguments."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._transforms import autodiff
from pallas_kernels.core.types import F32, like
from pallas_kernels.problems.convolution import Convolution

type Operands = tuple[Convolution, Any]
"""A call and its pool, if it has one."""


def convolve(problem: Convolution, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    run = functools.partial(dispatch.run, backend=backend)
    state_type = problem.final_type() if pool is None else like(pool)

    def forward(operands: Operands) -> tuple[Array, Array]:
        out, states = run("convolution", operands, (like(problem.x), state_type if pool is None else operands[1]))
        return out, states

    def save(operands: Operands) -> tuple[Any, Convolution]:
        """Keeps the requests' own states and not the pool, so that the pool is still updated in place."""
        kept, pool = operands
        if pool is not None:
            windows = run("first_windows", operands, jax.ShapeDtypeStruct(kept.final_type().shape, F32))
            kept = replace(kept, initial=autodiff.name_states(windows))
        return forward(operands), kept

    def pull_back(kept: Convolution, cotangents: Any, wanted: Operands) -> Operands:
        d_out, d_states = cotangents
        d_out = jnp.zeros_like(kept.x) if d_out is None else d_out
        if d_states is None and kept.pool is not None:
            d_states = jnp.zeros_like(state_type)
        earlier = None if kept.initial is None else state_type
        types = {"x": kept.x, "kernel": kept.kernel, "bias": kept.bias, "states": earlier}
        gradients = dict(run("convolution_gradients", (kept, d_out, d_states), jax.tree.map(like, types)))
        d_earlier = gradients.pop("states")
        if kept.pool is None and kept.initial is not None:
            gradients["initial"] = d_earlier
        return replace(autodiff.no_gradients(wanted[0]), **gradients), None if kept.pool is None else d_earlier

    if problem.accepted is not None:
        return autodiff.without_gradient("accepted", (problem, pool), forward)
    if problem.pool is not None and problem.pool.checkpoints is not None:
        return autodiff.without_gradient("checkpoint_at", (problem, pool), forward)
    return autodiff.differentiable((problem, pool), forward, pull_back, save)
