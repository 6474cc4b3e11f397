"""Tiny configs for the native decoder's newer families, each with all of its family's peculiarities."""

from tests.support.tiny import SHAPE, make_model

WINDOWS = {
    "head_dim": 16,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
QWEN3_5 = {
    "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8,
    "linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}  # fmt: skip
QWEN3_5_MOE = QWEN3_5 | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 16,
}
QWEN4 = {
    "num_hidden_layers": 4, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hc_lowrank": 8,
    "shared_expert_intermediate_size": 32, "indexer_head_dim": 16, "indexer_budget": 16, "ple_layer_ids": [2], "ple_embed_dim": 32,
    "ngram_vocab_size_base": 100, "split_ngram_parts": 4, "norm_weight": 0.5, "indexer_n_heads": 2, "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
}  # fmt: skip
GEMMA4 = {
    "num_hidden_layers": 5, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 9, "final_logit_softcapping": 2.0, "pad_token_id": 44,
}  # fmt: skip
SHARED_KEYS = {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "short_factor": [1.0] * 6,
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], "original_max_position_embeddings": 16,
}  # fmt: skip
SCALED_QUERIES = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3,
}  # fmt: skip
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
GEMMA4_TOWER = TOWER | {
    "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 80, "patch_size": 4, "pooling_kernel_size": 2,
}  # fmt: skip
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}


def _rope_in_3d(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


def _whole(text, vision, **more):
    return {"text_config": SHAPE | text, "vision_config": vision, **more}


NEWER_FAMILIES = {
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_experts": 4, "moe_intermediate_size": 32, "mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5", _whole(QWEN3_5, QWEN_TOWER | {"num_position_embeddings": 16})),
    "qwen3_5_moe": ("qwen3_5_moe", _whole(QWEN3_5_MOE, QWEN_TOWER | {"num_position_embeddings": 16})),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5_MOE | {"tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", WINDOWS | ROUTED | {"num_local_experts": 4, "intermediate_size": 32, "swiglu_limit": 0.8}),
    "gemma3": ("gemma3", _whole(WINDOWS, TOWER | {"patch_size": 8, "vision_use_head": False}, mm_tokens_per_image=4)),
    "gemma4": ("gemma4", _whole(GEMMA4 | SHARED_KEYS | PER_LAYER, GEMMA4_TOWER)),
    "gemma4_moe": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES),
    "mistral3": (
        "mistral3",
        _whole(
            {"model_type": "ministral3", "head_dim": 16, "rope_parameters": SCALED_QUERIES},
            TOWER,
            tie_word_embeddings=False,
        ),
    ),
    "phi4_mini": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16, "pad_token_id": 44}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1], "pad_token_id": 44}),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        _whole(_rope_in_3d(4, 2, 2), QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        _whole(
            _rope_in_3d(4, 2, 2) | {"head_dim": 16},
            QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        ),
    ),
    "idefics3": ("idefics3", _whole({"model_type": "llama"}, TOWER | {"patch_size": 8}, pad_token_id=4)),
}
# Its text is as that of the families above.
ONLY_WITH_IMAGES = {
    "gemma4_two_way": (
        "gemma4",
        _whole(GEMMA4 | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}, GEMMA4_TOWER),
    )
}
WITH_EXPERTS = ["qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "gpt_oss", "gemma4_moe"]
ON_EXPERTS = "lora.targets=[all-linear,experts]"


def make_family(folder, name, **changes):
    """The override that names the model."""
    family, settings = (NEWER_FAMILIES | ONLY_WITH_IMAGES)[name]
    if name.startswith(("qwen3_5", "gemma4")):  # with weights near 1, their sharp attention magnifies fp32's rounding
        settings = settings | {"norm_weight": 0.5}
    return f"model.source={make_model(folder / name, family, **settings | changes)}"
