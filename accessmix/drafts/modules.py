"""The modules of the draft heads. Their parameters have the names that engines load them by."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accessmix.heads import DecoderLayer, ForModel
from accessmix.model.decoder import Decoder
from accessmix.pickling import Pickled


class MtpModule(ForModel):
    """One depth of DeepSeek-V3's multi-token prediction: a hidden state meets a later token."""

    def build(self, decoder: Decoder) -> None:
        width = decoder.config.hidden_size
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.enorm, self.hnorm = (nn.RMSNorm(width, _epsilon(decoder.config)) for _ in range(2))
        self.block = DecoderLayer()
        self.block.build(decoder)

    def forward(
        self,
        hidden: Tensor,
        embeddings: Tensor,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        both = [_normed(self.enorm, embeddings), _normed(self.hnorm, hidden)]
        return self.block(self.eh_proj(torch.cat(both, -1)), attention_mask, documents)  # type: ignore[no-any-return]


def _epsilon(config: Any) -> float:
    return getattr(config, "rms_norm_eps", 1e-6)


def _normed(norm: nn.RMSNorm, tensor: Tensor) -> Tensor:
    return norm(tensor.to(norm.weight.dtype))  # type: ignore[no-any-return]


class MedusaBlock(ForModel):
    """`hidden + silu(linear(hidden))`. It starts at zero, and so as the model's own prediction."""

    def build(self, decoder: Decoder) -> None:
        width = decoder.output_layer.in_features
        self.linear = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + F.silu(self.linear(hidden))


class Eagle3Module(ForModel):
    """EAGLE-3's draft model, unrolled: `[batch, tokens, steps, width]`, ready for the output layer.

    Its one layer is a Llama's, whatever the model is, because engines have no other. Step k at
    position t reads token t + k. It attends to the first step at all positions up to t, and to its
    own earlier steps at t, which is what it finds in its cache when it drafts.
    """

    def __init__(self, steps: int, layers: list[int]) -> None:
        super().__init__()
        self.steps, self.layer_numbers = steps, layers

    def build(self, decoder: Decoder) -> None:
        config = decoder.config
        width, heads = config.hidden_size, config.num_attention_heads
        self.sizes = sizes = {
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
            "head_dim": getattr(config, "head_dim", None) or width // heads,
            "intermediate_size": getattr(config, "intermediate_size", None) or 4 * width,
            "rms_norm_eps": _epsilon(config),
            "rope_theta": (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 1e4),
        }
        self.fc = nn.Linear(len(self.layer_numbers) * width, width, bias=False)
        self.layers = nn.ModuleList([Eagle3Layer(sizes)])
        self.norm = nn.RMSNorm(width, sizes["rms_norm_eps"])

    def forward(
        self,
        hidden: Tensor,
        embeddings: Tensor,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        positions = torch.arange(hidden.shape[1], device=hidden.device)
        own, attends = positions[:, None] == positions, (positions[:, None] >= positions)[None]
        if attention_mask is not None:
            attends = attends & ((attention_mask != 0)[:, None] | own)
        if documents is not None:
            attends = attends & (documents[:, :, None] == documents[:, None])
        hidden, results = self.fc(hidden), []
        cache: list[tuple[Tensor, Tensor]] = []
        for step in range(1, self.steps + 1):
            # What wraps around reaches only positions that have no target, and so don't count.
            tokens = embeddings.roll(-step, 1)
            mask = torch.cat([attends, *[own.expand_as(attends)] * (step - 1)], -1)
            hidden, entry = self.layers[0](hidden, tokens, positions + step, mask[:, None], cache)
            cache = [*cache, entry]
            results.append(_normed(self.norm, hidden))
        return torch.stack(results, 2)


class Eagle3Layer(Pickled, nn.Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        width, inner, self.head_dim = (
            sizes["hidden_size"],
            sizes["intermediate_size"],
            sizes["head_dim"],
        )
        queries, keys = (
            sizes[f"num_{n}_heads"] * self.head_dim for n in ("attention", "key_value")
        )
        self.theta = sizes["rope_theta"]
        self.self_attn = _linears(
            q_proj=(2 * width, queries),
            k_proj=(2 * width, keys),
            v_proj=(2 * width, keys),
            o_proj=(queries, width),
        )
        self.mlp = _linears(
            gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
        )
        norms = (nn.RMSNorm(width, sizes["rms_norm_eps"]) for _ in range(3))
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norms

    def forward(
        self,
        hidden: Tensor,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: list[tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        both = torch.cat(
            [_normed(self.input_layernorm, tokens), _normed(self.hidden_norm, hidden)], -1
        )
        query, key, value = [
            self.self_attn[name](both).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        ]
        query, key = self._rotated(query, positions), self._rotated(key, positions)
        keys, values = [torch.cat([each[i] for each in (*cache, (key, value))], 2) for i in (0, 1)]
        heads = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
        hidden = hidden + self.self_attn["o_proj"](heads.transpose(1, 2).flatten(2))
        normed, mlp = _normed(self.post_attention_layernorm, hidden), self.mlp
        inner = F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed)
        return hidden + mlp["down_proj"](inner), (key, value)

    def _rotated(self, vectors: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.head_dim, 2, device=positions.device) / self.head_dim
        angles = positions[:, None] * self.theta**-exponents
        (first, second), cos, sin = vectors.chunk(2, -1), angles.cos(), angles.sin()
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.to(vectors.dtype)


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*each, bias=False) for name, each in sizes.items()})
