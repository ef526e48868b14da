"""Shrinks the default configuration of any model type of transformers."""

import copy

import transformers

SIZES_BY_VALUE = {
    0: "num_kv_shared_layers",
    0.2: "initializer_range init_std",
    1: "n_group topk_group first_k_dense_replace n_shared_experts index_kv_heads",
    2: """num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads index_num_heads index_kpool
        encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads num_local_experts num_experts
        n_routed_experts moe_num_experts zero_expert_num local_attention index_topk num_hidden_layers n_layer n_layers
        num_layers linear_num_key_heads linear_num_value_heads""",
    5: "sliding_window attention_chunk_size window_size sliding_window_size attention_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_n_heads mamba_num_heads",
    16: """head_dim d_kv v_head_dim kv_lora_rank q_lora_rank kv_channels global_head_dim d_head swa_head_dim
        index_head_dim qk_head_dim attention_head_dim mamba_d_head mamba_head_dim mamba_d_state mamba_chunk_size
        ssm_state_size linear_key_head_dim linear_value_head_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size""",
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim hidden_dim d_embed
        embedding_dim pooler_hidden_size true_hidden_size cross_attention_hidden_size intermediate_size d_ff ffn_dim
        encoder_ffn_dim decoder_ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp d_inner
        dense_intermediate_size prefix_dense_intermediate_size out_hidden_size text_hidden_size
        intra_bottleneck_size""",
    128: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size
        mamba_d_ssm""",
}
SIZES = {name: value for value, names in SIZES_BY_VALUE.items() for name in names.split()}
OFTEN_NONE = [
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "head_dim",
    "vocab_size",
]


def three_axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
FOR_SOME = {
    "axk1 deepseek_v3 kimi_k25 longcat_flash youtu": {"head_dim": 8},
    """cosmos3_edge cosmos3_edge_text glm46v glm4v glm4v_text glm_image_text glm_ocr glm_ocr_text glmga
    paddleocr_vl qwen2_5_omni_thinker qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text""": three_axes(2, 3, 3),
    "glm4v_moe glm4v_moe_text hy_v4_vl hy_v4_vl_text": three_axes(2, 1, 1),
    "bailing_hybrid": HYBRID | {"num_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID | {"num_experts_per_token": 2},
    "glm5_next glm5_next_text": {"qk_rope_head_dim": 0},
    "qwen4_exp qwen4_exp_text": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": 16, "index_topk": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "esm": {"pad_token_id": 0},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
OF_TEXT = {name: changes for names, changes in FOR_SOME.items() for name in names.split()}


def tiny_config(name, changes):
    sizes = shrunk(transformers.AutoConfig.for_model(name))
    sizes.get("text_config", sizes).update(OF_TEXT.get(name, {}) | changes)
    try:
        return transformers.AutoConfig.for_model(name, **copy.deepcopy(sizes))
    except AttributeError:  # some compute these
        sizes = {key: x for key, x in sizes.items() if key not in ("head_dim", "qk_head_dim")}
        return transformers.AutoConfig.for_model(name, **sizes)


def shrunk(config):
    sizes = {}
    for key, value in config.to_dict().items():
        part = getattr(config, key, None) if key in config.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            sizes[key] = shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif (key in SIZES and type(value) in (int, float)) or (key in OFTEN_NONE and value is None):
            sizes[key] = SIZES[key]
        elif key.endswith("token_id") and (isinstance(value, list) or (isinstance(value, int) and value >= 128)):
            sizes[key] = 0 if "pad" in key else 1 if key.startswith(("bos", "eos")) else 127
    return sizes
