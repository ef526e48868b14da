"""Each parameter's role, by its name."""

from torch_bridge import _roles

ROLES: dict[str, _roles.Role] = {
    **dict.fromkeys(("q", "k", "v", "q_latent", "q_rope", "latent", "k_rope"), _roles.Heads()),
    **dict.fromkeys(("x", "initial_state"), _roles.Activation()),
    "qkv": _roles.Fused(),
    "outs": _roles.Parts(),
    "lses": _roles.Parts(rows=False),
    "cache": _roles.Cache(),
    **dict.fromkeys(("pool", "snapshots"), _roles.Pool()),
    **dict.fromkeys(
        ("q_lens", "kv_lens", "kv_starts", "q_offset", "shared_prefix_len", "tree_sizes"), _roles.Indices()
    ),
    **dict.fromkeys(("page_table", "slots", "snapshot_rows", "accepted"), _roles.Indices(padding=-1)),
    "positions": _roles.Positions(padding=-1),
    "tree_mask": _roles.TreeMask(),
    # Offsets that end in negative ones make the last requests idle.
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), _roles.Indices(padding=-1, extra=1)),
    "has_state": _roles.Flags(),
    "window": _roles.Window(),
    **dict.fromkeys(("alibi_slopes", "sinks", "cos", "sin", "out_shift", "out_smooth"), _roles.Floats()),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale"), _roles.Floats()),
    "decay": _roles.Decay(),
    **dict.fromkeys(("scale", "softcap", "dropout_rate", "out_scale"), _roles.Scalar()),
    "bias": _roles.Bias(),
    "mask": _roles.Mask(),
    "dropout_key": _roles.Key(),
    **dict.fromkeys(("causal", "deterministic", "return_lse", "interleaved", "round_to_fp8"), _roles.Switch()),
    "split_size": _roles.Size(),
    "out_dtype": _roles.OutputType(),
    "backend": _roles.Backend(),
}
"""A parameter's name means the same in every op, but for these in latent attention:"""

LATENT_ROLES: dict[str, _roles.Role] = ROLES | {"cache": _roles.Latents(), "sin": _roles.OptionalFloats()}
