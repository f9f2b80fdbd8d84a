"""The draft heads written by hand, on one document at a time, from their exported files."""

import copy
import json

import torch
import torch.nn.functional as F
import transformers
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn
from transformers.models.llama import modeling_llama

from support.helpers import ROOT
from support.vocabulary import documents

ROWS = [row % 47 + 3 for row in documents((9, 3, 2, 6))]


def option(name, **changes):
    return {name: {**OmegaConf.load(ROOT / f"conf/aux_loss/term/{name}.yaml"), **changes}}


def randomise(aux):
    """Medusa starts at zero, and norms at one, which would hide mistakes."""
    torch.manual_seed(3)
    for parameter in aux.terms.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))


def logits_of(model, hidden):
    cap, logits = getattr(model.config, "final_logit_softcapping", None), model.lm_head(hidden)
    return logits if cap is None else cap * (logits / cap).tanh()


def mtp_losses(model, modules, rows):
    """Each depth's mean. A module's layer is run by a one-layer model of the same family."""
    sums = [[] for _ in modules]
    for row in rows:
        hidden = model.model(row[None])[0]
        for depth, module in enumerate(modules[: max(len(row) - 2, 0)], 1):
            tokens = model.model.embed_tokens(row[None, depth:])
            both = [
                F.rms_norm(x, x.shape[-1:], n.weight, 1e-6)
                for x, n in ((tokens, module.enorm), (hidden[:, :-1], module.hnorm))
            ]
            hidden = module.block.decoder(inputs_embeds=module.eh_proj(torch.cat(both, -1)))[0]
            logits = logits_of(model, hidden[0, :-1])
            sums[depth - 1].append(F.cross_entropy(logits, row[depth + 1 :], reduction="none"))
    return [torch.cat(each).mean() for each in sums]


def medusa_logits(model, weight, row):
    hidden = model.model(row[None])[0][0]
    return logits_of(model, hidden + F.silu(hidden @ weight.T))


class Drafter(nn.Module):
    """EAGLE-3 as an engine runs it: token by token, on a layer and a cache of transformers."""

    def __init__(self, folder):
        super().__init__()
        self.settings = json.loads((folder / "config.json").read_text())
        config = transformers.LlamaConfig(**self.settings["transformer_layer_config"])
        config._attn_implementation, width = "sdpa", config.hidden_size
        layer = modeling_llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            size = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, size, bias=False))
        layer.hidden_norm, self.norm = (copy.deepcopy(layer.input_layernorm) for _ in range(2))
        self.layers, self.rotary = (
            nn.ModuleList([layer]),
            modeling_llama.LlamaRotaryEmbedding(config),
        )
        self.numbers = self.settings["eagle_aux_hidden_state_layer_ids"]
        self.fc = nn.Linear(len(self.numbers) * width, width, bias=False)
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.lm_head = nn.Linear(width, self.settings["draft_vocab_size"], bias=False)
        self.load_state_dict(load_file(folder / "model.safetensors"))

    def _step(self, hidden, token, position, cache):
        layer, hidden = self.layers[0], hidden.reshape(1, 1, -1)
        both = [
            layer.input_layernorm(self.embed_tokens(token.view(1, 1))),
            layer.hidden_norm(hidden),
        ]
        angles = self.rotary(hidden, torch.tensor([[position]]))
        hidden = hidden + layer.self_attn(torch.cat(both, -1), angles, None, cache)[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def drafts(self, model, row, last, steps):
        """The hidden states for the output layer, after the model has read up to `row[last]`."""
        states = model(row[None, : last + 1], output_hidden_states=True).hidden_states
        features, cache = (
            self.fc(torch.cat([states[n][0] for n in self.numbers], -1).detach()),
            transformers.DynamicCache(),
        )
        for position in range(last + 1):
            found = [self._step(features[position], row[position + 1], position, cache)]
        for position in range(last + 1, min(last + steps, len(row) - 1)):
            found.append(self._step(found[-1], row[position + 1], position, cache))
        return [self.norm(each)[0, 0] for each in found]
