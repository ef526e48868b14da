"""Softmax attention over a sequence that lies along a mesh axis."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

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
from jattn._softmax.options import Options, Window
from jattn._softmax.passes import attend
from jattn._transforms import sharding
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import ContiguousKeys


def ring_attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    axis_name: Hashable,
    causal: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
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
) -> Any:
    """Self-attention inside `jax.shard_map`, where each device of `axis_name` holds the next run of the tokens.

    q, k and v are one device's [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`. That and
    `q_lens` count all devices' tokens, and are the same on each. The options are those of `attention`.
    """
    options = Options.among(locals(), besides="q k v axis_name cu_seqlens")
    dispatch.require_known(backend)
    q = arguments.activations("q", q, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    k = arguments.activations("k", k, (*q.shape[:-2], "heads", q.shape[-1]), ("q", q))
    tokens = requests.new_tokens(("q", q), ("cu_seqlens", cu_seqlens), q_lens)
    if out_dtype is not None:
        arguments.one_of("out_dtype", out_dtype, arguments.FLOATS)
    problem = options.dense(q, k, v) if cu_seqlens is None else options.packed(q, k, v, cu_seqlens, cu_seqlens)
    tokens = sequence.spanning(tokens, axis_name, (q, k, problem.keys.v))
    problem = replace(problem, queries=tokens, keys=ContiguousKeys(k, problem.keys.v, tokens))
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
