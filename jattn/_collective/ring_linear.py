"""Linear attention over a sequence that lies along a mesh axis. Only states cross between devices."""

import functools
from collections.abc import Hashable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.xla.faults import spoiled
from jattn._collective import sequence
from jattn._inputs import checks
from jattn._inputs.arguments import Values
from jattn._linear import api as linear_api
from jattn._linear import calls
from jattn._transforms import sharding
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import FORGETS_ALL, HeadDecay
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed


def ring_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    *,
    axis_name: Hashable,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    initial_state: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes `linear_attention` on a sequence that is sharded along a mesh axis. Only states cross devices.

    Call it inside `jax.shard_map`, where each device holds the next run of the tokens.

    Args:
        q: One device's [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with KV heads that divide its heads.
        v: Like k, with a last dim of its own.
        decay: A number or [KV heads], at least 0. Each token multiplies the state by exp(-decay).
        axis_name: The axis of the surrounding `jax.shard_map`.
        q_lens: [batch], the tokens of each right-padded sequence on all devices together.
        cu_seqlens: [batch + 1], the offsets of packed sequences among the tokens of all devices.
        initial_state: float32 [batch, KV heads, dim, value dim]. The default is zero.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" for the GPU kernels, "xla" for plain JAX, or None for the fastest that can serve.

    Returns:
        This device's rows of the output, and the final states, which are the same on each device.
    """
    dispatch.require_known(backend)
    problem = calls.with_initial(
        calls.recurrence(q, k, v, calls.Gates(decay), q_lens, cu_seqlens, scale), initial_state
    )
    if not isinstance(problem.rule, HeadDecay):
        raise ValueError(
            f"ring_linear_attention needs one decay for each head, and v with the {problem.k.shape[-2]} heads of k, "
            f"got a decay of shape {list(problem.rule.decay.shape)} and {problem.heads} heads"
        )
    problem = replace(problem, tokens=sequence.spanning(problem.tokens, axis_name, (problem.q, problem.k, problem.v)))
    checks.linear(problem)
    return _advance(problem, axis_name, backend)


@functools.partial(jax.jit, static_argnames=("axis_name", "backend"))
def _advance(problem: Recurrence, axis_name: Hashable, backend: BackendName | None) -> tuple[Array, Array]:
    if 0 in (problem.tokens.rows, problem.tokens.count):
        return linear_api.advance(problem, None, backend)

    def on_device(problem: Recurrence, _: None) -> tuple[Array, Array]:
        length = problem.q.shape[-3]
        begin, end = sequence.bounds(problem.tokens)
        start = lax.axis_index(axis_name) * length
        initial = problem.initial
        if lax.axis_size(axis_name) > 1:
            entering = sequence.shifted(_leaving(problem, axis_name, backend), axis_name)
            initial = _choose((begin < start) & (start < end), entering, initial)
        own = replace(problem, tokens=sequence.within(problem.tokens, start, length), initial=initial)
        out, final = linear_api.advance(own, None, backend)
        ends_here = jnp.maximum(end - 1, 0) // length * length == start
        final = lax.psum(_choose(ends_here, final), axis_name)
        is_bad = surveyed(problem.tokens).is_bad(jnp.arange(problem.tokens.count, dtype=jnp.int32))
        return spoiled(out, sequence.bad_tokens(problem.tokens, axis_name, length)), spoiled(final, is_bad)

    return sharding.across_devices("linear", on_device, (problem, None), (problem.out_type(), problem.final_type()))


def _leaving(problem: Recurrence, axis_name: Hashable, backend: BackendName | None) -> Array:
    """The state after this device's last token: one for each row of a batch, or one for all packed requests.

    Each device finds what its own tokens add. Then it takes in those of 1, 2, 4 and so on more devices at a time.
    """
    length = problem.q.shape[-3]
    begin = sequence.bounds(problem.tokens)[0]
    initial = problem.initial
    start = lax.axis_index(axis_name) * length
    tokens = sequence.within(problem.tokens, start, length)
    if tokens.offsets is not None:
        last = tokens.nearest((begin < start + length).sum(dtype=jnp.int32) - 1)
        begin, initial = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, last, 1), (begin, initial))
        tokens = Segments(lax.dynamic_slice_in_dim(tokens.offsets, last, 2), None, 1, length)
    initial = None if initial is None else _choose(begin >= start, initial)
    alone = Recurrence(lax.stop_gradient(problem.k), problem.k, problem.v, problem.rule, Constant(1.0), tokens, initial)
    state = linear_api.advance(alone, None, backend)[1]
    decay = jnp.minimum(problem.rule.decay, FORGETS_ALL)
    for steps in (2**i for i in range((lax.axis_size(axis_name) - 1).bit_length())):
        earlier = _choose(begin < start - (steps - 1) * length, sequence.shifted(state, axis_name, steps))
        state += jnp.exp(-decay * (steps * length))[None, :, None, None] * earlier
    return state


def _choose(flags: Array, states: Array, others: Array | None = None) -> Array:
    return jnp.where(flags[:, None, None, None], states, 0.0 if others is None else others)
