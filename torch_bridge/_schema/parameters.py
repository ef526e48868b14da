"""Each parameter's role, by its name."""

from torch_bridge._schema import mask_roles, roles

ROLES: dict[str, roles.Role] = {
    **dict.fromkeys(("q", "k", "v", "q_latent", "q_rope", "latent", "k_rope", "rows"), roles.Heads()),
    **dict.fromkeys(("x", "initial_state"), roles.Activation()),
    "qkv": roles.Fused(),
    "outs": roles.Parts(),
    "lses": roles.Parts(rows=False),
    "cache": roles.Cache(),
    **dict.fromkeys(("pool", "snapshots"), roles.Pool()),
    **dict.fromkeys(("q_lens", "kv_lens", "kv_starts", "q_offset", "shared_prefix_len", "tree_sizes"), roles.Indices()),
    **dict.fromkeys(
        ("page_table", "slots", "snapshot_rows", "accepted", "checkpoint_slots"), roles.Indices(padding=-1)
    ),
    "checkpoint_at": roles.Indices(),
    **dict.fromkeys(("positions", "slot_mapping", "indices"), roles.Positions(padding=-1)),
    "tree_mask": roles.TreeMask(),
    # Offsets that end in negative ones make the last requests idle.
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), roles.Indices(padding=-1, extra=1)),
    "has_state": roles.Flags(),
    "window": roles.Window(),
    **dict.fromkeys(("alibi_slopes", "sinks", "cos", "sin", "out_shift", "out_smooth"), roles.Floats()),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale"), roles.Floats()),
    "decay": roles.Decay(),
    **dict.fromkeys(("beta", "weight"), roles.Floats()),
    **dict.fromkeys(("scale", "softcap", "dropout_rate", "out_scale"), roles.Scalar()),
    "bias": roles.Bias(),
    "mask": mask_roles.AnyMask(),
    "score": mask_roles.Function(),
    "segment_ids": mask_roles.Ids(),
    "dropout_key": roles.Key(),
    **dict.fromkeys(
        ("causal", "deterministic", "return_lse", "interleaved", "round_to_fp8", "fp8_weights"), roles.Switch()
    ),
    **dict.fromkeys(("normalize", "transposed", "round_states", "return_max_logit"), roles.Switch()),
    **dict.fromkeys(("split_size", "count"), roles.Size()),
    "out_dtype": roles.OutputType(),
    "backend": roles.Backend(),
}
"""A parameter's name means the same in every op, but for these:"""

DENSE_ROLES: dict[str, roles.Role] = ROLES | {"segment_ids": mask_roles.PairOfIds()}

LATENT_ROLES: dict[str, roles.Role] = ROLES | {"cache": roles.Latents(), "sin": roles.OptionalFloats()}

ABSORBED_ROLES: dict[str, roles.Role] = LATENT_ROLES | {"q_rope": roles.OptionalHeads()}

SELECTION_ROLES: dict[str, roles.Role] = ROLES | {
    **dict.fromkeys(("q", "k"), roles.Scored()),
    "weights": roles.ScoreWeights(),
    "starts": roles.Starts(),
    "ends": roles.Bounds(),
}

CONVOLUTION_ROLES: dict[str, roles.Role] = ROLES | {
    "x": roles.Channels(),
    "kernel": roles.Floats(),
    "bias": roles.OptionalFloats(),
    "pool": roles.Windows(),
    "activation": roles.Name(),
}
