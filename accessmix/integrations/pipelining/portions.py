"""A stage's portions of terms that were written for the whole model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from accessmix.core.sites.kinds import FUNCTION, INPUT, REGISTERED
from accessmix.core.sites.selectors import Selector, parse_required
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.errors import AccessError, errors_start_with
from accessmix.integrations.pipelining.carried import Claim
from accessmix.integrations.pipelining.cut import Cut
from accessmix.training.terms import heads
from accessmix.training.terms.sources import TEACHER, GivenInput, SiteInput, TermInput
from accessmix.training.terms.term import Term, read_weight

Weight = float | tuple[float, ...]

_ONE_FOR_EACH_STAGE = "Write one term for each stage"
_OWN_STAGE = "A term reads only sites of its own stage."
_OWN_COPY = (
    "Give the term a new module, or keep a copy of that one in this stage, and add up the copies' "
    "gradients as you do for tied weights."
)


class Portion(NamedTuple):
    """Which of a term's sites a stage has, if it doesn't have them all."""

    positions: list[int]
    sites: int
    """The number of the term's sites in the whole model."""
    divisor: int
    """What each stage's sum is divided by, so that they add up to the mean over all stages."""

    def weight(self, of_whole: float | Sequence[float]) -> Weight:
        weight = read_weight(of_whole)
        if not isinstance(weight, tuple):
            return weight / self.divisor
        if len(weight) != self.sites:
            raise AccessError(f"weight lists {len(weight)} numbers for {self.sites} sites.")
        return tuple(weight[position] / self.divisor for position in self.positions)


class Split(NamedTuple):
    terms: dict[str, Term]
    """The terms that the stage has sites of."""
    portions: dict[str, Portion]
    """The stage's portions of the terms that other stages have sites of."""
    claim: Claim | None


class _Site(NamedTuple):
    name: str
    path: str
    module: nn.Module
    selector: Selector


def split(terms: Mapping[str, Term], cut: Cut, first: bool) -> Split:
    local, portions, held = {}, {}, dict[tuple[str, str], bool]()
    for name, term in terms.items():
        with errors_start_with(f"In the term {name!r}"):
            sites = _sites(cut, _first_of_chain(terms, term))
            held |= {(name, site.name): cut.has(site.module) for site in sites}
            positions = [index for index, site in enumerate(sites) if cut.has(site.module)]
            own = copy.copy(term)
            if len(positions) == len(sites):
                own.selectors = _in_stage(cut, term.selectors, _OWN_STAGE)
            else:
                if positions:
                    _refuse_what_cannot_be_split(term)
                divisor = len(sites) if term.reduction == "mean" else 1
                portions[name] = Portion(positions, len(sites), divisor)
                own.weight, own.reduction = portions[name].weight(term.weight), "sum"
                own.selectors = []
                for site in [sites[position] for position in positions]:
                    cut.require(site.module, _OWN_STAGE)
                    own.selectors.append(cut.at(site.selector, site.module))
            if positions:
                _point_into_stage(own, cut, first)
                local[name] = own
            items = cut.items_of_lists(site.path for site in sites)
            held |= {("", path): is_held for path, is_held in items}
    for name, term in local.items():
        for entry in (term.origin(), *term.sources()):
            if isinstance(entry, TermInput) and entry.term in portions:
                raise AccessError(
                    f"The term {name!r} reads the head of {entry.term!r}, whose sites don't all "
                    "lie in its own stage."
                )
    return Split(local, portions, Claim.of(held) if held else None)


def _first_of_chain(terms: Mapping[str, Term], term: Term) -> Term:
    """The term whose sites `term` starts from, which is itself unless it reads another's head."""
    for _ in terms:
        origin = term.origin()
        term = terms.get(origin.term, term) if isinstance(origin, TermInput) else term
    if not term.selectors:
        raise AccessError("in a pipeline, its sites have to start in the model's own pass.")
    return term


def _sites(cut: Cut, term: Term) -> list[_Site]:
    """A term's sites in the whole model, in the order of `weight`. Repeats count once."""
    sites: dict[str, _Site] = {}
    for selector in map(cut.whole.resolve, term.selectors):
        for path, module in cut.sites(selector):
            if not path:
                raise AccessError(
                    f"{selector.text!r} is a site of the model itself, which every stage would "
                    "take for its own. Select a module inside the model."
                )
            name = selector.kind.site(path, ".".join(selector.pattern))
            sites.setdefault(name, _Site(name, path, module, selector))
    if not sites:
        raise AccessError(f"{term.sites!r} selects no module that is ever called.")
    return list(sites.values())


def _in_stage(cut: Cut, selectors: list[Selector], advice: str) -> list[Selector]:
    return [each for selector in selectors for each in cut.in_stage(selector, advice)]


