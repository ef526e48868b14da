"""Softmax attention over dense, packed and paged keys."""

from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._backends.family import BackendName
from jattn._cache import PagedKVCache
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import SegmentIds
from jattn._masks.block_mask import BlockMask
from jattn._masks.reading import Mask
from jattn._masks.tracing import Rule, Score
from jattn._softmax import keywords
from jattn._softmax.options import Options, Window


@overload
def attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    return_lse: Literal[False] = ...,
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Dense],
) -> Array: ...
@overload
def attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Dense],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    return_lse: bool = ...,
    return_max_logit: bool = ...,
    **options: Unpack[keywords.Dense],
) -> Any: ...
def attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    causal: bool = False,
    q_lens: Values | None = None,
    kv_lens: Values | None = None,
    bias: Values | None = None,
    mask: Mask | None = None,
    segment_ids: SegmentIds | None = None,
    score: Score | None = None,
    k_rope: Values | None = None,
    q_descale: Values | None = None,
    k_descale: Values | None = None,
    v_descale: Values | None = None,
    round_to_fp8: bool = False,
    fp8_weights: bool = False,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: Values | None = None,
    sinks: Values | None = None,
    kv_starts: Values | None = None,
    q_offset: Values | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, ...]:
    """Computes softmax(scale * q @ k.T) @ v on a batch, by flash attention.

    With fewer KV heads than query heads, this is grouped-query attention (GQA or MQA).

    Args:
        q: [batch, queries, heads, dim], in bfloat16, float16, float32 or float8_e4m3fn.
        k: [batch, keys, KV heads, dim]. The KV heads divide the heads.
        v: [batch, keys, KV heads, value dim].
        causal: Whether a query sees only the keys up to its own position.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        kv_lens: [batch], the keys of each sequence in a right-padded batch.
        bias: Is added to the logits, and broadcasts to [batch, heads, queries, keys].
        mask: Says where a key is visible, and the tiles that it hides are skipped. It is an array that broadcasts
            likewise, a `BlockMask`, or a function of the scalars (b, h, i, j), where i and j are rows of q and k.
        segment_ids: [batch, length], or a pair of those for queries and keys. A query sees the keys with its id.
        score: A function of (logit, b, h, i, j) that returns the new logit. It follows scale, cap, bias and ALiBi.
        k_rope: [batch, keys, rope dim], the last channels of every head's key, which k then lacks (MLA).
        q_descale: For fp8, where q = stored * descale: a number, [heads] or [batch, heads], or the same by KV heads.
        k_descale: The same for k: a number, [KV heads] or [batch, KV heads].
        v_descale: The same for v.
        round_to_fp8: Whether to round q, k and v to fp8 first, with gradients that pass straight through.
        fp8_weights: Whether, beside fp8 inputs, the weights may be rounded to fp8 too: faster, and less accurate.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
        alibi_slopes: [heads] or [batch, heads]. ALiBi: a logit loses slope * the distance from query to key.
        sinks: [heads]. Attention sinks: one more logit for each head, whose value is zero.
        kv_starts: [batch], each request's first visible key, as after left padding.
        q_offset: A number or [batch], the position of the first query. By default the last query lines up with the last
            key.
        dropout_rate: The share of the weights to drop. The rest are scaled by 1 / (1 - rate).
        dropout_key: A key from `jax.random`, which dropout needs.
        deterministic: Whether the gradients must repeat bit for bit, which is slower. It does not turn dropout off.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        return_max_logit: Whether to return each head's largest visible logit too, for QK-clip. It has no gradient.
        out_dtype: The output's type, by default that of the queries. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is (out + out_shift) * out_smooth / out_scale. int8 needs it.
        out_shift: [heads, value dim], for a quantised output.
        out_smooth: [heads, value dim], for a quantised output.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, shaped like q with the value dim last. With `return_lse` the float32 LSE follows it in a tuple, and
        lacks that last axis. With `return_max_logit`, float32 [heads] comes last. A row that sees no key has the
        output 0 and the LSE -inf.
    """
    options = Options.among(locals(), besides="q k v bias")
    problem = options.with_bias(options.dense(q, k, v), bias)
    batch, length, heads, _ = problem.q.shape
    if not callable(mask) and not isinstance(mask, BlockMask):
        arguments.require_one_reading("mask", mask, batch, heads)
    arguments.require_one_reading("bias", bias, batch, heads)
    if q_offset is None and (q_lens is None) != (kv_lens is None) and length > 1 and problem.uses_positions:
        _require_both_lengths(q_lens, kv_lens, is_square=length == problem.keys.k.shape[1])
    return options.run(problem)


