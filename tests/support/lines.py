"""A small random checkpoint of each current model line, which transformers itself saves."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.families import CHATML, SIZES, YARN, logits_of
from support.models import sentencepiece_tokenizer

WINDOW = 20
COMMON = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 3}
SIGMOIDS = EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.5,
    "rms_norm_eps": 0.01,
}
GEMMA = {"head_dim": 24, "sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
GEMMA4 = GEMMA | {"global_head_dim": 40, "final_logit_softcapping": 5.0}
DELTA = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 72,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 96}
LATENT = SIGMOIDS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
}
NEMOTRON = SIGMOIDS | {
    "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR],
    "num_hidden_layers": 5,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + n / 10 for n in range(6)],
    "long_factor": [2.0 + n for n in range(6)],
    "partial_rotary_factor": 0.75,
}
MINISTRAL = {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

TEXT_MODELS = {
    "smollm3": {"no_rope_layers": [1, 0], "sliding_window": WINDOW, "layer_types": [FULL, SLIDING]},
    "olmo2": {},
    "olmo3": {
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {FULL: YARN, SLIDING: {"rope_type": "default", "rope_theta": 500.0}},
    },
    "granite": GRANITE | {"mlp_bias": True, "attention_bias": True},
    "granitemoe": GRANITE | {"num_local_experts": 5, "intermediate_size": 64},
    "granitemoehybrid": GRANITE
    | {
        "num_local_experts": 0,
        "layer_types": [FULL, FULL],
        "position_embedding_type": "rope",
        "mamba_n_heads": 2,
    },
    "granitemoehybrid/mamba": GRANITE
    | {
        "num_local_experts": 5,
        "intermediate_size": 64,
        "shared_intermediate_size": 96,
        "layer_types": [LINEAR, FULL],
        "mamba_n_heads": 2,
        "mamba_d_state": 16,
        "mamba_d_conv": 3,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
    },
    "gpt_neox": {"num_key_value_heads": None},
    "gpt_neox/sequential": {"use_parallel_residual": False, "hidden_act": "gelu_new"},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "phi3": {
        "original_max_position_embeddings": 64,
        "rope_parameters": LONGROPE,
        "sliding_window": 50,
    },
    "ministral3": MINISTRAL,
    "gemma2": GEMMA
    | {"query_pre_attn_scalar": 10, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "qwen3_moe": EXPERTS | {"num_experts": 7, "mlp_only_layers": [0]},
    "glm4_moe": SIGMOIDS
    | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.0},
    "minimax_m2": {
        "head_dim": 16,
        "rotary_dim": 8,
        "intermediate_size": 64,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
    },
    "hy_v3": EXPERTS | {"head_dim": 16, "num_experts": 7},
    "qwen3_next": DELTA | QWEN_EXPERTS,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | QWEN_EXPERTS,
    "nemotron_h": NEMOTRON,
    "nemotron_h/latent": NEMOTRON | {"moe_latent_size": 32, "norm_topk_prob": False},
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": LATENT
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
}

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 96,
}
WRAPPERS = {
    "gemma3": ("gemma3_text", GEMMA, TOWER),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "idefics3": ("llama", {}, TOWER),
    "mistral3": ("ministral3", MINISTRAL, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "kimi_k25": ("deepseek_v3", LATENT | {"attention_bias": True}, TOWER),
    "qwen3_5": ("qwen3_5_text", DELTA | {"rope_parameters": MROPE}, QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS, QWEN_TOWER),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"head_dim": 8, "rope_parameters": MROPE},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
}
LINES = [*TEXT_MODELS, *WRAPPERS]


def random_line(name, wrapper=None, **changes):
    """Every gain, bias, sink and scale is moved off its starting value, and fits in bfloat16."""
    torch.manual_seed(0)
    if name in WRAPPERS:
        kind, text, tower = WRAPPERS[name]
        text = COMMON | {"model_type": kind} | text | changes
        keys, make = {"text_config": text, "vision_config": tower}, AutoModelForImageTextToText
        keys |= {"tie_word_embeddings": name.startswith("gemma")}
        keys |= wrapper or {}
        if name == "kimi_k25":
            keys |= {"projection_hidden_size": 16}
    else:
        keys, make = COMMON | TEXT_MODELS[name] | changes, AutoModelForCausalLM
    config = AutoConfig.for_model(name.partition("/")[0], **json.loads(json.dumps(keys)))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = make.from_config(config, **eager).eval()
    for key, weight in model.state_dict().items():
        if weight.dim() > 1 and not key.endswith("bias"):
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
            weight *= 4 if name == "gpt_oss" and "gate_up" in key else 1  # to reach its clamps
        elif weight.is_floating_point():
            is_gain = key.endswith(("weight", "scale", "scalar", ".D"))
            weight.normal_(float(is_gain), 0.2 if is_gain or key.endswith("bias") else 1)
        weight.copy_(weight.bfloat16())
    return model


def write_line(name, folder, **changes):
    """Returns the oracle."""
    random_line(name, **changes).bfloat16().save_pretrained(folder)
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens(list(CHATML))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return logits_of(random_line(name, **changes))
