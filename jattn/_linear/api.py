"""Linear attention, with states passed in and out or kept in a pool."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import checks
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import ids_of_rows, starts
from jattn._linear import calls
from jattn._linear import passes as linear_passes
from jattn._linear.calls import Gates
from jattn._transforms import sharding
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.problems.segments import Segments


def linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    *,
    beta: Values | None = None,
    weight: Values | None = None,
    normalize: bool = False,
    transposed: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    initial_state: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes linear attention with decays, gates or the delta rule.

    That covers lightning attention, Mamba-2, GLA, Gated DeltaNet and KDA. For each token and head of v:

        state = exp(-decay) * state
        state += outer(k, weight * v), or with `beta`: state += outer(k, beta * (v - k @ state))
        out = scale * q @ state

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with heads that divide its heads.
        v: Like k, with a last dim of its own. If q has the heads of k, v may have a multiple of them.
        decay: At least 0. Each token multiplies the state by exp(-decay). A number, [value heads], [tokens...,
            value heads], or [tokens..., value heads, dim] for each row of the state.
        beta: [tokens..., value heads], at least 0. It selects the delta rule.
        weight: [tokens..., value heads], a factor on what each token adds. It excludes `beta`.
        normalize: Whether q and k are first multiplied by rsqrt(sum(x ** 2) + 1e-6), in float32.
        transposed: Whether states are stored as [value dim, dim].
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        segment_ids: [batch, length], for documents that are packed into rows. Each change of id starts from a state of
            zero, and a row's final state is that of its last document.
        initial_state: float32 [batch, value heads, dim, value dim]. The default is zero.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, with the heads of q or v and the value dim, and each request's final state.
    """
    problem = calls.recurrence(q, k, v, Gates(decay, beta, weight, normalize), q_lens, cu_seqlens, scale, transposed)
    return _run(calls.with_initial(problem, initial_state), None, segment_ids, backend)


def segmented_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    beta: Values | None = None,
    weight: Values | None = None,
    normalize: bool = False,
    transposed: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    has_state: Values | None = None,
    round_states: bool = False,
    checkpoint_at: Values | None = None,
    checkpoint_slots: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes `linear_attention` with each request's state kept in a pool, for any mix of prompts and decodes.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with heads that divide its heads.
        v: Like k, with a last dim of its own. If q has the heads of k, v may have a multiple of them.
        decay: At least 0. Each token multiplies the state by exp(-decay). A number, [value heads], [tokens...,
            value heads], or [tokens..., value heads, dim] for each row of the state.
        pool: float32 [slots, value heads, dim, value dim], the states of all requests. Donate it under `jax.jit` to
            update it in place.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        beta: [tokens..., value heads], at least 0. It selects the delta rule.
        weight: [tokens..., value heads], a factor on what each token adds. It excludes `beta`.
        normalize: Whether q and k are first multiplied by rsqrt(sum(x ** 2) + 1e-6), in float32.
        transposed: Whether states are stored as [value dim, dim].
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        segment_ids: [batch, length], for documents that are packed into rows. Each change of id starts from a state of
            zero, and a row's final state is that of its last document.
        has_state: [batch]. A request whose flag is false starts from zero, whatever its slot holds. The default is
            true.
        round_states: Whether a bfloat16 or float16 pool is accepted. Rounding at each call loses slow decays.
        checkpoint_at: [batch, n], numbers of a request's tokens in this call, which are multiples of 64. The state
            after so many is also stored, for prefix caching.
        checkpoint_slots: [batch, n], the slots that those states go to. A negative one marks no checkpoint.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, with the heads of q or v and the value dim, and the new pool.
    """
    problem = calls.recurrence(q, k, v, Gates(decay, beta, weight, normalize), q_lens, cu_seqlens, scale, transposed)
    pool = calls.states("pool", pool, ("slots",), problem, round_states)
    places = calls.state_pool(pool, problem.tokens.count, slots, has_state)
    if isinstance(checkpoint_at, calls.Tracked) and not isinstance(problem.rule, HeadDecay):
        raise ValueError(f"track_lens needs v with the {problem.k.shape[-2]} heads of k, got {problem.heads}")
    return _run(
        replace(problem, pool=calls.with_checkpoints(places, checkpoint_at, checkpoint_slots)),
        pool,
        segment_ids,
        backend,
    )


def _run(
    problem: Recurrence, pool: Array | None, ids: Values | None, backend: BackendName | None
) -> tuple[Array, Array]:
    dispatch.require_known(backend)
    checks.linear(problem)
    if ids is not None:
        problem = calls.restarting(problem, starts(ids_of_rows(ids, problem.tokens)))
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
    assert problem.pool is not None
    if (problem.pool.has_state is None and problem.checkpoints is None) or 0 in (count, pool.size):
        return pool
    k, v = (jnp.zeros((count, 1, problem.heads, x.shape[-1]), x.dtype) for x in (problem.k, problem.v))
    tokens = Segments(None, jnp.zeros(count, jnp.int32), count, count)
    idle = replace(problem, q=k, k=k, v=v, rule=HeadDecay(jnp.zeros(1, jnp.float32)), normalize=False, tokens=tokens)
    return advance(idle, pool, backend)[1]


def output_without_states(problem: Recurrence) -> Array:
    """Returns the output of a call with no token, no request, or a pool that no slot can be in."""
    out = jnp.zeros_like(problem.out_type())
    if problem.pool is None:
        return out
    return jnp.where((problem.pool.slots >= 0).any(), jnp.nan, out)


def flattened(problem: Recurrence) -> Recurrence:
    axes = problem.k.ndim - 2
    return problem.with_tokens(lambda array: array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:]))
