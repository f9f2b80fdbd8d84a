"""`Survey`: what has been read of one model, for the terms on it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import nn

from accessmix.core.sites.selectors import split_path
from accessmix.core.sites.tree import Tree
from accessmix.engines.module_classes import inside_engine, inside_replicas
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.model import labels, logits, positions
from accessmix.model.towers import Towers


class LanguageModel(NamedTuple):
    path: tuple[str, ...]
    way: logits.WayToLogits


class Survey:
    """The probes of one model. Each is made once, before a pass, as compiled code can't."""

    def __init__(self, model: nn.Module) -> None:
        self.tree = Tree(model)
        self.towers = Towers(self.tree)
        self.label_shifts: dict[str, int | None] = {}
        """The labels' shift by a module's path; None if they are taken, but can't be probed."""
        self.language_models: dict[str, LanguageModel] = {}
        """The language model that a module is in, by the module's path."""
        self.output_layers: dict[str, LanguageModel] = {}
        """The language model of each output layer that was asked about, by the layer's path."""
        self._shifts: dict[int, int | None] = {}
        self._ways: dict[int, LanguageModel] = {}

    @functools.cached_property
    def has_time_first_layers(self) -> bool:
        return positions.says_time_first(self.tree.root)

    @functools.cached_property
    def ranks_of_maps(self) -> set[int]:
        return positions.ranks_of_maps(self.tree.root.modules())

    def can_probe(self) -> bool:
        """Whether the model can run now. One with no values yet, or being sharded, has to wait."""
        parameters = [p for _, m in self.tree.modules().values() for p in m.parameters(False)]
        return not any(p.is_meta or is_on_mesh(p) or nn.parameter.is_lazy(p) for p in parameters)

    def modules_down_to(self, path: str) -> list[nn.Module]:
        return logits.modules_around(self.tree.root, path)[::-1]

    def read_label_shift(self, path: str) -> None:
        owner = labels.owner_of_labels(self.tree.root, path)
        if id(owner) not in self._shifts:
            shift = 0 if owner is None else labels.label_shift(owner, self.tree.root)
            self._shifts[id(owner)] = shift
        self.label_shifts[path] = self._shifts[id(owner)]

    def read_way_to_logits(self, path: str) -> LanguageModel:
        root = self.tree.root
        model = logits.language_model(root, path)
        model = root if model is None else model
        if id(model) not in self._ways:
            own_path = split_path(self.tree.modules()[id(model)][0])
            self._ways[id(model)] = LanguageModel(own_path, logits.read_way(model, root))
        self.language_models[path] = self._ways[id(model)]
        return self.language_models[path]

    def read_model_head(self, path: str) -> None:
        if isinstance(refusal := self.read_way_to_logits(path).way.from_block, str):
            raise AccessError(refusal)

    def why_no_model_head(self, path: str) -> str:
        """Why blocks at `path` don't lead to the head, as an encoder's or vision tower's don't."""
        model = self.language_models[path]
        last_block = ".".join((*model.path, *model.way.last_block))
        tower = next(
            filter(logits.is_transformers_model, logits.modules_around(self.tree.root, path)), None
        )
        if tower is None or any(each is tower for each in self.modules_down_to(last_block)):
            return ""
        return (
            f"ModelHead takes the output of blocks such as {last_block!r}, and this site is in "
            f"another part of the model, the {type(tower).__name__}. Select those blocks alone."
        )

    def read_if_output_layer(self, path: str) -> None:
        model = logits.language_model(self.tree.root, path)
        layer = None if model is None else logits.output_layer(model)
        if layer is not None and id(Tree(layer).root) in self.tree.match(split_path(path)):
            self.output_layers[path] = self.read_way_to_logits(path)


def module_at(model: nn.Module, path: tuple[str, ...]) -> nn.Module:
    """The module as its parent calls it, with any wrapper around it."""
    module = inside_replicas(model)
    if path[:1] != ("module",):
        module = inside_engine(module)
    for name in path:
        module = getattr(module, name)
    return module


def way_to(model: nn.Module, path: tuple[str, ...]) -> list[nn.Module]:
    """The modules from `model` down to the one at `path`, as their parents call them."""
    return [module_at(model, path[:end]) for end in range(len(path) + 1)]
