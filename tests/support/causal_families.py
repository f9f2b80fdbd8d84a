"""A tiny model of every causal family in transformers, with random weights and no download."""

import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WIDTH, EXPERTS = 96, 32, 8
MOST_NUMBERS = 5_000_000

# Each value replaces the fields of these names, in the configs that have them.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WIDTH: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim word_embed_proj_dim
        lru_width attention_hidden_size""",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank embedding_size input_embedding_size output_embedding_size index_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        num_key_value_heads rotary_dim laurel_rank linear_num_key_heads linear_num_value_heads
        linear_num_heads index_n_heads""",
    8: """head_dim d_head dim_head kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim
        v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim state_size
        mamba_d_state ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input
        n_routed_experts num_experts num_local_experts moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_decoder_layers num_encoder_layers num_blocks depth num_experts_per_tok moe_k moe_topk
        top_k_experts num_experts_per_token""",
    1: "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
# A scale of 1, or a cap that small logits never reach, would hide a step that was left out.
_SMALL |= {
    "logit_scale": 0.5,
    "logits_scaling": 2.0,
    "lm_head_multiplier": 0.5,
    "output_multiplier": 0.5,
    "final_logit_softcapping": 2.0,
    "logits_soft_cap": 2.0,
    "output_logit_soft_cap": 2.0,
    "is_decoder": True,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_DOTS3 = {"layer_types": ["indexed_attention"] * 2, "shared_experts_intermediate_size": 16}
_QWEN4_EXP = {"layer_types": ["linear_attention"] * 2, "hc_lowrank": 8}

# A dict under the name of a part's config holds that part's fields. `...` leaves a field out.
_EXCEPTIONS = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "patch_in_forward": False,
        "encoder_config": {"hidden_size_global": WIDTH},
        "decoder_config": {"hidden_size_global": WIDTH},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        **_DOTS3,
        "vision_config": {
            "adapter_in_dim": WIDTH,
            "adapter_out_dim": WIDTH,
            "mlp_layer_types": ["dense"] * 2,
        },
        "audio_config": {
            "adapter_input_size": WIDTH,
            "adapter_out_dim": WIDTH,
            "downsample_hidden_size": 8,
        },
    },
    "dots3_note_text": _DOTS3,
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "kolibri1_1": {
        "head_dim": 16,
        "index_head_dim": 16,
        "index_layers": [1],
        "index_num_heads": 1,
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_exp_text": _QWEN4_EXP,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "zamba": {
        "layers_block_type": ["hybrid"] * 2,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"attention_hidden_size": ...},
    "zaya": {"num_experts_per_tok": 1},
}

CANNOT_BE_BUILT = {
    "gemma3n": "Its vision tower needs timm. gemma3n_text is its language model.",
    "gemma4_assistant": "It drafts from another model's keys and values, and takes no tokens.",
    "gemma4_unified_assistant": "The same.",
    "musicgen": "It predicts several codebooks of audio, and its config has no defaults.",
    "musicgen_melody": "The same.",
}
LOSS_NEEDS_AN_IMAGE = {"git"}


def build(name, **config_overrides):
    """The family's model, in training mode. The overrides go to the config of its text model."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        overrides = _EXCEPTIONS.get(name, {}) | config_overrides
        config = _shrunk(transformers.AutoConfig.for_model(name), overrides)
        with torch.device("meta"):
            sized = transformers.AutoModelForCausalLM.from_config(config)
        numbers = sum(tensor.numel() for tensor in (*sized.parameters(), *sized.buffers()))
        assert numbers < MOST_NUMBERS, f"{name} would hold {numbers} numbers"
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        _randomise(model)
    return model.train()


def _shrunk(default, overrides):
    fields = {}
    for name, value in vars(default).items():
        if name.startswith("_") or name in ("model_type", "transformers_version"):
            continue
        if name == "text_config" and value is not None:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _shrunk(value, overrides.get(name, {}))
        elif name in _SMALL:
            fields[name] = _SMALL[name]
        elif name in _TOKENS:
            fields[name] = _TOKENS[name]
        elif isinstance(value, float) and any(w in name for w in ("drop", "jitter", "noise")):
            fields[name] = 0.0
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list) and value:
            kinds = list(dict.fromkeys(value))  # One block of each of the first two kinds.
            fields[name] = (kinds * 2)[:2]
    parts = {n: f for n, f in fields.items() if isinstance(f, transformers.PreTrainedConfig)}
    if getattr(default, "text_config", None) is not None:
        outer = {name: value for name, value in overrides.items() if name in parts}
        inner = {name: value for name, value in overrides.items() if name not in outer}
        overrides = {"text_config": _shrunk(default.text_config, inner)}
    fields = fields | overrides | parts
    return type(default)(**{name: value for name, value in fields.items() if value is not ...})


@torch.no_grad()
def _randomise(model):
    """The usual weights are so small, and biases so often 0, that a wrong head would pass."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.2)
        elif parameter.is_floating_point() and "A_log" not in name:
            parameter.add_(0.1 * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("final_logits_bias"):
            buffer.normal_()
