"""`Decoder`: the parts of a causal language model of transformers, for heads that build on it."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import nn

from accessmix.core.sites.tree import ATTACHED_CHILD, Tree
from accessmix.engines import sharding
from accessmix.errors import AccessError
from accessmix.model import adapters, logits


def unsharded_class(module: nn.Module) -> Any:
    """The module's class, from before an engine gave it a subclass."""
    return next(each for each in type(module).__mro__ if not sharding.is_sharded_class(each))


class Decoder:
    def __init__(self, root: nn.Module, needed_by: str) -> None:
        self._tree = Tree(root)
        self.model: Any
        self.model = cast(
            Any, logits.language_model(self._tree.root, adapters.base_path(self._tree))
        )
        layer = None if self.model is None else logits.output_layer(self.model)
        if layer is None or not self.model.can_generate() or self.model.config.is_encoder_decoder:
            raise AccessError(
                f"{needed_by} needs a causal language model of transformers, with its output "
                f"layer, and not a {type(self._tree.root).__name__}."
            )
        self.output_layer: Any = layer
        self.embedding: Any = self.model.get_input_embeddings()
        self.backbone = logits.backbone_of(self.model)
        text = self.model.get_decoder()  # Before transformers 5, that may be the model itself.
        self._text = Tree(self.model.base_model if text is self.model else text).root
        self.config: Any = self._text.config
        self.model_class = unsharded_class(self._text)

    def path_of(self, module: Any) -> str:
        return self._tree.modules()[id(Tree(module).root)][0]

    def blocks(self) -> list[nn.Module]:
        lists = [each for each in self._text.modules() if isinstance(each, nn.ModuleList)]
        return next([*each] for each in lists if len(each) == self.config.num_hidden_layers)

    def _trained(self) -> list[nn.Parameter]:
        named = self._tree.root.named_parameters()
        return [p for name, p in named if p.requires_grad and ATTACHED_CHILD not in name]

    def is_frozen(self) -> bool:
        return not self._trained()

    def place(self, head: nn.Module) -> None:
        """Put a new head beside the output layer, in the model's mode and training precision."""
        dtype = next((each.dtype for each in self._trained()), torch.float32)
        for parameter in head.parameters():  # Buffers, such as the rotary angles, stay wide.
            parameter.data = parameter.data.to(dtype)
        head.train(self.model.training)
        device = next(self.output_layer.parameters()).device
        if device.type != "meta":
            head.to(device)
