"""Softmax attention over a sequence that lies along a mesh axis."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal, Unpack, overload

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._collective import sequence
from jattn._collective.ring import Ring
from jattn._collective.ring_passes import Passes
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._masks import reading
from jattn._softmax import keywords
from jattn._softmax.options import Options, Window
from jattn._softmax.passes import attend
from jattn._transforms import sharding
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import ContiguousKeys


@overload
def ring_attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    axis_name: Hashable,
    return_lse: Literal[False] = ...,
    **options: Unpack[keywords.Ring],
) -> Array: ...
@overload
def ring_attention(
    q: Values, k: Values, v: Values, *, axis_name: Hashable, return_lse: Literal[True], **options: Unpack[keywords.Ring]
) -> tuple[Array, Array]: ...
@overload
def ring_attention(
    q: Values, k: Values, v: Values, *, axis_name: Hashable, return_lse: bool, **options: Unpack[keywords.Ring]
) -> Array | tuple[Array, Array]: ...
def ring_attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    axis_name: Hashable,
    causal: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    segment_ids: Values | None = None,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: Values | None = None,
    sinks: Values | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, Array]:
    """Computes self-attention on a sequence that is sharded along a mesh axis (context parallelism).

    Call it inside `jax.shard_map`, where each device holds the next run of the tokens.

    Args:
        q: One device's [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with KV heads that divide its heads.
        v: Like k, with a last dim of its own.
        axis_name: The axis of the surrounding `jax.shard_map`.
        causal: Whether a query sees only the keys up to its own position.
        q_lens: [batch], the tokens of each right-padded sequence on all devices together.
        cu_seqlens: [batch + 1], the offsets of packed sequences among the tokens of all devices.
        segment_ids: This device's [batch, length]. A query sees the keys with its id, on all devices.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
        alibi_slopes: [heads] or [batch, heads]. ALiBi: a logit loses slope * the distance from query to key.
        sinks: [heads]. Attention sinks: one more logit for each head, whose value is zero.
        dropout_rate: The share of the weights to drop. The rest are scaled by 1 / (1 - rate).
        dropout_key: A key from `jax.random`, which dropout needs.
        deterministic: Whether the gradients must repeat bit for bit, which is slower. It does not turn dropout off.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        out_dtype: A floating type for the output, by default that of the queries.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        This device's rows of the output, or with `return_lse` a pair of those and their float32 LSE.
    """
    options = Options.among(locals(), besides="q k v axis_name cu_seqlens segment_ids")
    dispatch.require_known(backend)
    q = arguments.activations("q", q, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    k = arguments.activations("k", k, (*q.shape[:-2], "heads", q.shape[-1]), ("q", q))
    tokens = requests.new_tokens(("q", q), ("cu_seqlens", cu_seqlens), q_lens)
    if out_dtype is not None:
        arguments.one_of("out_dtype", out_dtype, arguments.FLOATS)
    problem = options.dense(q, k, v) if cu_seqlens is None else options.packed(q, k, v, cu_seqlens, cu_seqlens)
    tokens = sequence.spanning(tokens, axis_name, {"q": q, "k": k, "v": problem.keys.v})
    problem = replace(problem, queries=tokens, keys=ContiguousKeys(k, problem.keys.v, tokens))
    if segment_ids is not None:
        ids = sequence.whole_ids(segment_ids, tokens, axis_name)
        problem = replace(problem, visibility=replace(problem.visibility, masks=(reading.of_segments(ids, ids),)))
    size = sequence.axis_size(axis_name)
    ring = Ring(axis_name, size, q.shape[-3], balanced=problem.visibility.causal and size > 1)
    if ring.balanced and ring.length % 2:
        raise ValueError(f"causal ring attention needs an even number of tokens on each device, got {ring.length}")
    checks.attention(problem)
    out, lse = _attend(problem, Passes(ring, arguments.switch("deterministic", deterministic), backend))
    return (out, lse) if problem.return_lse else out


@functools.partial(jax.jit, static_argnames="passes")
def _attend(problem: Attention, passes: Passes) -> tuple[Array, Array | None]:
    if passes.ring.size == 1 or 0 in (problem.queries.rows, problem.queries.count):
        return attend(problem, passes.deterministic, passes.backend)
    return sharding.across_devices("attention", passes.attend, (problem,), problem.result_types()[:2])
