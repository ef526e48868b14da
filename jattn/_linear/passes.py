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
from pallas_kernels.problems.recurrence import LinearBackward, Recurrence
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.states import Move

type Operands = tuple[Recurrence, Any]
"""A call and its pool, if it has one."""


def advance(problem: Recurrence, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    run = functools.partial(dispatch.run, backend=backend)
    state_type = problem.final_type() if pool is None else like(pool)

    def forward(operands: Operands) -> tuple[Array, Array]:
        out, final = run("linear", operands, (problem.out_type(), state_type if pool is None else operands[1]))
        return out, final

    def move(problem: Recurrence, choose: Any, source: Array, pool: Array | None = None) -> Array:
        """Moves states into the pool, or without one into a state for each request."""
        operands = Move(problem.tokens, problem.pool, choose), source, pool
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
        if kept.pool is None:
            return _gradients(run, kept, d_out, d_states, wanted[0]), None
        lengths = run("live_lengths", (kept.tokens, kept.pool), jax.ShapeDtypeStruct((kept.tokens.count,), jnp.int32))
        alone = replace(kept, tokens=replace(kept.tokens, lengths=lengths), pool=None)
        d_final = None if d_states is None else move(kept, states.final_from_pool, d_states)
        gradients = _gradients(run, alone, d_out, d_final, replace(wanted[0], initial=wanted[1]))
        d_pool = None
        if wanted[1]:
            assert gradients.initial is not None
            d_pool = jnp.zeros_like(state_type) if d_states is None else d_states
            d_pool = move(kept, states.initial_to_pool, gradients.initial, d_pool)
        return replace(gradients, initial=None), d_pool

    if problem.checkpoints is not None:
        return autodiff.without_gradient("checkpoint_at", (problem, pool), forward)
    return autodiff.differentiable((problem, pool), forward, pull_back, save)


def _gradients(run: Callable[..., Any], problem: Recurrence, d_out: Array, d_final: Any, wanted: Any) -> Recurrence:
    """Returns the gradients of a call without a pool."""
    rule = problem.rule
    flags = {name: getattr(wanted, name) for name in ("q", "k", "v", "initial")} | vars(wanted.rule)
    backward = LinearBackward(problem, d_out, d_final, frozenset(name for name, flag in flags.items() if flag is True))
    op = "linear_gradients" if isinstance(rule, HeadDecay) else "gated_gradients"
    gradients = dict(run(op, (backward,), backward.gradient_types())) if backward.wanted else {}
    d_decay = gradients.pop("decay", None)
    if d_decay is not None and rule.form == "head":
        d_decay = d_decay.sum(axis=0) if len(rule.decay) > 1 else d_decay.sum().reshape(1)
    gradients["rule"] = replace(rule, decay=d_decay, strength=gradients.pop("strength", None))
    if wanted.scale is True:
        unscaled, _ = run("linear", (replace(problem, scale=Constant(1.0)), None), (d_out, problem.final_type()))
        shares = jnp.where(unscaled == 0, 0.0, unscaled.astype(jnp.float32) * d_out.astype(jnp.float32))
        gradients["scale"] = shares.sum().reshape(1)
    return replace(autodiff.no_gradients(wanted), **gradients)
