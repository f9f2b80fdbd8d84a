"""`Selection`: which sites the terms need, of the student and of the teachers."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from accessmix import torch_private
from accessmix.capture.collector import Collector, SiteTensors, WatchedCalls
from accessmix.core.matching import Match, yielded_nothing
from accessmix.core.module_call import signature_of
from accessmix.core.sites import functions
from accessmix.core.sites.functions import is_torch_function
from accessmix.core.sites.kinds import FUNCTION, INPUT, KINDS, OUTPUT, SiteKind
from accessmix.core.sites.selectors import Selector, is_class_segment
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import TensorRecord
from accessmix.engines import graphs
from accessmix.errors import AccessError, add_note, errors_start_with, misspelt, nearest
from accessmix.heads import ModelHead
from accessmix.model import adapters, logits, positions, routers, towers
from accessmix.model.logit_sites import LogitSites, constant_logits, lazy_logits
from accessmix.model.positions import BATCH_FIRST
from accessmix.model.survey import Survey
from accessmix.training.parallel.shards import Plan, Plans, Shards
from accessmix.training.teachers.teachers import Indices, Teachers
from accessmix.training.terms import heads, masking, pairing
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.pairing import SiteCalls
from accessmix.training.terms.term import Batch, GivenInput, SiteInput


class TermSelectors(NamedTuple):
    """Where one term's selectors stand among the student's and the teachers'."""

    sites: Indices
    inputs: list[Indices]
    """The positions of each input's selectors; empty for an input that is given."""
    student: Indices
    teacher: Indices
    calls: Indices
    """The positions of the modules whose calls say which tokens the sites hold."""


class PassTensors(NamedTuple):
    """What the selectors of some terms found in one pass, by the selectors' positions."""

    names: list[str]
    records: list[TensorRecord]
    """The student's records, in the order of firing."""
    student_sites: dict[int, SiteTensors]
    teacher_sites: dict[int, SiteTensors]
    records_by_site: dict[str, list[TensorRecord]]
    call_ids: Mapping[str, int] | None = None
    """For measured gradients, the id of each site's last firing."""


def by_site(records: list[TensorRecord]) -> dict[str, list[TensorRecord]]:
    found: dict[str, list[TensorRecord]] = {}
    for record in records:
        found.setdefault(record.site, []).append(record)
    return found


def _may_match_many(selector: Selector) -> bool:
    return any(is_class_segment(part) or "*" in str(part) for part in selector.path)


