"""Linear attention over a sequence that lies along a mesh axis. Only states cross between devices.

A run of tokens takes a state S to M S + N. Each device finds M and N of its own run, all compose theirs, and each then
scans its tokens from the state that reaches it.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._collective import sequence
from jattn._collective.sequence import where_requests
from jattn._inputs import checks
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import starts
from jattn._linear import api as linear_api
from jattn._linear import calls
from jattn._transforms import sharding
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Delta, safe_decay
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.segments import Segments


def ring_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    *,
    axis_name: Hashable,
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
    """Computes `linear_attention` on a sequence that is sharded along a mesh axis. Only states cross devices.

    Call it inside `jax.shard_map`, where each device holds the next run of the tokens, and their gates.

    Args:
        q: One device's [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with heads that divide its heads.
        v: Like k, with a last dim of its own. If q has the heads of k, v may have a multiple of them.
        decay: At least 0. Each token multiplies the state by exp(-decay). A number, [value heads], [tokens...,
            value heads], or [tokens..., value heads, dim] for each row of the state.
        axis_name: The axis of the surrounding `jax.shard_map`.
        beta: [tokens..., value heads], at least 0. It selects the delta rule.
        weight: [tokens..., value heads], a factor on what each token adds. It excludes `beta`.
        normalize: Whether q and k are first multiplied by rsqrt(sum(x ** 2) + 1e-6), in float32.
        transposed: Whether states are stored as [value dim, dim].
        q_lens: [batch], the tokens of each right-padded sequence on all devices together.
        cu_seqlens: [batch + 1], the offsets of packed sequences among the tokens of all devices.
        segment_ids: This device's [batch, length], for documents that are packed into rows. Each change of id starts
            from a state of zero.
        initial_state: float32 [batch, value heads, dim, value dim]. The default is zero.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        This device's rows of the output, and the final states, which are the same on each device.
    """
    dispatch.require_known(backend)
    gates = calls.Gates(decay, beta, weight, normalize)
    problem = calls.with_initial(calls.recurrence(q, k, v, gates, q_lens, cu_seqlens, scale, transposed), initial_state)
    tokens = sequence.spanning(problem.tokens, axis_name, {"q": problem.q, "k": problem.k, "v": problem.v})
    run = sequence.Run(axis_name, problem.q.shape[-3])
    checks.linear_along_axis(replace(problem, tokens=run.share(jax.tree.map(jnp.asarray, tokens))), tokens)
    if segment_ids is not None:
        problem = calls.restarting(problem, run.own(starts(sequence.whole_ids(segment_ids, tokens, axis_name))))
    return _advance(replace(problem, tokens=tokens), axis_name, backend)


@functools.partial(jax.jit, static_argnames=("axis_name", "backend"))
def _advance(problem: Recurrence, axis_name: Hashable, backend: BackendName | None) -> tuple[Array, Array]:
    if 0 in (problem.tokens.rows, problem.tokens.count):
        return linear_api.advance(problem, None, backend)
    run = sequence.Run(axis_name, problem.q.shape[-3])

    def on_device(problem: Recurrence, _: None) -> tuple[Array, Array]:
        initial = problem.initial
        if lax.axis_size(axis_name) > 1:
            entering = sequence.shifted(_leaving(problem, run, backend), axis_name)
            entering = entering.mT if problem.transposed else entering
            initial = where_requests(run.earlier_tokens(problem.tokens) > 0, entering, initial)
        own = replace(problem, tokens=run.share(problem.tokens), initial=initial)
        return run.results(problem.tokens, *linear_api.advance(own, None, backend))

    return sharding.across_devices("linear", on_device, (problem, None), (problem.out_type(), problem.final_type()))


def _leaving(problem: Recurrence, run: sequence.Run, backend: BackendName | None) -> Array:
    """Returns the state after this device's last token: one for each row of a batch, or one for all packed requests.

    It starts as N of this device's tokens, and takes in 1, 2, 4 and so on more devices at a time. It is not transposed.
    """
    earlier_tokens = run.earlier_tokens(problem.tokens)
    initial = problem.initial
    tokens = run.share(problem.tokens)
    if tokens.offsets is not None:
        begin, _ = sequence.bounds(problem.tokens)
        last = tokens.nearest((begin < run.start + run.length).sum(dtype=jnp.int32) - 1)
        earlier_tokens, initial = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, last, 1), (earlier_tokens, initial)
        )
        tokens = Segments(lax.dynamic_slice_in_dim(tokens.offsets, last, 2), None, 1, run.length)
    initial = None if initial is None else where_requests(earlier_tokens == 0, initial)
    alone = replace(problem, q=lax.stop_gradient(problem.k), scale=Constant(1.0), tokens=tokens, initial=initial)
    _, state = linear_api.advance(alone, None, backend)
    state = state.mT if problem.transposed else state

    is_delta = isinstance(problem.rule, Delta)
    is_alike_everywhere = not is_delta and problem.rule.form == "head"
    transition = _delta_transition(alone, backend) if is_delta else _fade(alone)
    apply = functools.partial(jnp.matmul, precision="highest") if is_delta else jnp.multiply
    for steps in (2**i for i in range((lax.axis_size(run.axis_name) - 1).bit_length())):
        reaches = earlier_tokens > (steps - 1) * run.length
        state += apply(transition, where_requests(reaches, sequence.shifted(state, run.axis_name, steps)))
        before = transition if is_alike_everywhere else sequence.shifted(transition, run.axis_name, steps)
        transition = apply(transition, where_requests(reaches, before))
    return state


def _delta_transition(problem: Recurrence, backend: BackendName | None) -> Array:
    """Returns M as [requests, heads, dim, dim]. It is what values of zero leave of the identity."""
    dim = problem.k.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(dim, dtype=jnp.float32), (problem.tokens.count, problem.heads, dim, dim))
    zeros = jnp.zeros((*problem.v.shape[:-1], dim), problem.v.dtype)
    return linear_api.advance(replace(problem, v=zeros, initial=identity, transposed=False), None, backend)[1]


def _fade(problem: Recurrence) -> Array:
    """Returns the diagonal of M as [requests, heads, dim, 1], where an axis may have size 1 instead."""
    rule = problem.rule
    length = problem.k.shape[-3]
    if rule.form == "head":
        return jnp.exp(-safe_decay(rule.decay) * length)[None, :, None, None]
    decay = rule.decay[..., None] if rule.form == "token" else rule.decay
    begin, end = sequence.bounds(problem.tokens)
    token = jnp.arange(length)
    is_live = (begin[:, None] <= token) & (token < end[:, None])
    return jnp.exp(-safe_decay(jnp.where(is_live[..., None, None], decay, 0)).sum(axis=1))[..., None]
