"""`OutputLayer`: a layer that makes logits, which a loss can run on a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.call_hook import has_own_forward, is_edited
from accessmix.engines import sharding
from accessmix.engines.module_classes import has_users_hooks
from accessmix.engines.tensors import is_on_mesh
from accessmix.losses import chunks
from accessmix.losses.chunks import LazyLogits
from accessmix.model.survey import LanguageModel, module_at, way_to
from accessmix.torch_private import children, own_parameters

_WIDER = 2
"""A layer whose output isn't this many times as wide as its input saves nothing by chunks."""


class OutputLayer(NamedTuple):
    way: list[nn.Module]
    """The modules from a root down to the layer."""
    classes: int
    finish: Callable[[Tensor], Tensor] | None = None
    """What the model does to the layer's result."""
    finish_trains: bool = False

    @staticmethod
    def of_language_model(root: nn.Module, language_model: LanguageModel) -> OutputLayer:
        path, way = language_model
        assert way.layer is not None
        model, modules = module_at(root, path), way_to(root, (*path, *way.layer))
        if len(way.after_layer) == 1:
            return OutputLayer(modules, way.classes)
        trains = any([each.requires_grad for each in way.parameters_after_layer(model)])
        return OutputLayer(
            modules, way.classes, lambda raw: way.after_output_layer(model, raw), trains
        )

    @staticmethod
    def of_linear(way: list[nn.Module]) -> OutputLayer | None:
        """The last module of `way`, if it is a wide linear layer, or an adapter around one."""
        layer: Any = way[-1]
        layer = layer.get_base_layer() if hasattr(type(layer), "get_base_layer") else layer
        is_linear = isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
        is_wide = is_linear and 0 < _WIDER * layer.in_features <= layer.out_features
        return OutputLayer(way, layer.out_features) if is_wide else None

    def takes_chunks(self, tokens: int, device: torch.device) -> bool:
        """Whether to make lazy logits. Ranks with any numbers of tokens have to gather alike."""
        if any([is_edited(each) for each in self.way[-1].modules()]):
            return False  # An edit expects the tensor of a whole call.
        return sharding.needs_gathering(self.way) or chunks.is_large(tokens, self.classes, device)

    def logits(
        self,
        hidden: Tensor,
        call: Callable[[nn.Module, Tensor], Any],
        through: Callable[[Tensor], Any] | None,
    ) -> LazyLogits:
        """The logits of `hidden`.

        Each parameter goes `through` a function, or is frozen if there is none. `call` calls the
        layer to the same effect.
        """
        layer, is_frozen = self.way[-1], through is None
        through = (lambda each: each.detach()) if through is None else through
        lazy = LazyLogits(
            hidden, self.classes, finish=self.finish, hides_parameters=self.finish_trains
        )
        is_sharded = sharding.needs_gathering(self.way)
        is_plain = _is_plain(layer)
        if not (is_plain or is_sharded):
            hides = self.finish_trains or not is_frozen
            return lazy._replace(layer=lambda rows: call(layer, rows), hides_parameters=hides)
        if is_sharded:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
                own = sharding.whole_parameters(self.way)
        else:
            own = dict(layer.named_parameters())
        own = {name: through(each) if each.requires_grad else each for name, each in own.items()}
        weight = next(iter(own.values()))
        hidden = hidden.to(weight.device)
        if weight.is_floating_point() and not torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(weight.dtype)
        if is_plain:
            return lazy._replace(hidden=hidden, weight=own["weight"], bias=own.get("bias"))
        return lazy._replace(
            hidden=hidden,
            layer=lambda rows: sharding.call_with(layer, own, rows),
            hides_parameters=self.finish_trains or not is_frozen,
        )


def _is_plain(layer: nn.Module) -> bool:
    """Whether a call of `layer` is a matrix product with its weight and bias, and nothing else."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return False
    weight = own_parameters(layer).get("weight")
    has_weight = type(weight) is nn.Parameter or is_on_mesh(weight)
    return has_weight and not (children(layer) or has_own_forward(layer) or has_users_hooks(layer))
