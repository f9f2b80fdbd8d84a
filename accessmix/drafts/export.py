"""`export`: draft heads in the layouts that transformers and vLLM load."""

from __future__ import annotations

import copy
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accessmix.core.sites.tree import Tree
from accessmix.drafts.modules import Eagle3Module, MedusaBlock, MtpModule
from accessmix.drafts.terms import name_at
from accessmix.dump.files.writer import rank_and_ranks
from accessmix.engines import sharding
from accessmix.engines.tensors import elements
from accessmix.errors import AccessError, nearest
from accessmix.model.decoder import Decoder, unsharded_class
from accessmix.training.attached.child import without_terms
from accessmix.training.front import Front

State = dict[str, Tensor]


def export(aux: Front, name: str, folder: str | os.PathLike[str]) -> None:
    """Write the draft heads that were added under `name`. Call it on all ranks.

    `MTP` is written together with the model, as one checkpoint of transformers. `Eagle3` is written
    in the format of vLLM's speculators, and `Medusa` in vLLM's own.
    """
    evaluator, path = aux._step.evaluator, Path(folder).expanduser()
    known = evaluator.all_names()
    names = itertools.takewhile(known.__contains__, (name_at(name, n) for n in itertools.count(1)))
    kinds = (MtpModule, MedusaBlock, Eagle3Module)
    heads: list[Any] = [
        m for n in names for m in evaluator.term(n).modules() if isinstance(m, kinds)
    ]
    if not heads:
        sets = {re.sub(r"_?1$", "", each) for each in known if each.endswith("1")}
        raise AccessError(
            f"No draft heads were added under the name {name!r}.{nearest(name, sets)}"
        )
    decoder = Decoder(evaluator.net, "export")
    if isinstance(heads[0], MtpModule):
        _write_with_model(heads, decoder, path)
        return
    output = _state(decoder.output_layer)
    if "bias" in output:
        raise AccessError("The model's output layer has a bias, which vLLM's draft heads lack.")
    layout = _medusa if isinstance(heads[0], MedusaBlock) else _eagle3
    config, state = layout(heads, decoder, output["weight"])
    if rank_and_ranks()[0] == 0:
        from safetensors.torch import save

        dtype = output["weight"].dtype
        path.mkdir(parents=True, exist_ok=True)
        tensors = {key: each.to(dtype, copy=True).contiguous() for key, each in state.items()}
        (path / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        config["dtype"] = str(dtype).removeprefix("torch.")
        (path / "config.json").write_text(json.dumps(config, indent=2), "utf-8")


def _state(module: nn.Module) -> State:
    """A module's whole tensors, on the CPU."""
    if any(hasattr(type(each), "get_base_layer") for each in module.modules()):
        raise AccessError("The model has adapters. Call merge_and_unload() before you export.")
    state = without_terms(Tree(module).root.state_dict(keep_vars=True))
    whole = {id(each): each for each in state.values()}  # Tied weights stay one tensor.
    whole = {key: elements(sharding.filled(each)).detach().cpu() for key, each in whole.items()}
    return {key: whole[id(each)] for key, each in state.items()}


def _medusa(heads: list[Any], decoder: Decoder, output: Tensor) -> tuple[dict[str, Any], State]:
    state = {f"blocks.{k}.layers.0.weight": _state(h)["linear.weight"] for k, h in enumerate(heads)}
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": output.shape[1],
        "vocab_size": len(output),
        "num_heads": len(heads),
        "num_hidden_layers": 1,
        "original_lm_head": True,
    }
    return config, state | {"lm_heads.0.weight": output}


def _eagle3(heads: list[Any], decoder: Decoder, output: Tensor) -> tuple[dict[str, Any], State]:
    (head,), model = heads, decoder.model
    rope = {"rope_type": "default", "rope_theta": head.sizes["rope_theta"]}
    layer = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": len(output), **head.sizes}
    layer |= {"max_position_embeddings": decoder.config.max_position_embeddings}
    verifier = {
        "name_or_path": model.config.name_or_path or None,
        "architectures": model.config.architectures or [unsharded_class(model).__name__],
    }
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": head.steps}],
            "verifier": verifier,
        },
        "transformer_layer_config": layer | {"rope_parameters": rope},
        "draft_vocab_size": len(output),
        "eagle_aux_hidden_state_layer_ids": head.layer_numbers,
        "norm_before_residual": False,
    }
    embedding = _state(decoder.embedding)["weight"] * float(
        getattr(decoder.embedding, "embed_scale", 1)
    )
    return config, _state(head) | {"embed_tokens.weight": embedding, "lm_head.weight": output}


def _write_with_model(heads: list[Any], decoder: Decoder, folder: Path) -> None:
    model, state = decoder.model, _state(decoder.model)
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    is_other = getattr(text, "mtp_hidden_states_first", False) or hasattr(
        text, "chain_hidden_post_norm"
    )
    if is_other or {name.split(".")[0] for name in heads[0].block.decoder.state_dict()} != {
        "layers",
        "norm",
    }:
        raise AccessError(
            f"Engines have no layout for these MTP modules in a {text.model_type}. Use aux.save."
        )
    dtype = next(decoder.output_layer.parameters()).dtype
    for depth, head in enumerate(heads):
        prefix = _prefix_of_depth(model, depth, text.num_hidden_layers)
        trained = {name for name, _ in head.named_parameters()}
        for key, tensor in _state(head).items():
            name = re.sub(r"^block\.decoder\.norm\.", "shared_head.norm.", key)
            name = re.sub(r"^block\.decoder\.(layers\.0\.)?", "", name)
            state[prefix + name] = tensor.to(dtype) if key in trained else tensor
    text.num_mtp_layers = len(heads)
    for key in ("layer_types", "mlp_layer_types"):
        if getattr(text, key, None):
            setattr(text, f"mtp_{key}", getattr(text, key)[-1:] * len(heads))
    if rank_and_ranks()[0] == 0:
        model.save_pretrained(folder, state_dict=state)
        config.architectures = model.config.architectures
        config.save_pretrained(folder)


def _prefix_of_depth(model: Any, depth: int, blocks: int) -> str:
    """A family names the keys of its MTP modules as those that the model itself doesn't load."""
    own, patterns = f"mtp.layers.{depth}.", model._keys_to_ignore_on_load_unexpected or ()
    has_own = any(re.search(pattern, own + "enorm.weight") for pattern in patterns)
    return own if has_own else f"model.layers.{blocks + depth}."
