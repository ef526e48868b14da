"""Softmax attention over dense, packed and paged keys."""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jattn._backends.family import BackendName
from jattn._cache import PagedKVCache
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from jattn._softmax.options import Options, Window


def attention(
    q: Values,
    k: Values,
    v: Values,
    *,
    causal: bool = False,
    q_lens: Values | None = None,
    kv_lens: Values | None = None,
    bias: Values | None = None,
    mask: Values | None = None,
    k_rope: Values | None = None,
    q_descale: Values | None = None,
    k_descale: Values | None = None,
    v_descale: Values | None = None,
    round_to_fp8: bool = False,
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
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Any:
    """Attention over [batch, length, heads, dim] arrays. Returns the output, or (output, LSE) with `return_lse`.

    A sequence's last query lines up with its last key, unless `q_offset` gives the position of its first.
    `q_lens` and `kv_lens` mark right padding, and `kv_starts` left padding. A row that sees no key is zero.
    `bias` and `mask` broadcast to [batch, heads, queries, keys]. `k_rope` [batch, length, dim] holds further channels
    of k, which all its heads share. docs/api.md defines every option.
    """
    options = Options.among(locals(), besides="q k v bias mask")
    problem = options.with_pairs(options.dense(q, k, v), bias, mask)
    batch, length, heads, _ = problem.q.shape
    arguments.require_one_reading("mask", mask, batch, heads)
    arguments.require_one_reading("bias", bias, batch, heads)
    if q_offset is None and length > 1 and problem.uses_positions:
        _require_both_lengths(q_lens, kv_lens, is_square=length == problem.keys.k.shape[1])
    return options.run(problem)


def varlen_attention(
    q: Values,
    k: Values,
    v: Values,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    *,
    causal: bool = False,
    kv_lens: Values | None = None,
    k_rope: Values | None = None,
    q_descale: Values | None = None,
    k_descale: Values | None = None,
    v_descale: Values | None = None,
    round_to_fp8: bool = False,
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
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Any:
    """`attention` over packed [tokens, heads, dim] arrays.

    Sequence b has rows cu_seqlens[b] to cu_seqlens[b + 1]. `kv_lens` and `kv_starts` count from its own first key.
    """
    options = Options.among(locals(), besides="q k v cu_seqlens_q cu_seqlens_k")
    return options.run(options.packed(q, k, v, cu_seqlens_q, cu_seqlens_k))


def paged_attention(
    q: Values,
    cache: PagedKVCache,
    page_table: Values,
    kv_lens: Values,
    *,
    causal: bool = True,
    q_lens: Values | None = None,
    cu_seqlens_q: Values | None = None,
    tree_mask: Values | None = None,
    split_size: int | None = None,
    shared_prefix_len: Values | None = None,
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
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> Any:
    """`attention` over a paged cache, for any mix of prompts, continued prompts and decodes.

    q is [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. Key j of request b is row
    j % page_size of page page_table[b, j // page_size]. `kv_lens` counts the new tokens too: append them first.

    `tree_mask` [batch, nodes, nodes] replaces causality among the last keys. With `split_size`, a request's bits do not
    depend on the others. The whole pages among every request's first `shared_prefix_len` keys are those in the
    table's first row that is not idle, and are read once. docs/serving.md has more.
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