def _point_into_stage(term: Term, cut: Cut, first: bool) -> None:
    """Have the term's head, loss and inputs mean in the stage what they mean in the whole model."""
    if term.stages and not (term.per_site and len(term.stages) == 1):  # That one is only copied.
        with errors_start_with("head"):
            found = [_head_in_stage(cut, stage.part) for stage in term.stages]
        term.head = [
            stage._replace(part=part).written()
            for stage, part in zip(term.stages, found, strict=True)
        ]
    loss: Any = cut.counterpart(term.loss, _OWN_COPY)
    term.loss, sources = loss, list(term.sources())
    for index, entry in enumerate(sources):
        with errors_start_with(f"inputs[{index}]"):
            fn: Any = cut.counterpart(entry.fn, _OWN_COPY)
            if isinstance(entry, SiteInput) and not entry.from_teacher:
                lists = [_input_in_stage(cut, selector, first) for selector in entry.selectors]
                entry = entry._replace(selectors=[each for some in lists for each in some])
            sources[index] = entry._replace(fn=fn)
    term.set_sources(sources)


def _head_in_stage(cut: Cut, part: object) -> Any:
    part = heads.function_or_path(cut.whole, part)
    if not isinstance(part, str):
        return cut.counterpart(part, _OWN_COPY)
    selectors = parse_required(part)
    if not all(each.path and len(cut.sites(each)) == 1 for each in selectors):
        raise AccessError(f"it must be one module's path, not {part!r}.")
    paths = [each.text for each in _in_stage(cut, selectors, _OWN_COPY)]
    return paths[0] if len(paths) == 1 else "{" + ",".join(paths) + "}"


def _input_in_stage(cut: Cut, selector: Selector, first: bool) -> list[Selector]:
    if cut.whole.resolve(selector).path:
        return cut.in_stage(selector, _OWN_STAGE)
    if first and selector.kind is INPUT:
        return [selector]
    fix = "Pass it in aux_inputs" if selector.kind is INPUT else "Select the module that makes it"
    raise AccessError(
        f"{selector.text!r} is a site of the model itself, and the stage would take its own for "
        f"it. {fix}."
    )


def check_teachers_of_stage(terms: Mapping[str, Term], cut: Cut, names: Collection[str]) -> None:
    """Refuse sites of other stages in the teachers `names`, which are made from this stage."""
    for name, term in terms.items():
        inputs = [each for each in term.sources() if isinstance(each, SiteInput)]
        selectors = [s for each in inputs if each.from_teacher for s in each.selectors]
        for part, *_ in term.stages:
            selectors += parse_required(part[TEACHER]) if isinstance(part, Mapping) else []
        if "" not in names:
            selectors = [s._replace(path=s.path[1:]) for s in selectors if s.path[0] in names]
        advice = "This teacher has the modules of one stage alone. List sites of that stage."
        with errors_start_with(f"In the term {name!r}"):
            for selector in selectors:
                if not selector.path or cut.in_stage(selector, advice) != [selector]:
                    raise AccessError(f"{selector.text!r} means another site there. {advice}")


def selectors_in_model(term: Term) -> list[Selector]:
    """The term's sites, and those of its inputs that don't come from a teacher."""
    inputs = [e for e in term.sources() if isinstance(e, SiteInput) and not e.from_teacher]
    return [*term.selectors, *(selector for each in inputs for selector in each.selectors)]


def _refuse_what_cannot_be_split(term: Term) -> None:
    parts: list[object] = [term.loss, *([] if term.per_site else [s.part for s in term.stages])]
    shared = [part for part in parts if isinstance(part, nn.Module)]
    if any(parameter.requires_grad for part in shared for parameter in part.parameters()):
        raise AccessError(
            "its sites lie in several stages, which would each train a copy of its head or its "
            f"loss. {_ONE_FOR_EACH_STAGE}, or set per_site=True."
        )
    if term.metrics or isinstance(term.sites, Mapping):
        what = "metrics" if term.metrics else "a dict as its sites"
        raise AccessError(
            f"its sites lie in several stages, so it can't have {what}. {_ONE_FOR_EACH_STAGE}."
        )
    if term.gradient_share is not None or any(
        not isinstance(e, GivenInput) for e in term.sources()
    ):
        what = "a gradient_share" if term.gradient_share else "inputs from other sites"
        raise AccessError(
            f"its sites lie in several stages, so it can't have {what}. {_ONE_FOR_EACH_STAGE}."
        )
    is_countable = not term.optional and not any(has_wildcard(s.pattern) for s in term.selectors)
    if not is_countable and (term.reduction == "mean" or isinstance(term.weight, tuple)):
        raise AccessError(
            "its sites lie in several stages, and only a pass shows how many there are. Set "
            "reduction='sum' with one weight, or name sites that always fire."
        )
    for selector in term.selectors:
        if selector.kind in (FUNCTION, REGISTERED) and "**" in selector.path and not term.optional:
            raise AccessError(
                f"only a pass shows which modules have {selector.text!r}. Name those modules, as "
                "in 'layers.*.router'."
            )


def refuse_means_by_stage(terms: Mapping[str, Term]) -> None:
    for name, term in terms.items():
        segments = [segment for selector in term.selectors for segment in selector.path]
        has_wildcards = any(not isinstance(each, str) or "*" in each for each in segments)
        if has_wildcards and term.reduction == "mean":
            raise AccessError(
                f"The term {name!r} is a mean over this stage's sites, and the stages' totals add "
                "up, so its weight would grow with the number of stages. For a mean over the whole "
                "model, pass whole=model. Otherwise set reduction='sum', or list the sites."
            )