@overload
def varlen_attention(
    q: Values,
    k: Values,
    v: Values,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    *,
    return_lse: Literal[False] = ...,
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Varlen],
) -> Array: ...
@overload
def varlen_attention(
    q: Values,
    k: Values,
    v: Values,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Varlen],
) -> tuple[Array, Array]: ...
@overload
def varlen_attention(
    q: Values,
    k: Values,
    v: Values,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    *,
    return_lse: bool = ...,
    return_max_logit: bool = ...,
    **options: Unpack[keywords.Varlen],
) -> Any: ...
def varlen_attention(
    q: Values,
    k: Values,
    v: Values,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    *,
    causal: bool = False,
    kv_lens: Values | None = None,
    mask: Rule | None = None,
    score: Score | None = None,
    k_rope: Values | None = None,
    q_descale: Values | None = None,
    k_descale: Values | None = None,
    v_descale: Values | None = None,
    round_to_fp8: bool = False,
    fp8_weights: bool = False,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: Values | None = None,
    sinks: Values | None = None,
    kv_starts: Values | None = None,
    q_offset: Values | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, ...]:
    """Computes `attention` on sequences of any lengths that are packed one after another.

    Args:
        q: [query tokens, heads, dim].
        k: [key tokens, KV heads, dim]. The KV heads divide the heads (GQA).
        v: [key tokens, KV heads, value dim].
        cu_seqlens_q: [batch + 1]. Sequence b has the queries cu_seqlens_q[b] to cu_seqlens_q[b + 1].
        cu_seqlens_k: [batch + 1], the same for the keys.
        causal: Whether a query sees only the keys up to its own position.
        kv_lens: [batch], if a sequence uses only the first of its keys.
        mask: A function of the scalars (b, h, i, j) that says whether a key is visible. b is the sequence, and i and j
            are rows of the packed q and k. The tiles that it hides are skipped.
        score: A function of (logit, b, h, i, j) that returns the new logit. It follows scale, cap and ALiBi.
        k_rope: [key tokens, rope dim], the last channels of every head's key, which k then lacks (MLA).
        q_descale: For fp8, where q = stored * descale: a number, [heads] or [batch, heads], or the same by KV heads.
        k_descale: The same for k: a number, [KV heads] or [batch, KV heads].
        v_descale: The same for v.
        round_to_fp8: Whether to round q, k and v to fp8 first, with gradients that pass straight through.
        fp8_weights: Whether, beside fp8 inputs, the weights may be rounded to fp8 too: faster, and less accurate.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
        alibi_slopes: [heads] or [batch, heads]. ALiBi: a logit loses slope * the distance from query to key.
        sinks: [heads]. Attention sinks: one more logit for each head, whose value is zero.
        kv_starts: [batch], each request's first visible key, as after left padding.
        q_offset: A number or [batch], the position of the first query. By default the last query lines up with the last
            key.
        dropout_rate: The share of the weights to drop. The rest are scaled by 1 / (1 - rate).
        dropout_key: A key from `jax.random`, which dropout needs.
        deterministic: Whether the gradients must repeat bit for bit, which is slower. It does not turn dropout off.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        return_max_logit: Whether to return each head's largest visible logit too, for QK-clip. It has no gradient.
        out_dtype: The output's type, by default that of the queries. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is (out + out_shift) * out_smooth / out_scale. int8 needs it.
        out_shift: [heads, value dim], for a quantised output.
        out_smooth: [heads, value dim], for a quantised output.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, shaped like q with the value dim last. With `return_lse` the float32 LSE follows it in a tuple, and
        lacks that last axis. With `return_max_logit`, float32 [heads] comes last. A row that sees no key has the
        output 0 and the LSE -inf.
    """
    options = Options.among(locals(), besides="q k v cu_seqlens_q cu_seqlens_k")
    return options.run(options.packed(q, k, v, cu_seqlens_q, cu_seqlens_k))


