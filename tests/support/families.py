"""A tiny seeded model of each family, with every one of its traps set so that it matters."""

import numpy as np

from tests.support.models import GRANITE_MOE, write_tiny

TOKENS = np.random.default_rng(1).integers(2, 259, 150).tolist()
TOLERANCE = 0.002  # of the logits' spread; a cache of halves alone costs a quarter of it
SMALL = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
WINDOW = 37
NULL = object()  # a setting of None, where None itself leaves the setting out
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN3_5 = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 80,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 300,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SIGMOID_EXPERTS = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    **{"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 1},
    **{"routed_scaling_factor": 1.5, "norm_topk_prob": True},
}
FULL, SLIDING = "full_attention", "sliding_attention"
OTHER_SEED = {"seed": 1}  # where 0 gives a row two experts so close that any rounding tips them
FAMILIES = {
    "llama3": {
        "rope_parameters": {
            **{"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0},
            **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            "original_max_position_embeddings": 64,
        },
        "attention_bias": True,
        "head_dim": 48,
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, "head_dim": 48},
    "mixtral": {
        "model_type": "mixtral",
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        **OTHER_SEED,
    },
    "granite": GRANITE_MOE | {"model_type": "granite", "num_local_experts": None},
    "granite_moe": GRANITE_MOE | OTHER_SEED,
    "qwen2": {"model_type": "qwen2", "rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "tie_word_embeddings": True},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **{"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "norm_topk_prob": True,
    },
    "qwen3_5": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {
        **QWEN3_5,
        "model_type": "qwen3_5_moe_text",
        **{"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "shared_expert_intermediate_size": 96,
    },
    "qwen3_next": {
        "seed": 3,  # with 0, the first row magnifies any rounding
        **QWEN3_5,
        **EXPERTS,
        **{"model_type": "qwen3_next", "shared_expert_intermediate_size": 96},
    },
    "qwen4": {
        **QWEN3_5,
        **EXPERTS,
        **{"model_type": "qwen4_exp_text", "shared_expert_intermediate_size": 96},
        **{"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"},
        **{"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 64, "indexer_compress_ratio": 4},
        **{"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 500},
        **{"split_ngram_parts": 4, "eos_token_id": TOKENS[20]},
        "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.25},
    },
    "smollm3": {"model_type": "smollm3", "pad_token_id": 0},
    "phi3": {
        **{"model_type": "phi3", "pad_token_id": 0, "sliding_window": WINDOW, "head_dim": 32},
        "original_max_position_embeddings": 64,
        "rope_parameters": {
            **{"rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75},
            "short_factor": np.linspace(1, 2, 12).tolist(),
            "long_factor": np.linspace(1.5, 30, 12).tolist(),
        },
    },
    "ministral3": {
        "model_type": "ministral3",
        "rope_parameters": {
            **YARN,
            **{"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0},
            "llama_4_scaling_beta": 0.3,
        },
    },
    "glm4": {
        **SIGMOID_EXPERTS,
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "deepseek": {
        **SIGMOID_EXPERTS,
        **OTHER_SEED,
        **{"model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 16},
        **{"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 16},
        **{"qk_nope_head_dim": 32, "v_head_dim": 48},
        "rope_parameters": YARN | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **{"num_hidden_layers": 6, "sliding_window": WINDOW, "query_pre_attn_scalar": 32},
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": {
        **GEMMA4,
        **{"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_moe": {
        **GEMMA4,
        **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "moe_intermediate_size": 64,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        **{"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64},
        "sliding_window": WINDOW,
        "swiglu_limit": 2.0,
        "rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": False},
    },
}


def write_family(folder, name, **changes):
    settings = SMALL | FAMILIES[name] | changes
    given = {k: None if v is NULL else v for k, v in settings.items() if v is not None}
    return write_tiny(folder, **given)
