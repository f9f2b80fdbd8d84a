"""A stage's portions of terms that were written for the whole model."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from accessmix.core.sites.kinds import FUNCTION, REGISTERED
from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import Tree
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.errors import AccessError, errors_start_with, warn
from accessmix.training.term import SiteInput, Term, head_parts, read_weight

Weight = float | tuple[float, ...]

_ONE_FOR_EACH_STAGE = "Write one term for each stage"


class Portion(NamedTuple):
    """Which of a term's sites a stage has, if it doesn't have them all."""

    positions: list[int]
    sites: int
    """In the whole model."""
    divisor: int
    """A mean over all stages is the sum of the stages' sums, each divided by this."""

    def weight(self, of_whole: float | Sequence[float]) -> Weight:
        weight = read_weight(of_whole)
        if not isinstance(weight, tuple):
            return weight / self.divisor
        if len(weight) != self.sites:
            raise AccessError(f"weight lists {len(weight)} numbers for {self.sites} sites.")
        return tuple(weight[position] / self.divisor for position in self.positions)


def split(
    terms: Mapping[str, Term], part: nn.Module, whole: nn.Module
) -> tuple[dict[str, Term], dict[str, Portion]]:
    """The terms that `part` has sites of, and a portion for each that other stages have too."""
    whole_tree = Tree(whole)
    known = {path for path, _ in whole_tree.modules().values()}
    own = dict.fromkeys(_paths_in_stage(part, whole_tree))
    if strangers := [path for path in own if path not in known]:
        raise AccessError(
            f"The stage has a module at {strangers[0]!r}, where the whole model has none. With "
            "whole=, a stage's modules have to keep the paths that they have in the whole model."
        )
    local, portions = {}, {}
    for name, term in terms.items():
        with errors_start_with(f"In the term {name!r}"):
            sites = _sites(whole_tree, term)
            _refuse_cut_modules(whole_tree, sites, own)
            positions = [index for index, (path, _) in enumerate(sites) if path in own]
            if len(positions) == len(sites):
                local[name] = term
                continue
            if positions:
                _refuse_what_cannot_be_split(term)
            divisor = len(sites) if term.reduction == "mean" else 1
            portions[name] = Portion(positions, len(sites), divisor)
            weight = portions[name].weight(term.weight)
            if positions:
                local[name] = copy.copy(term)
                local[name].weight, local[name].reduction = weight, "sum"
                local[name]._selectors = [sites[position][1] for position in positions]
    return local, portions


def _paths_in_stage(part: nn.Module, whole: Tree) -> list[str]:
    """A stage often has an `nn.Identity` in the place of a module that another stage holds."""
    real = {path for path, module in whole.modules().values() if type(module) is not nn.Identity}
    return [
        path
        for path, module in Tree(part).modules().values()
        if path and not (type(module) is nn.Identity and path in real)
    ]


def _sites(tree: Tree, term: Term) -> list[tuple[str, Selector]]:
    """Each module that the term selects, and a selector for it alone, in the order of `weight`."""
    sites = []
    for selector in term._selectors:
        for path, module in tree.select(selector).values():
            if not path:
                raise AccessError(
                    f"{selector.text!r} is a site of the model itself, which every stage would "
                    "take for its own. Select a module inside the model."
                )
            if not (selector.kind.fires_in_call and tree.why_never_called(path, module)):
                text = selector.kind.site(path, ".".join(selector.pattern))
                sites.append((path, selector._replace(text=text, path=split_path(path))))
    if not sites:
        raise AccessError(f"{term.sites!r} selects no module that is ever called.")
    return sites


def _refuse_cut_modules(whole: Tree, sites: list[tuple[str, Selector]], own: Iterable[str]) -> None:
    """A module that the cut runs through is in two stages, and in neither is it what it was."""
    present = set(own)
    missing = [path for path, _ in whole.modules().values() if path and path not in present]
    for path, selector in sites:
        if path in present and (lost := [m for m in missing if m.startswith(f"{path}.")]):
            raise AccessError(
                f"the stage has only a part of the module of {selector.text!r}, without "
                f"{lost[0]!r}. Select a module that lies in one stage."
            )


def _refuse_what_cannot_be_split(term: Term) -> None:
    parts: list[object] = [term.loss, *([] if term.per_site else head_parts(term.head))]
    shared = [part for part in parts if isinstance(part, nn.Module)]
    if any(parameter.requires_grad for part in shared for parameter in part.parameters()):
        raise AccessError(
            "its sites lie in several stages, which would each train a copy of its head or its "
            f"loss. {_ONE_FOR_EACH_STAGE}, or set per_site=True."
        )
    if term.gradient_share is not None or any(isinstance(e, SiteInput) for e in term._inputs):
        what = "a gradient_share" if term.gradient_share else "inputs from other sites"
        raise AccessError(
            f"its sites lie in several stages, so it can't have {what}. {_ONE_FOR_EACH_STAGE}."
        )
    is_countable = not term.optional and not any(has_wildcard(s.pattern) for s in term._selectors)
    if not is_countable and (term.reduction == "mean" or isinstance(term.weight, tuple)):
        raise AccessError(
            "its sites lie in several stages, and only a pass shows how many there are. Set "
            "reduction='sum' with one weight, or name sites that always fire."
        )
    for selector in term._selectors:
        if selector.kind in (FUNCTION, REGISTERED) and "**" in selector.path and not term.optional:
            raise AccessError(
                f"only a pass shows which modules have {selector.text!r}. Name those modules, as "
                "in 'layers.*.router'."
            )


def warn_of_means_by_stage(terms: Mapping[str, Term]) -> None:
    for name, term in terms.items():
        segments = [segment for selector in term._selectors for segment in selector.path]
        has_wildcards = any(not isinstance(each, str) or "*" in each for each in segments)
        if has_wildcards and term.reduction == "mean":
            warn(
                f"The term {name!r} is a mean over this stage's sites, and the stages' totals add "
                "up, so its weight grows with the number of stages. For a mean over the whole "
                "model, pass whole=model. Otherwise set reduction='sum', or list the sites."
            )
