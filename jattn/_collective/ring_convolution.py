"""The short convolution over a sequence that lies along a mesh axis. Only a device's last few tokens leave it."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._collective import sequence
from jattn._inputs import checks
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import starts
from jattn._linear import convolution
from jattn._transforms import sharding
from pallas_kernels.core.types import like
from pallas_kernels.problems.convolution import Convolution


def ring_causal_conv(
    x: Values,
    kernel: Values,
    bias: Values | None = None,
    *,
    axis_name: Hashable,
    activation: Literal["silu"] | None = None,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    initial_state: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes `causal_conv` on a sequence that is sharded along a mesh axis.

    Call it inside `jax.shard_map`, where each device holds the next run of the tokens.

    Args:
        x: One device's [batch, length, channels], or [tokens, channels] with `cu_seqlens`.
        kernel: [channels, width], with the newest token's weight last. torch's [channels, 1, width] works too.
        bias: [channels], or None for none.
        axis_name: The axis of the surrounding `jax.shard_map`.
        activation: None or "silu".
        q_lens: [batch], the tokens of each right-padded sequence on all devices together.
        cu_seqlens: [batch + 1], the offsets of packed sequences among the tokens of all devices.
        segment_ids: This device's [batch, length], for documents that are packed into rows. Each change of id starts
            from a state of zero.
        initial_state: [batch, width - 1, channels], the inputs before the first token, in the dtype of x or in
            float32. The default is zero.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        This device's rows of the output, and the final states, which are the same on each device.
    """
    dispatch.require_known(backend)
    problem = convolution.read(x, kernel, bias, activation, q_lens, cu_seqlens, None, initial_state)
    problem = replace(problem, tokens=sequence.spanning(problem.tokens, axis_name, {"x": problem.x}))
    if segment_ids is not None:
        problem = replace(problem, segment_ids=sequence.whole_ids(segment_ids, problem.tokens, axis_name))
    checks.convolution(problem)
    return _convolve(problem, axis_name, backend)


@functools.partial(jax.jit, static_argnames=("axis_name", "backend"))
def _convolve(problem: Convolution, axis_name: Hashable, backend: BackendName | None) -> tuple[Array, Array]:
    if 0 in (problem.tokens.rows, problem.tokens.count):
        return convolution.convolve(problem, None, backend)
    run = sequence.Run(axis_name, problem.x.shape[-2])

    def on_device(problem: Convolution, _: None) -> tuple[Array, Array]:
        is_alone = lax.axis_size(axis_name) == 1 or problem.width == 1
        initial = problem.initial if is_alone else _entering(problem, run)
        own = replace(problem, tokens=run.share(problem.tokens), initial=initial)
        if problem.segment_ids is not None:
            own = replace(own, segment_ids=run.own(problem.segment_ids))
        return run.results(problem.tokens, *convolution.convolve(own, None, backend))

    return sharding.across_devices("convolution", on_device, (problem, None), (like(problem.x), problem.final_type()))


def _entering(problem: Convolution, run: sequence.Run) -> Array:
    """Returns each request's state before this device's tokens: the rest of its initial one, and then its inputs."""
    size = problem.width - 1
    tail = problem.x[..., -size:, :]
    hops = range(-(-size // run.length), 0, -1)
    before = jnp.concatenate([sequence.shifted(tail, run.axis_name, hop) for hop in hops], axis=-2)[..., -size:, :]
    place = jnp.arange(size)[:, None] + run.earlier_tokens(problem.tokens)[:, None, None]  # in the initial state
    rest = 0 if problem.initial is None else jnp.take_along_axis(problem.initial, place, axis=1, mode="clip")
    state = jnp.where(place < size, rest, before).astype(problem.final_type().dtype)
    if problem.segment_ids is None:
        return state
    token = jnp.arange(problem.tokens.longest)
    begun = jnp.where(starts(problem.segment_ids) & (token <= run.start), token, -size).max(axis=1)
    return jnp.where((run.start - size + jnp.arange(size) >= begun[:, None])[..., None], state, 0)
