"""Decayed linear attention, with states passed in and out or kept in a pool."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._linear import passes as linear_passes
from jattn._transforms import sharding
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.segments import Segments


def linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    initial_state: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes linear attention with a decay for each head (lightning attention).

    For each token, state = exp(-decay) * state + outer(k, v), and out = scale * q @ state.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with KV heads that divide its heads.
        v: Like k, with a last dim of its own.
        decay: A number or [KV heads], at least 0. Each token multiplies the state by exp(-decay).
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        initial_state: float32 [batch, KV heads, dim, value dim]. The default is zero.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" for the GPU kernels, "xla" for plain JAX, or None for the fastest that can serve.

    Returns:
        The output, shaped like q with the value dim last, and each request's final state.
    """
    return _run(with_initial(recurrence(q, k, v, decay, q_lens, cu_seqlens, scale), initial_state), None, backend)


def segmented_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    has_state: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes `linear_attention` with each request's state kept in a pool, for any mix of prompts and decodes.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with KV heads that divide its heads.
        v: Like k, with a last dim of its own.
        decay: A number or [KV heads], at least 0. Each token multiplies the state by exp(-decay).
        pool: float32 [slots, KV heads, dim, value dim], the states of all requests. Donate it under `jax.jit` to update
            it in place.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        has_state: [batch]. A request whose flag is false starts from zero, whatever its slot holds. The default is
            true.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" for the GPU kernels, "xla" for plain JAX, or None for the fastest that can serve.

    Returns:
        The output, shaped like q with the value dim last, and the new pool.
    """
    problem = recurrence(q, k, v, decay, q_lens, cu_seqlens, scale)
    return _run(with_slots(problem, slots, has_state), states("pool", pool, ("slots",), problem), backend)


def with_initial(problem: Recurrence, initial_state: Values | None) -> Recurrence:
    if initial_state is None:
        return problem
    return replace(problem, initial=states("initial_state", initial_state, (problem.tokens.count,), problem))


def with_slots(problem: Recurrence, slots: Values, has_state: Values | None) -> Recurrence:
    shape = (problem.tokens.count,)
    return replace(
        problem,
        slots=arguments.integers("slots", slots, shape),
        has_state=None if has_state is None else arguments.flags("has_state", has_state, shape),
    )


def recurrence(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    q_lens: Values | None,
    cu_seqlens: Values | None,
    scale: ArrayLike | None,
    first: str = "q",
) -> Recurrence:
    q = arguments.activations("q", q, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    k = arguments.activations("k", k, (*q.shape[:-2], "heads", q.shape[-1]), (first, q))
    v = arguments.activations("v", v, (*k.shape[:-1], "dim"), (first, q))
    arguments.require_heads(q, "k", k.shape[-2], (k.shape[-1], v.shape[-1]))
    rates = arguments.floats("decay", decay, (), (k.shape[-2],))
    arguments.require_not_negative("decay", decay, ", since the state is multiplied by exp(-decay)")
    tokens = requests.new_tokens((first, q), ("cu_seqlens", cu_seqlens), q_lens)
    return Recurrence(q, k, v, rates, arguments.scale_for(scale, q.shape[-1]), tokens)


def states(name: str, value: Values, leading: arguments.Shape, problem: Recurrence) -> Array:
    return float32(name, value, (*leading, *problem.final_type().shape[1:]))


def float32(name: str, value: Values, shape: arguments.Shape) -> Array:
    array = arguments.typed(name, value, shape)
    if array.dtype != jnp.float32:
        raise TypeError(f"{name} must be float32, got {array.dtype}")
    return array


def _run(problem: Recurrence, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    dispatch.require_known(backend)
    checks.linear(problem, pool)
    return advance(problem, pool, backend)


@functools.partial(jax.jit, static_argnames="backend")
def advance(problem: Recurrence, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    state_type = problem.final_type() if pool is None else pool
    if 0 in (problem.tokens.rows, problem.tokens.count, state_type.shape[0]):
        if pool is not None:
            return output_without_states(problem), without_tokens(problem, pool, backend)
        final = jnp.zeros_like(state_type) if problem.initial is None else problem.initial
        return jnp.zeros_like(problem.out_type()), final

    def on_device(problem: Recurrence, pool: Array | None) -> tuple[Array, Array]:
        out, states = linear_passes.advance(flattened(problem), pool, backend)
        return out.reshape(problem.out_type().shape), states

    return sharding.across_devices("linear", on_device, (problem, pool), (problem.out_type(), state_type))


def without_tokens(problem: Recurrence, pool: Array, backend: BackendName | None) -> Array:
    """Returns the pool after a call in which no request has a token: those with no state then hold zeros."""
    count = problem.tokens.count
    if problem.has_state is None or 0 in (count, pool.size):
        return pool
    k, v = (jnp.zeros((count, 1, *x.shape[-2:]), x.dtype) for x in (problem.k, problem.v))
    tokens = Segments(None, jnp.zeros(count, jnp.int32), count, count)
    return advance(replace(problem, q=k, k=k, v=v, tokens=tokens), pool, backend)[1]


def output_without_states(problem: Recurrence) -> Array:
    """Returns the output of a call with no token, no request, or a pool that no slot can be in."""
    out = jnp.zeros_like(problem.out_type())
    if problem.slots is None:
        return out
    return jnp.where((problem.slots >= 0).any(), jnp.nan, out)


def flattened(problem: Recurrence) -> Recurrence:
    q, k, v = jax.tree.map(requests.flatten_tokens, (problem.q, problem.k, problem.v))
    return replace(problem, q=q, k=k, v=v)
