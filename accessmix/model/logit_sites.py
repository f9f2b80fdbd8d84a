"""`LogitSites`: a site that is a language model's logits is served from its last hidden state.

So a teacher stops before its output layer, and a trainer that never calls that layer is served too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.call_hook import is_edited
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector, output_of, split_path
from accessmix.core.sites.tree import Tree
from accessmix.engines.local_shards import layout_of
from accessmix.errors import AccessError
from accessmix.losses.chunks import LazyLogits
from accessmix.model import adapters, logits
from accessmix.model.output_layer import OutputLayer
from accessmix.model.survey import LanguageModel, Survey, module_at


class ServedLogits(NamedTuple):
    site: str
    """The name of the site of the logits."""
    path: str
    position: int
    """That of the collector's selector for the last hidden state."""
    model: LanguageModel
    later_modules: list[nn.Module]
    """All of the model that is not in its backbone, and an adapter's wrapper."""


class LogitSites:
    """Those among the selectors of one collector, by their positions."""

    def __init__(self, survey: Survey, add: Callable[[Selector, int], int]) -> None:
        """`add` gives the collector a selector that is like the one at a position."""
        self._survey, self._add = survey, add
        self._unread: dict[int, tuple[str, str, str]] = {}
        self._known: dict[int, ServedLogits] = {}
        self.served: dict[int, ServedLogits] = {}
        """Those that the coming pass serves."""

    def note(self, selector: Selector, position: int) -> nn.Module | None:
        """Look at a new selector. If it may be served, return the backbone that would serve it."""
        tree = self._survey.tree
        found = list(tree.select(selector).values())
        if len(found) != 1 or selector.kind is not OUTPUT:
            return None
        ((path, module),) = found
        inside = path or adapters.base_path(tree)
        model: Any = logits.language_model(tree.root, inside)
        layer = None if model is None else logits.output_layer(model)
        if model is None or layer is None:
            return None
        is_whole_model = id(model) in tree.match(split_path(inside))
        patterns = [(), ("logits",)] if is_whole_model else [()] * (module is Tree(layer).root)
        # A model with several heads may return another head's result first.
        if selector.pattern not in patterns or (is_whole_model and not model.can_generate()):
            return None
        self._unread[position] = (inside, path, OUTPUT.site(path, ".".join(selector.pattern)))
        return logits.backbone_of(model)

    def has_unread(self) -> bool:
        return bool(self._unread)

    def read_model(self) -> None:
        """Probe the model. Logits that need more than the last hidden state stay a plain site."""
        tree = self._survey.tree
        for position, (inside_model, path, site) in list(self._unread.items()):
            del self._unread[position]
            try:
                model = self._survey.read_way_to_logits(inside_model)
            except AccessError:
                continue
            if model.way.before_layer(model.way.from_backbone) is None:
                continue
            backbone = (*model.path, *model.way.backbone)
            inside = tree.match((*backbone, "**"))
            later = [
                m for key, (_, m) in tree.match((*model.path, "**")).items() if key not in inside
            ]
            later += [tree.root] * adapters.is_peft_model(tree.root)
            hidden = self._add(output_of(".".join(backbone)), position)
            self._known[position] = ServedLogits(site, path, hidden, model, later)

    def before_pass(self) -> None:
        served = self._servable()
        if served.keys() != self.served.keys():
            self.served = served

    def _servable(self) -> dict[int, ServedLogits]:
        """The real logits are needed where an edit changes them, or where ranks share them."""
        if self._known and layout_of(self._survey.tree.root) is not None:
            return {}
        return {position: each for position, each in self._known.items() if not _is_edited(each)}

    def refuse_late_edits(self) -> None:
        for each in filter(_is_edited, self.served.values()):
            raise AccessError(
                f"A term reads the logits at {each.site!r}, and an edit of them was opened after "
                "the term's pass had begun. Open am.edit outside aux.collect()."
            )

    def at(self, positions: tuple[int, ...]) -> tuple[int, ...]:
        """The positions of the selectors that are collected in the place of these."""
        return tuple([self.served[p].position if p in self.served else p for p in positions])


def _is_edited(served: ServedLogits) -> bool:
    # An edit of the model's own inputs reaches its last hidden state too.
    is_around = [logits.is_transformers_model, adapters.is_peft_model]
    return any(
        is_edited(module, at_inputs=not any(test(module) for test in is_around))
        for module in served.later_modules
    )


def lazy_logits(
    root: nn.Module,
    model: LanguageModel,
    part: logits.Part,
    hidden: Tensor,
    call: logits.Call,
    through: Callable[[Tensor], Any] | None,
) -> LazyLogits:
    """The logits that `part` of the model's way makes of `hidden`; see `OutputLayer.logits`."""
    before = model.way.before_layer(part)
    assert before is not None
    hidden = logits.replay(before, module_at(root, model.path), hidden, call)
    return OutputLayer.of_language_model(root, model).logits(hidden, call, through)


def constant_logits(
    root: nn.Module, model: LanguageModel, hidden: Tensor, call: logits.Call
) -> LazyLogits:
    """The logits of a last hidden state, through which no gradient flows."""
    with torch.no_grad():
        return lazy_logits(root, model, model.way.from_backbone, hidden, call, None).detach()
