"""The short causal convolution that comes before a recurrent layer, with states passed in and out or kept in a pool."""

import functools
import math
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Shape, Values
from jattn._inputs.segment_ids import ids_of_rows
from jattn._linear import calls, convolution_passes
from jattn._transforms import sharding
from pallas_kernels.core.types import like
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.segments import Segments


def causal_conv(
    x: Values,
    kernel: Values,
    bias: Values | None = None,
    *,
    activation: Literal["silu"] | None = None,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    initial_state: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Convolves each channel with its own last few tokens, in float32. No request reads another's tokens.

        out[t, c] = activation(bias[c] + sum over i of kernel[c, i] * x[t - (width - 1) + i, c])

    Args:
        x: [batch, length, channels], or [tokens, channels] with `cu_seqlens`.
        kernel: [channels, width], with the newest token's weight last. torch's [channels, 1, width] works too.
        bias: [channels], or None for none.
        activation: None or "silu".
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        segment_ids: [batch, length], for documents that are packed into rows. Each change of id starts from a state of
            zero, and a row's final state is that of its last document.
        initial_state: [batch, width - 1, channels], the inputs before the first token, in the dtype of x or in
            float32. The default is zero.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, like x, and each request's final state: its last width - 1 inputs.
    """
    return _run(read(x, kernel, bias, activation, q_lens, cu_seqlens, segment_ids, initial_state), None, backend)


def segmented_causal_conv(
    x: Values,
    kernel: Values,
    pool: Values,
    slots: Values,
    *,
    bias: Values | None = None,
    activation: Literal["silu"] | None = None,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    has_state: Values | None = None,
    tree_mask: Values | None = None,
    accepted: Values | None = None,
    checkpoint_at: Values | None = None,
    checkpoint_slots: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Computes `causal_conv` with each request's state kept in a pool, for any mix of prompts, decodes and drafts.

    Args:
        x: [batch, length, channels], or [tokens, channels] with `cu_seqlens`.
        kernel: [channels, width], with the newest token's weight last. torch's [channels, 1, width] works too.
        pool: [slots, width - 1, channels], the last inputs of all requests, in the dtype of x or in float32. Donate
            it under `jax.jit` to update it in place.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        bias: [channels], or None for none.
        activation: None or "silu".
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        segment_ids: [batch, length], for documents that are packed into rows. Each change of id starts from a state of
            zero, and a row's final state is that of its last document.
        has_state: [batch]. A request whose flag is false starts from zero, whatever its slot holds. The default is
            true.
        tree_mask: [batch, nodes, nodes], true at [b, i, j] if node j is i or an ancestor of i. A node's window then
            holds its ancestors. It needs `accepted`.
        accepted: The draft tokens that the states take in, by default all. The number 0 only verifies, and leaves the
            pool as it is. To commit, pass [batch] with each chain's count, or [batch, steps] with each tree's nodes
            from the root down, up to the first negative entry.
        checkpoint_at: [batch, n], numbers of a request's tokens in this call, which are multiples of 64. The state
            after so many is also stored, for prefix caching.
        checkpoint_slots: [batch, n], the slots that those states go to. A negative one marks no checkpoint.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, like x, and the new pool.
    """
    problem = read(x, kernel, bias, activation, q_lens, cu_seqlens, segment_ids)
    tokens = problem.tokens
    pool = _states("pool", pool, "slots", problem)
    places = calls.with_checkpoints(
        calls.state_pool(pool, tokens.count, slots, has_state), checkpoint_at, checkpoint_slots
    )
    tree = requests.tree(tree_mask, tokens, continues=False)
    if tree is not None and accepted is None:
        raise ValueError("tree_mask needs accepted: 0 to verify the trees, or their paths to commit those")
    if accepted is not None and checkpoint_at is not None:
        raise ValueError("pass accepted for draft tokens or checkpoint_at for a prompt, got both")
    if accepted is not None and segment_ids is not None:
        raise ValueError("pass accepted for draft tokens or segment_ids for packed documents, got both")
    if tree is not None and tokens.is_packed:
        places = replace(places, most_tokens=tree.size)
    problem = replace(problem, pool=places, tree=tree)
    return _run(problem if accepted is None else _with_accepted(problem, accepted), pool, backend)


def read(
    x: Values,
    kernel: Values,
    bias: Values | None,
    activation: Any,
    q_lens: Values | None,
    cu_seqlens: Values | None,
    segment_ids: Values | None,
    initial_state: Values | None = None,
) -> Convolution:
    x = arguments.activations("x", x, (*requests.token_axes(cu_seqlens is not None), "channels"))
    channels = x.shape[-1]
    taps = arguments.as_array("kernel", kernel)
    if taps.shape[1:] in ((channels,), (1, channels)) and len(taps) != channels:
        raise ValueError(f"kernel must have shape [{channels}, width], got {list(taps.shape)}: pass kernel.T")
    if taps.ndim > 1 and x.ndim == 3 and len(taps) != channels and len(taps) == x.shape[1]:
        raise ValueError(
            f"x must have the kernel's {len(taps)} channels last, got {list(x.shape)}: swap its last two axes"
        )
    taps = arguments.floats_as_given("kernel", taps, (channels, "width"), (channels, 1, "width"))
    if not taps.shape[-1]:
        raise ValueError(f"kernel must have a width of at least 1, got {list(taps.shape)}")
    if activation is not None and (not isinstance(activation, str) or activation != "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}")
    as_one_head: Any = jax.ShapeDtypeStruct((*x.shape[:-1], 1, channels), x.dtype)
    problem = Convolution(
        x,
        taps.reshape(channels, taps.shape[-1]),
        None if bias is None else arguments.floats_as_given("bias", bias, (channels,)),
        requests.new_tokens(("x", as_one_head), ("cu_seqlens", cu_seqlens), q_lens),
        silu=activation is not None,
    )
    problem = replace(problem, segment_ids=ids_of_rows(segment_ids, problem.tokens))
    if initial_state is None:
        return problem
    return replace(problem, initial=_states("initial_state", initial_state, problem.tokens.count, problem))


def _states(name: str, value: Values, leading: int | str, problem: Convolution) -> Array:
    shape: Shape = leading, problem.width - 1, problem.channels
    array = arguments.as_array(name, value)
    if array.ndim == 3 and array.shape[1:] != shape[1:] and array.shape[1] == problem.channels:
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], got {list(array.shape)}: for states with the "
            f"channels first, pass {name}[..., -{problem.width - 1}:].mT"
        )
    array = arguments.typed(name, array, shape)
    if array.dtype not in (problem.x.dtype, jnp.float32):
        raise TypeError(f"{name} must be float32 or have the dtype of x, {problem.x.dtype}, got {array.dtype}")
    return array


