"""Softmax attention with the signatures of `jax.nn.dot_product_attention` and of Flax's `attention_fn`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jattn._backends.family import BackendName
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from jattn._inputs.precision import allows_tf32
from jattn._softmax.options import Options

_BACKENDS: dict[str | None, BackendName | None] = {
    None: None,
    "cudnn": None,
    "xla": "xla",
    "mosaic": "mosaic",
    "mosaic_mma": "mosaic_mma",
}


class _Keywords(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: Values | None
    key_value_seq_lengths: Values | None
    local_window_size: int | tuple[int, int] | None
    implementation: Literal["xla", "cudnn", "mosaic", "mosaic_mma"] | None


@overload
def dot_product_attention(
    query: Values,
    key: Values,
    value: Values,
    bias: Values | None = ...,
    mask: Values | None = ...,
    *,
    return_residual: Literal[False] = ...,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: Values,
    key: Values,
    value: Values,
    bias: Values | None = ...,
    mask: Values | None = ...,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: Values,
    key: Values,
    value: Values,
    bias: Values | None = ...,
    mask: Values | None = ...,
    *,
    return_residual: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
def dot_product_attention(
    query: Values,
    key: Values,
    value: Values,
    bias: Values | None = None,
    mask: Values | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: Values | None = None,
    key_value_seq_lengths: Values | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn", "mosaic", "mosaic_mma"] | None = None,
    return_residual: bool = False,
) -> Array | tuple[Array, Array]:
    """Replaces `jax.nn.dot_product_attention`. As there, the first query lines up with the first key.

    Args:
        query: [batch, queries, heads, dim]. The batch axis is optional.
        key: [batch, keys, KV heads, dim]. The KV heads divide the heads (GQA).
        value: [batch, keys, KV heads, value dim].
        bias: Is added to the logits, and broadcasts to [batch, heads, queries, keys].
        mask: Is true where a key is visible, and broadcasts likewise.
        scale: The factor on q.k. The default is dim ** -0.5.
        is_causal: Whether a query sees only the keys up to its own position.
        query_seq_lengths: [batch], the queries of each sequence in a right-padded batch.
        key_value_seq_lengths: [batch], the same for the keys.
        local_window_size: A sliding window's (left, right) sides, or one number for both.
        implementation: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, and None or "cudnn" for
            the fastest.
        return_residual: Whether to return each row's log-sum-exp too, in the inputs' type and with no gradient.

    Returns:
        The output, or a pair of it and the residual. A row that sees no key is zero.
    """
    if not isinstance(implementation, str | None) or implementation not in _BACKENDS:
        raise ValueError(f"implementation must be one of {list(_BACKENDS)}, got {implementation!r}")
    arrays = {"query": query, "key": key, "value": value}
    q, k, v = (arguments.activations(name, x, ("...",)) for name, x in arrays.items())
    for name, x in zip(arrays, (q, k, v), strict=True):
        arguments.require_shape(name, x, ("batch", "length", "heads", "dim"), ("length", "heads", "dim"))
    batched = [x if x.ndim == 4 else x[None] for x in (q, k, v)]
    window: Any = local_window_size
    for side in jax.tree.leaves(window):
        arguments.require_not_negative("local_window_size", side, ", since JAX would shift the window")
    options = Options(
        causal=arguments.switch("is_causal", is_causal),
        q_lens=arguments.optional_integers("query_seq_lengths", query_seq_lengths, batched[0].shape[:1]),
        kv_lens=arguments.optional_integers("key_value_seq_lengths", key_value_seq_lengths, batched[0].shape[:1]),
        mask=mask,
        scale=scale,
        window=(window, window) if isinstance(window, int | np.integer) else window,
        q_offset=0,
        return_lse=arguments.switch("return_residual", return_residual),
        backend=_BACKENDS[implementation],
    )
    results = options.run(options.with_bias(options.dense(*batched), bias))
    results = (results[0], lax.stop_gradient(results[1]).astype(k.dtype)) if return_residual else results
    return results if q.ndim == 4 else jax.tree.map(lambda x: x[0], results)


def flax_attention(
    query: Values,
    key: Values,
    value: Values,
    bias: Values | None = None,
    mask: Values | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Values | None = None,
    dropout_rate: ArrayLike = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    backend: BackendName | None = None,
) -> Array:
    """Serves as the `attention_fn` of `MultiHeadAttention`, in Flax's Linen and NNX.

    Args:
        query: [batch..., queries, heads, dim].
        key: [batch..., keys, KV heads, dim].
        value: [batch..., keys, KV heads, value dim].
        bias: Is added to the logits, and broadcasts to [batch..., heads, queries, keys].
        mask: Is not zero where a key is visible, and broadcasts likewise.
        broadcast_dropout: Whether all sequences and heads share one pattern of dropout.
        dropout_rng: A key from `jax.random`, which dropout needs.
        dropout_rate: The share of the weights to drop. The rest are scaled by 1 / (1 - rate).
        deterministic: Turns dropout off, as in Flax.
        dtype: The type to compute in, by default that of the inputs.
        precision: Whether float32 inputs may be rounded to TF32, as in `jnp.matmul`. None follows JAX's setting.
        module: Must be None, since jattn never holds the weights that Flax would sow.
        is_causal: Whether query i sees only the keys up to i.
        force_fp32_for_softmax: Has no effect, since the softmax is always in float32.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, [batch..., queries, heads, value dim].
    """
    if module is not None:
        raise ValueError("sow_weights needs Flax's own attention_fn: jattn never holds the weights")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError("qk_attn_weights_einsum and attn_weights_value_einsum need Flax's own attention_fn")
    arrays = {"query": query, "key": key, "value": value}
    q, k, v = (arguments.typed(name, x, ("...", "length", "heads", "dim")) for name, x in arrays.items())
    batch = q.shape[:-3]
    dtype = jnp.result_type(q, k, v) if dtype is None else dtype
    for name, x in (("key", k), ("value", v)):
        arguments.require_shape(name, x, (*batch, "length", "heads", "dim"))
    drops = not arguments.switch("deterministic", deterministic)
    if drops and dropout_rng is None and not (isinstance(dropout_rate, int | float) and dropout_rate == 0):
        raise ValueError("dropout_rng must be given, unless dropout_rate is 0 or deterministic is true")
    bias, mask = (_one_batch_axis(name, x, batch) for name, x in (("bias", bias), ("mask", mask)))
    options = Options(
        causal=arguments.switch("is_causal", is_causal),
        mask=None if mask is None else mask.astype(bool),
        q_offset=0,
        dropout_rate=dropout_rate if drops else 0.0,
        dropout_key=dropout_rng if drops else None,
        broadcast_dropout=arguments.switch("broadcast_dropout", broadcast_dropout),
        backend=backend,
    )
    problem = options.dense(*(x.astype(dtype).reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v)))
    problem = replace(problem, allows_tf32=problem.q.dtype == jnp.float32 and allows_tf32(precision))
    out = options.run(options.with_bias(problem, bias))
    return out.reshape(*batch, *out.shape[1:])


def _one_batch_axis(name: str, value: Values | None, batch: tuple[int, ...]) -> Array | None:
    """Flattens the batch axes. An array that is broadcast along only some of them is repeated along those."""
    if value is None:
        return None
    array = arguments.typed(name, value, ("...",))
    own = array.shape[:-3]
    pairs = array.shape[-3:]
    if len(own) > len(batch) or any(size not in (1, full) for size, full in zip(own[::-1], batch[::-1], strict=False)):
        raise ValueError(
            f"{name} must broadcast to [{', '.join(map(str, batch))}, heads, queries, keys], got {list(array.shape)}"
        )
    if math.prod(own) == 1:
        return array.reshape(pairs)
    return (array if own == batch else jnp.broadcast_to(array, (*batch, *pairs))).reshape(math.prod(batch), *pairs)