@overload
def paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: Literal[False] = ...,
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Paged],
) -> Array: ...
@overload
def paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = ...,
    **options: Unpack[keywords.Paged],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    return_lse: bool = ...,
    return_max_logit: bool = ...,
    **options: Unpack[keywords.Paged],
) -> Any: ...
def paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    causal: bool = True,
    q_lens: Values | None = None,
    cu_seqlens_q: Values | None = None,
    mask: Rule | None = None,
    score: Score | None = None,
    tree_mask: Values | None = None,
    split_size: int | None = None,
    shared_prefix_len: Values | None = None,
    q_descale: Values | None = None,
    scale: ArrayLike | None = None,
    window: Window | None = None,
    softcap: ArrayLike | None = None,
    alibi_slopes: Values | None = None,
    sinks: Values | None = None,
    kv_starts: Values | None = None,
    q_offset: Values | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: Values | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, ...]:
    """Computes `attention` on a paged KV cache, for any mix of prompts, continued prompts and decodes.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.
        cache: The keys and values. Append the new tokens first.
        page_table: [batch, pages per request]. Key j of request b is row j % page_size of the page page_table[b, j //
            page_size]. Unused entries may be negative.
        kv_lens: [batch], the keys of each request, including the new tokens.
        causal: Whether a query sees only the keys up to its own position.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens_q: [batch + 1], for packed queries: request b has the rows cu_seqlens_q[b] to cu_seqlens_q[b + 1].
        mask: A function of the scalars (b, h, i, j) that says whether a key is visible. b is the request, and i and j
            are the positions of the query and of the key in it. A prompt skips the tiles that it hides.
        score: A function of (logit, b, h, i, j) that returns the new logit. It follows scale, cap and ALiBi.
        tree_mask: [batch, nodes, nodes], for a tree of draft tokens at the end of each request: true at [b, i, j] if
            node j is i or an ancestor of i.
        split_size: The keys in each part of a decode (split-KV). With it, a request's bits do not depend on the rest of
            the batch.
        shared_prefix_len: The number of leading keys that all requests share. Their whole pages are read once, from the
            table's first row that is not idle.
        q_descale: For fp8 queries, where q = stored * descale: a number, [heads] or [batch, heads], or the same by KV
            heads.
        scale: The factor on q.k. The default is dim ** -0.5.
        window: (left, right), a sliding window: a query at position p sees the keys from p - left to p + right. None or
            -1 leaves a side open.
        softcap: A number c that turns each logit into c * tanh(logit / c). 0 or None for no cap.
        alibi_slopes: [heads] or [batch, heads]. ALiBi: a logit loses slope * the distance from query to key.
        sinks: [heads]. Attention sinks: one more logit for each head, whose value is zero.
        kv_starts: [batch], each request's first visible key, as after left padding.
        q_offset: A number or [batch], the position of the first query. By default the last query lines up with the last
            key.
        dropout_rate: The share of the weights to drop. The rest are scaled by 1 / (1 - rate).
        dropout_key: A key from `jax.random`, which dropout needs.
        deterministic: Whether the gradients must repeat bit for bit, which is slower. It does not turn dropout off.
        return_lse: Whether to return each row's log-sum-exp (LSE) too, as `merge_states` takes it.
        return_max_logit: Whether to return each head's largest visible logit too, for QK-clip. It has no gradient.
        out_dtype: The output's type, by default that of the queries. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is (out + out_shift) * out_smooth / out_scale. int8 needs it.
        out_shift: [heads, value dim], for a quantised output.
        out_smooth: [heads, value dim], for a quantised output.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, shaped like q with the value dim last. With `return_lse` the float32 LSE follows it in a tuple, and
        lacks that last axis. With `return_max_logit`, float32 [heads] comes last. A row that sees no key has the
        output 0 and the LSE -inf.
    """
    options = Options.among(locals(), besides="q cache page_table kv_lens cu_seqlens_q")
    return options.run(options.paged(q, cache, page_table, kv_lens, ("cu_seqlens_q", cu_seqlens_q)))


def _require_both_lengths(q_lens: Values | None, kv_lens: Values | None, *, is_square: bool) -> None:
    """The last live query lines up with the last live key, so one of the two alone moves the queries."""
    if kv_lens is not None and q_lens is None:
        raise ValueError(
            "kv_lens needs q_lens or q_offset here, or it would shift the positions of a right-padded batch: pass "
            "q_lens if the queries are padded too, or q_offset for the position of the first query"
        )
    if q_lens is not None and kv_lens is None and is_square:
        raise ValueError(
            "q_lens needs kv_lens or q_offset here, or the queries of a right-padded batch would see later tokens: "
            "pass kv_lens if the keys are padded too, or q_offset for the position of the first query"
        )
