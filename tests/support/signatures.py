"""The public signatures, which programs written against a release rely on."""

import inspect

OUTPUT = "out_dtype=None, out_scale=None, out_shift=None, out_smooth=None, backend=None"
FP8 = "k_rope=None, q_descale=None, k_descale=None, v_descale=None, round_to_fp8=False, fp8_weights=False"
CODINGS = "k_scale=None, v_scale=None, k_zero=None, v_zero=None"
SOFTMAX = (
    "scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None, kv_starts=None, q_offset=None, "
    "dropout_rate=0.0, dropout_key=None, deterministic=False, return_lse=False, return_max_logit=False, " + OUTPUT
)
LINEAR = "q_lens=None, cu_seqlens=None"
GATES = f"beta=None, weight=None, normalize=False, transposed=False, {LINEAR}"
IDS = "segment_ids=None"
PAIRS = "mask=None, score=None"
POOL = "has_state=None, round_states=False"
CHECKPOINTS = "checkpoint_at=None, checkpoint_slots=None"
SIGNATURES = {
    "attention": (
        "(q, k, v, *, causal=False, q_lens=None, kv_lens=None, bias=None, mask=None, segment_ids=None, score=None, "
        f"{FP8}, {SOFTMAX})"
    ),
    "varlen_attention": (
        f"(q, k, v, cu_seqlens_q, cu_seqlens_k, *, causal=False, kv_lens=None, {PAIRS}, {FP8}, {SOFTMAX})"
    ),
    "paged_attention": (
        f"(q, cache, page_table, kv_lens, *, causal=True, q_lens=None, cu_seqlens_q=None, {PAIRS}, tree_mask=None, "
        f"split_size=None, shared_prefix_len=None, q_descale=None, {SOFTMAX})"
    ),
    "append_kv": (
        "(cache, k, v, page_table=None, kv_lens=None, *, q_lens=None, cu_seqlens=None, slot_mapping=None, backend=None)"
    ),
    "merge_states": f"(outs, lses, *, {OUTPUT})",
    "linear_attention": f"(q, k, v, decay, *, {GATES}, {IDS}, initial_state=None, scale=None, backend=None)",
    "segmented_linear_attention": (
        f"(q, k, v, decay, pool, slots, *, {GATES}, {IDS}, {POOL}, {CHECKPOINTS}, scale=None, backend=None)"
    ),
    "PagedKVCache": f"(k, v, *, layout='NHD', {CODINGS})",
    "calibrate_kv": "(k, v, dtype, *, per='head', zero_points=False, margin=1.0)",
    "rotary_tables": "(length, rotary_dim, *, base=None, frequencies=None, magnitude=1.0, yarn=None)",
    "apply_rotary": f"(x, cos, sin, *, positions=None, q_offset=None, {LINEAR}, interleaved=False, backend=None)",
    "rotary_append_kv": (
        f"(cache, q, k, v, cos, sin, page_table, kv_lens, *, {LINEAR}, positions=None, tree_mask=None, "
        "interleaved=False, backend=None)"
    ),
    "commit_kv": "(cache, page_table, kv_lens, tree_sizes, accepted, *, backend=None)",
    "verify_linear_attention": (
        f"(q, k, v, decay, pool, slots, *, {GATES}, {POOL}, tree_mask=None, snapshots=None, "
        "snapshot_rows=None, scale=None, backend=None)"
    ),
    "commit_linear_attention": f"(k, v, decay, pool, slots, accepted, *, {GATES}, {POOL}, backend=None)",
    "commit_snapshots": "(snapshots, pool, slots, accepted, *, snapshot_rows=None, round_states=False, backend=None)",
    "causal_conv": f"(x, kernel, bias=None, *, activation=None, {LINEAR}, {IDS}, initial_state=None, backend=None)",
    "segmented_causal_conv": (
        f"(x, kernel, pool, slots, *, bias=None, activation=None, {LINEAR}, {IDS}, has_state=None, tree_mask=None, "
        f"accepted=None, {CHECKPOINTS}, backend=None)"
    ),
    "LatentCache": "(kv, *, rope_dim=64, scale=None)",
    "mla_append": (
        f"(cache, q_rope, latent, k_rope, cos, sin, page_table, kv_lens, *, {LINEAR}, positions=None, q_descale=None, "
        "q_latent=None, backend=None)"
    ),
    "mla_attention": (
        "(q_latent, q_rope, cache, page_table, kv_lens, *, scale, causal=True, indices=None, sinks=None, q_lens=None, "
        "cu_seqlens_q=None, split_size=None, q_descale=None, deterministic=False, return_lse=False, out_dtype=None, "
        "out_scale=None, backend=None)"
    ),
    "append_latents": f"(cache, rows, page_table, kv_lens, *, {LINEAR}, backend=None)",
    "select_keys": "(q, k, weights, count, *, ends, starts=0, page_table=None, cu_seqlens_q=None, backend=None)",
    "append_attention": (
        "(qkv, cache, page_table, kv_lens, *, cos=None, sin=None, positions=None, interleaved=False, causal=True, "
        f"{LINEAR}, tree_mask=None, split_size=None, shared_prefix_len=None, scale=None, window=None, softcap=None, "
        f"alibi_slopes=None, sinks=None, kv_starts=None, deterministic=False, return_lse=False, {OUTPUT})"
    ),
    "checking": "()",
    "block_mask": "(rule, shape)",
    "BlockMask": "(kinds, rule=None)",
    "dot_product_attention": (
        "(query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, query_seq_lengths=None, "
        "key_value_seq_lengths=None, local_window_size=None, implementation=None, return_residual=False)"
    ),
    "flax_attention": (
        "(query, key, value, bias=None, mask=None, broadcast_dropout=True, dropout_rng=None, dropout_rate=0.0, "
        "deterministic=False, dtype=None, precision=None, module=None, *, is_causal=False, "
        "force_fp32_for_softmax=False, qk_attn_weights_einsum=None, attn_weights_value_einsum=None, backend=None)"
    ),
    "ring_attention": (
        f"(q, k, v, *, axis_name, causal=False, {LINEAR}, {IDS}, scale=None, window=None, softcap=None, "
        "alibi_slopes=None, sinks=None, dropout_rate=0.0, dropout_key=None, deterministic=False, return_lse=False, "
        "out_dtype=None, backend=None)"
    ),
    "ring_linear_attention": (
        f"(q, k, v, decay, *, axis_name, {GATES}, {IDS}, initial_state=None, scale=None, backend=None)"
    ),
    "ring_causal_conv": (
        f"(x, kernel, bias=None, *, axis_name, activation=None, {LINEAR}, {IDS}, initial_state=None, backend=None)"
    ),
    "spread_paged_attention": (
        "(q, cache, page_table, kv_lens, *, axis_name, causal=True, q_lens=None, split_size=None, scale=None, "
        f"window=None, softcap=None, sinks=None, kv_starts=None, deterministic=False, return_lse=False, {OUTPUT})"
    ),
    "local_page_table": "(cache, page_table, *, axis_name)",
}
JAX_ONLY = list(SIGNATURES)[list(SIGNATURES).index("checking") :]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
