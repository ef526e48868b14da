"""The forward and the backward pass of linear attention, on checked and flattened arguments."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._transforms import autodiff
from pallas_kernels.core.types import like
from pallas_kernels.problems import states
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.states import Move

type Operands = tuple[Recurrence, Any]
"""A call and its pool, if it has one."""


def advance(problem: Recurrence, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    run = functools.partial(dispatch.run, backend=backend)
    state_type = _state_type(problem, pool)

    def forward(operands: Operands) -> tuple[Array, Array]:
        out, final = run("linear", operands, (problem.out_type(), state_type if pool is None else operands[1]))
        return out, final

    def move(problem: Recurrence, choose: Any, source: Array, pool: Array | None = None) -> Array:
        """Moves states into the pool, or without one into a state for each request."""
        operands = problem, Move(choose, state_type.shape[0]), source, pool
        return run("move_states", operands, problem.final_type() if pool is None else pool)

    def save(operands: Operands) -> tuple[Any, Recurrence]:
        """Keeps the requests' own states and not the pool, so that the pool is still updated in place."""
        kept, pool = operands
        if pool is not None:
            kept = replace(kept, initial=autodiff.name_states(move(kept, states.initial_from_pool, pool)))
        out, final = forward(operands)
        return (autodiff.name_output(out), final), kept

    def pull_back(kept: Recurrence, cotangents: Any, wanted: Operands) -> Operands:
        d_out, d_states = cotangents
        d_out = jnp.zeros_like(kept.out_type()) if d_out is None else d_out
        if kept.slots is None:
            return _gradients(run, kept, d_out, d_states, wanted[0]), None
        lengths = jax.ShapeDtypeStruct((kept.tokens.count,), jnp.int32)
        lengths = run("live_lengths", (kept, Move(states.initial_from_pool, state_type.shape[0])), lengths)
        alone = replace(kept, tokens=replace(kept.tokens, lengths=lengths), slots=None, has_state=None)
        d_final = None if d_states is None else move(kept, states.final_from_pool, d_states)
        gradients = _gradients(run, alone, d_out, d_final, replace(wanted[0], initial=wanted[1]))
        d_pool = None
        if wanted[1]:
            assert gradients.initial is not None
            d_pool = jnp.zeros_like(state_type) if d_states is None else d_states
            d_pool = move(kept, states.initial_to_pool, gradients.initial, d_pool)
        return replace(gradients, initial=None), d_pool

    return autodiff.differentiable((problem, pool), forward, pull_back, save)


def _state_type(problem: Recurrence, pool: Array | None) -> jax.ShapeDtypeStruct:
    return problem.final_type() if pool is None else like(pool)


def _gradients(run: Callable[..., Any], problem: Recurrence, d_out: Array, d_final: Any, wanted: Any) -> Recurrence:
    """Returns the gradients of a call without a pool."""

    def scan(q: Array, k: Array, v: Array, returns_states: bool = False, **changes: Any) -> Any:
        changed = replace(problem, q=q, k=k, v=v, returns_states=returns_states, **changes)
        return run("scan", (changed,), (changed.out_type(), changed.final_type()))

    q = problem.q
    k = problem.k
    v = problem.v
    gradients = {}
    if wanted.q:
        gradients["q"] = scan(d_out, v, k, transposed=True)[0]
    if wanted.k:
        gradients["k"] = scan(v, d_out, q, initial=d_final, reverse=True, transposed=True)[0]
    if wanted.v or wanted.initial:
        gradients["v"], gradients["initial"] = scan(k, q, d_out, bool(wanted.initial), initial=d_final, reverse=True)
    if wanted.decay:
        by_request = jax.ShapeDtypeStruct((problem.tokens.count, problem.heads), jnp.float32)
        by_head = run("decay_gradient", (problem, d_out, d_final), by_request).sum(axis=0)
        gradients["decay"] = by_head if len(problem.decay) > 1 else by_head.sum(keepdims=True)
    if wanted.scale is True:
        unscaled = scan(q, k, v, scale=Constant(1.0))[0].astype(jnp.float32)
        gradients["scale"] = jnp.where(unscaled == 0, 0.0, unscaled * d_out.astype(jnp.float32)).sum().reshape(1)
    return replace(autodiff.no_gradients(wanted), **gradients)
