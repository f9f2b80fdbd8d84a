"""Tiny transformers models of many families, built from their configs with no download."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def text():
    ids = torch.tensor([[5, 9, 3, 7, 11, 4], [3, 3, 8, 4, 1, 1]])
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


def decoder_text():
    return {"decoder_input_ids": torch.tensor([[2, 6, 12, 5], [2, 10, 7, 7]])}


def text_pair():
    return text() | decoder_text()


def image():
    return {"pixel_values": noise(2, 3, 32, 32)}


def waveform():
    # With a mask, wav2vec2 zeroes the padding in place, in the view that a Linear returned.
    mask = torch.arange(64) < torch.tensor([[64], [48]])
    return {"input_values": noise(2, 64), "attention_mask": mask.long()}


def spectrogram():
    return {"input_features": noise(2, 4, 12)} | decoder_text()


@dataclass
class Family:
    model_class: str
    config: dict
    block: str
    """A middle block, whose output both goes on to the next and is among the hidden states."""
    attention: str | None = None
    """The child of the block that returns the attention weights second."""
    router: str | None = None
    """The child of the block that returns the router's logits first."""
    inputs: Callable[[], dict] = text
    checkpoints: bool = True

    def build(self):
        """A new model in training mode, with the same weights each time."""
        return copy.deepcopy(self._model)

    @functools.cached_property
    def _model(self):
        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.config, attn_implementation="eager")
        config.use_cache = False
        torch.manual_seed(0)
        model = model_class(config).train()
        # The initial weights are so small, or zero, that a branch's gradient could be lost unseen.
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        # The conv nets add their residuals in place; this makes their activations do the same.
        for module in model.modules():
            if isinstance(module, nn.ReLU | nn.ReLU6):
                module.inplace = True
        return model


TOKENS = {"vocab_size": 20, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
TEXT = TOKENS | SIZES
LLAMA = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
MIXTRAL = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = LLAMA | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
GPT2 = TOKENS | {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 8}
OPT = TOKENS | {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
BART = TOKENS | {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "decoder_start_token_id": 2,
}
WHISPER = BART | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8}
VIT = SIZES | {"image_size": 32, "patch_size": 16}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16], "depths": [1, 2, 1]}
WAV2VEC2 = TEXT | {
    "conv_dim": [8, 8],
    "conv_kernel": [4, 3],
    "conv_stride": [3, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
    "layerdrop": 0.0,  # A block that is skipped at random would have no site to compare.
}
MAMBA = TOKENS | {"hidden_size": 16, "num_hidden_layers": 3, "state_size": 4}

FAMILIES = {
    # Dense decoders.
    "llama": Family("LlamaForCausalLM", LLAMA, "model.layers.1", "self_attn"),
    "qwen3": Family("Qwen3ForCausalLM", LLAMA, "model.layers.1", "self_attn"),
    "gemma2": Family("Gemma2ForCausalLM", LLAMA, "model.layers.1", "self_attn"),
    "gpt2": Family("GPT2LMHeadModel", GPT2, "transformer.h.1", "attn"),
    "gpt_neox": Family("GPTNeoXForCausalLM", TEXT, "gpt_neox.layers.1", "attention"),
    "opt": Family("OPTForCausalLM", OPT, "model.decoder.layers.1", "self_attn"),
    # Mixtures of experts.
    "mixtral": Family("MixtralForCausalLM", MIXTRAL, "model.layers.1", "self_attn", "mlp.gate"),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", QWEN_MOE, "model.layers.1", "self_attn", "mlp.gate"),
    # Encoders.
    "bert": Family("BertForMaskedLM", TEXT, "bert.encoder.layer.1", "attention.self"),
    "deberta_v2": Family("DebertaV2Model", TEXT, "encoder.layer.1", "attention.self"),
    # Encoder-decoders.
    "t5": Family("T5ForConditionalGeneration", T5, "encoder.block.1", inputs=text_pair),
    "bart": Family(
        "BartForConditionalGeneration",
        BART,
        "model.decoder.layers.1",
        "encoder_attn",
        inputs=text_pair,
    ),
    # Vision.
    "vit": Family("ViTForImageClassification", VIT, "vit.layers.1", "attention", inputs=image),
    "resnet": Family(
        "ResNetForImageClassification",
        RESNET,
        "resnet.encoder.stages.1",
        inputs=image,
        checkpoints=False,
    ),
    # Audio.
    "wav2vec2": Family(
        "Wav2Vec2ForCTC", WAV2VEC2, "wav2vec2.encoder.layers.1", "attention", inputs=waveform
    ),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        WHISPER,
        "model.decoder.layers.1",
        "self_attn",
        inputs=spectrogram,
    ),
    # State-space models.
    "mamba": Family("MambaForCausalLM", MAMBA, "backbone.layers.1"),
}