def _with_accepted(problem: Convolution, accepted: Values) -> Convolution:
    if not arguments.as_array("accepted", accepted).ndim:
        return replace(problem, accepted=arguments.integers("accepted", accepted, ()), accepts_alike=True)
    paths = requests.paths(accepted, problem.tokens.count, counts=True)
    return replace(
        problem, accepted=paths if paths.size else paths.sum(axis=tuple(range(1, paths.ndim)), dtype="int32")
    )


def _run(problem: Convolution, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    dispatch.require_known(backend)
    checks.convolution(problem)
    return convolve(problem, pool, backend)


@functools.partial(jax.jit, static_argnames="backend")
def convolve(problem: Convolution, pool: Array | None, backend: BackendName | None) -> tuple[Array, Array]:
    tokens = problem.tokens
    state_type = problem.final_type() if pool is None else like(pool)
    if 0 in (tokens.count, problem.channels):
        return jnp.zeros_like(problem.x), jnp.zeros_like(state_type) if pool is None else pool
    if not tokens.rows:  # the states still pass through, or start from zero
        x = jnp.zeros((tokens.count, 1, problem.channels), problem.x.dtype)
        idle = Segments(None, jnp.zeros(tokens.count, jnp.int32), tokens.count, tokens.count)
        return problem.x, convolve(replace(problem, x=x, tokens=idle, tree=None, segment_ids=None), pool, backend)[1]

    def on_device(problem: Convolution, pool: Array | None) -> tuple[Array, Array]:
        rows = problem.x.reshape(math.prod(problem.x.shape[:-1]), problem.channels)
        ids = None if problem.segment_ids is None else problem.segment_ids.reshape(rows.shape[0])
        out, states = convolution_passes.convolve(replace(problem, x=rows, segment_ids=ids), pool, backend)
        return out.reshape(problem.x.shape), states

    return sharding.across_devices("convolution", on_device, (problem, pool), (like(problem.x), state_type))