def _refuse_unknown_argument(selector: Selector, modules: list[nn.Module]) -> None:
    """Refuse an optional input that is misspelt, and would silently be absent for ever."""
    key = selector.pattern[0] if selector.kind is INPUT and selector.pattern else "*"
    known = {name for module in modules for name in signature_of(module).named}
    if "*" in key or key in known or key.lstrip("-").isdecimal():
        return
    kinds = [p.kind for m in modules for p in inspect.signature(m.forward).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds or misspelt(key, known):
        raise AccessError(f"{selector.text!r} names no argument of forward.{nearest(key, known)}")


def _refuse_unknown_function(selector: Selector) -> None:
    function = functions.parsed(selector.pattern[0]).function if selector.kind is FUNCTION else "*"
    if "*" not in function and not is_torch_function(function):
        raise AccessError(f"{selector.text!r} can never fire: torch has no function {function!r}.")


def _texts_in(cls: type) -> set[str]:
    """The strings that stand in the methods of a layer."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    methods = [
        inspect.unwrap(value)
        for base in own
        for value in vars(base).values()
        if inspect.isfunction(value)
    ]
    constants: list[Any] = [getattr(method, "__code__", None) for method in methods]
    for each in constants:
        constants += (
            each.co_consts
            if isinstance(each, types.CodeType)
            else each
            if isinstance(each, tuple)
            else ()
        )
    return {each for each in constants if isinstance(each, str) and each}


def _is_misspelt(match: Match) -> bool:
    """Whether a site that didn't fire is misspelt. A layer may register it in some calls only."""
    selector, routes = match
    if selector.kind.fires_in_call:
        return any(route.offered or route.fired for route in routes)
    others = {key for route in routes for key in (*route.offered, *route.fired)}
    texts = {
        value for route in routes for value in vars(route.module).values() if isinstance(value, str)
    }
    texts = (
        texts.union(*(_texts_in(cls) for cls in {type(route.module) for route in routes})) - others
    )
    name = selector.pattern[0]
    return (
        bool(others)
        and "*" not in name
        and not any(name.startswith(text) for text in texts if text)
    )


class Selection:
    def __init__(
        self,
        place: Mapping[str, nn.Module | None],
        name: str,
        terms: Mapping[str, BoundTerm],
        teachers: Teachers,
    ) -> None:
        self.collector = Collector(place, name, [])
        self.teachers = teachers
        self.number = graphs.number_of(self)
        self.survey = Survey(self.collector.model)
        self.logit_sites = LogitSites(self.survey, self.collector.add_like)
        self._bound = terms
        self.plans = Plans()
        self._terms = {name: bound.term for name, bound in terms.items()}
        self._selectors = {}
        self._layers_at: dict[tuple[str, str], Any] = {}
        self._watched_calls: dict[Selector, int] = {}
        for name, bound in terms.items():
            bound.has_changed = True
            with errors_start_with(f"In the term {name!r}"):
                self._selectors[name] = self._add(bound, self.survey.tree)
                for path in bound.paths_in_teachers():
                    teachers.add_head(path)
        if self.survey.can_probe():
            self.read_model()

    def read_model(self) -> None:
        """Make the probes that the terms need."""
        survey = self.survey
        self.logit_sites.read_model()
        self.logit_sites.before_pass()
        for name, bound in self._bound.items():
            if not bound.has_changed:
                continue
            self._layers_at.clear()
            selectors = self.collector.selectors_at(self._selectors[name].student)
            outputs = [s for s in selectors if s.kind is OUTPUT and not s.pattern]
            paths = [path for s in outputs for path, _ in survey.tree.select(s).values()]
            ending = bound.chain[-1] if bound.chain else None
            with errors_start_with(f"In the term {name!r}"):
                for path in [*paths, *([".".join(ending)] if isinstance(ending, tuple) else [])]:
                    survey.read_if_output_layer(path)
                for path, _ in self._modules_at(self._selectors[name].sites):
                    if masking.needs_label_shift(bound.term, bound.loss_function()):
                        survey.read_label_shift(path)
                    if any(isinstance(link, ModelHead) for link in bound.chain):
                        survey.read_model_head(path)
            bound.has_changed = False

    def _modules_at(self, positions: Indices) -> list[tuple[str, nn.Module]]:
        selectors = self.collector.selectors_at(positions)
        return [entry for each in selectors for entry in self.survey.tree.select(each).values()]

    def layers_at(self, name: str, site: str, path: str, kind: str, key: str) -> tuple[Any, ...]:
        """What the model's layers, and the head's, say of a site, as plain constants."""
        if (name, site) not in self._layers_at:
            survey, bound = self.survey, self._bound[name]
            way = survey.modules_down_to(path)
            links = bound.links(site, self.collector.model)
            parts = [self.teachers.modules_of_head(x) if isinstance(x, str) else [x] for x in links]
            head = [module for part in parts for module in part if isinstance(module, nn.Module)]
            linear = [
                m for part in head or way[-1:] for m in part.modules() if isinstance(m, nn.Linear)
            ]
            ways_to_mask = [
                tuple(map(heads.way_to_mask, heads.layers_of(link)))
                if isinstance(link, nn.Module) and bound.term.mask is not None
                else ()
                for link in links
            ]
            last = links[-1] if links else way[-1] if KINDS[kind] is OUTPUT else None
            is_by_position = isinstance(last, (ModelHead, nn.Linear)) or (
                not links and logits.output_layer(last) is not None
            )
            has_model_head = any(isinstance(each, ModelHead) for each in links)
            layers = (
                BATCH_FIRST  # As a language model's logits are, whatever its blocks do.
                if has_model_head
                else positions.token_axes(
                    way, path, KINDS[kind], key, survey.has_time_first_layers
                ),
                positions.NO_MAPS
                if is_by_position
                else positions.widths_near(way, head, survey.ranks_of_maps),
                bool(linear) and linear[-1].out_features == 1,
                survey.label_shifts.get(path, 0),
                tuple(ways_to_mask),
                survey.why_no_model_head(path) if has_model_head else "",
            )
            if any(nn.parameter.is_lazy(p) for module in head for p in module.parameters()):
                return layers
            self._layers_at[name, site] = layers
        return self._layers_at[name, site]  # type: ignore[no-any-return]

    def _add(self, bound: BoundTerm, tree: Tree) -> TermSelectors:
        term = bound.term
        # Sites are paired by position, so if a wildcard may have gaps, all lists take one order.
        maybe = [e.selectors for e in term.sources() if isinstance(e, SiteInput) and e.optional]
        has_gaps = term.optional or any(
            _may_match_many(each) for listed in maybe for each in listed
        )

        backbones: dict[int, nn.Module | None] = {}

        def add_students(selectors: list[Selector], optional: bool) -> Indices:
            selectors = adapters.in_base_model(tree, selectors)
            for selector in selectors:
                found = tree.select(selector).values()
                reasons = [tree.why_never_called(path, module) for path, module in found]
                if optional and selector.kind.fires_in_call and all(reasons):
                    raise AccessError(f"{selector.text!r} can never fire: {reasons[0]}.")
                if optional:
                    _refuse_unknown_function(tree.resolve(selector))
                    _refuse_unknown_argument(selector, [module for _, module in found])
            positions = self.collector.add_selectors(selectors, has_gaps or optional, optional)
            for selector, position in zip(selectors, positions, strict=True):
                backbones[position] = self.logit_sites.note(selector, position)
            return positions

        with errors_start_with("sites"):
            sites = student = add_students(term.selectors, term.optional)
        teacher: Indices = ()
        inputs: list[Indices] = []
        with errors_start_with("inputs"):
            for entry in term.sources():
                if isinstance(entry, GivenInput):
                    inputs.append(())
                    continue
                optional = term.optional or entry.optional
                if entry.from_teacher:
                    with_gaps = has_gaps or optional
                    inputs.append(self.teachers.add_selectors(entry.selectors, with_gaps, optional))
                    teacher += inputs[-1]
                else:
                    inputs.append(add_students(entry.selectors, optional))
                    student += inputs[-1]
        if bound.criterion.reads_router and not bound.chain:
            further = routers.selectors_for(tree, self.collector.selectors_at(sites))
            student += self.collector.add_selectors(further, optional=True)
        modules = [module for _, module in self._modules_at(sites)]
        modules += [each for p in sites if (each := backbones[p]) is not None]
        calls = self.survey.towers.around(modules)
        for selector in calls:
            if selector not in self._watched_calls:
                (self._watched_calls[selector],) = self.collector.add_selectors([selector])
        return TermSelectors(
            sites, inputs, student, teacher, tuple(map(self._watched_calls.__getitem__, calls))
        )

    def watched_calls(self, names: list[str]) -> WatchedCalls | None:
        positions = tuple({p: None for name in names for p in self._selectors[name].calls})
        return WatchedCalls(towers.describe, positions) if positions else None

    def own_positions(self, names: list[str]) -> Indices:
        """The positions of the selectors of the terms' sites, without their inputs."""
        return self.logit_sites.at(
            tuple([p for name in names for p in self._selectors[name].sites])
        )

    def student_positions(self, names: list[str]) -> Indices:
        return self.logit_sites.at(
            tuple([p for name in names for p in self._selectors[name].student])
        )

    def teacher_positions(self, names: list[str]) -> Indices:
        return tuple([position for name in names for position in self._selectors[name].teacher])

    def with_arguments(self, names: list[str], given: Batch, arguments: Batch) -> Batch:
        """`given`, with the keys that it lacks taken from the model's call, as a mask often is."""
        keys = [
            k for name in names for k in self.given_keys(name) if k in arguments and k not in given
        ]
        return {**given, **{key: arguments[key] for key in keys}} if keys else given

    def given_keys(self, name: str, required: bool = False) -> list[str]:
        """The keys of the batch that a term and its teachers read."""
        given = [entry for entry in self._terms[name].sources() if isinstance(entry, GivenInput)]
        keys = [entry.key for entry in given if not (required and entry.optional)]
        return keys + self.teachers.given_keys(self._selectors[name].teacher)

    @torch_private.no_graph_from_here
    def teachers_may_stop(self, names: list[str], student_sites: dict[int, SiteTensors]) -> bool:
        """Whether teachers may stop after their first calls, as no paired site fired twice."""
        with_teachers = [name for name in names if self._selectors[name].teacher]
        groups = [student_sites[position] for position in self.own_positions(with_teachers)]
        return all([len(calls) <= 1 for group in groups for calls in group.values()])

    @torch_private.no_graph_from_here
    def refuse_wrong_keys(self, names: list[str], matches: list[Match]) -> None:
        """Refuse an optional site that is misspelt, which it is if its module ran without it."""
        own = self.own_positions([name for name in names if self._terms[name].optional])
        for index, position in enumerate(self.student_positions(names) if own else ()):
            match = matches[index]
            if position in own and not match.has_fired() and _is_misspelt(match):
                raise yielded_nothing(Tree(self.collector.model), match, "")

    def pair(self, tensors: PassTensors, given: Batch) -> dict[str, pairing.Pairing]:
        """Pair each term's sites with its inputs. One whose teacher was left out is None."""
        student, teacher = tensors.student_sites, tensors.teacher_sites
        student_uses, teacher_uses = pairing.count_uses(student), pairing.count_uses(teacher)
        paired = {}
        for name in tensors.names:
            selectors, inputs = self._selectors[name], []
            for index, entry in enumerate(self._terms[name].sources()):
                positions = selectors.inputs[index]
                if not (isinstance(entry, SiteInput) and entry.from_teacher):
                    found = self._sites_at(positions, student, student_uses)
                    inputs.append((entry, [self._as_input(each, entry) for each in found]))
                elif positions[0] in teacher:
                    groups = [teacher[position] for position in positions]
                    inputs.append((entry, pairing.in_order(groups, teacher_uses)))
                else:
                    inputs.append((GivenInput("", optional=True), []))
            sites = self._sites_at(selectors.sites, student, student_uses)
            try:
                inputs = [
                    (
                        entry,
                        pairing.transformed(
                            name, entry, partners, functools.partial(self.shards, name, index)
                        ),
                    )
                    for index, (entry, partners) in enumerate(inputs)
                ]
                paired[name] = pairing.pair(name, sites, inputs, given, self._terms[name].optional)
            except Exception as error:
                if not isinstance(error, AccessError):
                    add_note(error, f"The fn of an input of the term {name!r} raised this.")
                raise
        return paired

    def bound(self, name: str) -> BoundTerm:
        return self._bound[name]

    def modules_of_source(self, name: str, index: int) -> list[tuple[nn.Module, SiteKind]]:
        entry = self._terms[name].sources()[index]
        assert isinstance(entry, SiteInput)
        if entry.from_teacher:
            return [(m, s.kind) for s in entry.selectors for m in self.teachers.modules_at(s)]
        selectors = self.collector.selectors_at(self._selectors[name].inputs[index])
        return [(m, s.kind) for s in selectors for _, m in self.survey.tree.select(s).values()]

    def shards(
        self, name: str, source: int | None, site: str = "", path: str = "", kind: str = ""
    ) -> Shards | None:
        """A follower of a term's site or of one input; None if nothing is tensor parallel."""
        plan = _plan_of_shards(self.number, name, source, site, path, kind)
        return None if plan is None else Shards(self._bound[name].number, plan, f"{source} {site}")

    def _sites_at(
        self, positions: Indices, sites: dict[int, SiteTensors], uses: dict[str, int]
    ) -> list[SiteCalls]:
        found = []
        for position in positions:
            served = self.logit_sites.served.get(position)
            own = pairing.in_order([sites[position if served is None else served.position]], uses)
            for each in own:
                found.append(
                    each
                    if served is None
                    else SiteCalls(served.site, *each[1:4], (served, each.site))
                )
        return found

    def _as_input(self, calls: SiteCalls, entry: Any) -> SiteCalls:
        """`calls`, with the model's final logits if they are those of its output layer."""
        net = self.collector.model
        if calls.logits is None:
            sites = heads.with_final_logits(
                {calls.site: calls.tensors}, self.survey.output_layers, net
            )
            return SiteCalls(calls.site, sites[calls.site], calls.is_shared)
        model, call = calls.logits[0].model, heads.call_fitted
        lazy = [
            constant_logits(net, model, hidden, call)
            if entry.detach
            else lazy_logits(net, model, model.way.from_backbone, hidden, call, lambda each: each)
            for hidden in calls.tensors
        ]
        return SiteCalls(calls.site, lazy, False)

    def trains_after(self, name: str, site: str, tensors: PassTensors) -> str | None:
        """An input of the term that fires with `site` or later, and passes a gradient back."""
        order = {record.site: index for index, record in enumerate(tensors.records)}
        for index, entry in enumerate(self._terms[name].sources()):
            if isinstance(entry, SiteInput) and not (entry.from_teacher or entry.detach):
                for position in self.logit_sites.at(self._selectors[name].inputs[index]):
                    for other, calls in tensors.student_sites[position].items():
                        if calls and calls[-1].requires_grad and order[other] >= order[site]:
                            return other
        return None


@torch_private.run_while_tracing
def _plan_of_shards(
    number: str, name: str, source: int | None, site: str, path: str, kind: str
) -> Plan | None:
    selection = graphs.find(Selection, number)
    return selection.plans.get(selection, name, source, site, path, kind)
