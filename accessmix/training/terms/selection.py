"""`Selection`: which sites the terms need, of the student and of the teachers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from accessmix import torch_private
from accessmix.capture.collector import Collector, SiteTensors, WatchedCalls
from accessmix.core.matching import Match, yielded_nothing
from accessmix.core.sites.kinds import KINDS, OUTPUT, SiteKind
from accessmix.core.sites.selectors import Selector, is_class_segment
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import TensorRecord
from accessmix.engines import graphs
from accessmix.engines.local_shards import layout_of
from accessmix.errors import AccessError, add_note, errors_start_with
from accessmix.heads import ModelHead
from accessmix.model import adapters, logits, positions, routers, towers
from accessmix.model.logit_sites import LogitSites, constant_logits, lazy_logits
from accessmix.model.positions import BATCH_FIRST
from accessmix.model.survey import Survey
from accessmix.training import devices
from accessmix.training.parallel.shards import Plan as ShardPlan
from accessmix.training.parallel.shards import Plans as ShardPlans
from accessmix.training.parallel.shards import Shards
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.teachers.teachers import Indices, Teachers
from accessmix.training.terms import heads, masking, optional_sites, pairing, plans
from accessmix.training.terms.bound_term import NO_SHIFT, BoundTerm
from accessmix.training.terms.pairing import SiteCalls
from accessmix.training.terms.sources import ABSENT, GivenInput, Input, SiteInput, TermInput
from accessmix.training.terms.term import Batch


class Place(NamedTuple):
    """Where the selectors of one source stand."""

    positions: Indices = ()
    view: str | None = None
    """The view whose pass they are collected in, by the student's collector."""


class TermSelectors(NamedTuple):
    """Where one plan's selectors stand among the student's and the teachers'.

    From `student` on, the fields include those of the plans that it reads.
    """

    sites: Indices
    """The student's selectors that its tensors have come from."""
    places: list[Place]
    """One for the plan's origin, and one for each of its sources."""
    student: Indices
    teacher: Indices
    calls: Indices
    """The positions of the modules whose calls say which tokens the sites hold."""
    in_views: tuple[tuple[str, int], ...]
    given: tuple[GivenInput, ...]
    numbered: tuple[int, ...]
    """The numbers of the calls that it reads alone."""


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
    views: Mapping[str, PassTensors] | None = None


def by_site(records: list[TensorRecord]) -> dict[str, list[TensorRecord]]:
    found: dict[str, list[TensorRecord]] = {}
    for record in records:
        found.setdefault(record.site, []).append(record)
    return found


def _may_match_many(selector: Selector) -> bool:
    return any(is_class_segment(part) or "*" in str(part) for part in selector.path)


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
        self.shard_plans = ShardPlans()
        self.plans = plans.Plans(terms, teachers)
        self._terms = {name: bound.term for name, bound in terms.items()}
        self._selectors: dict[str, TermSelectors] = {}
        self._backbones: dict[int, nn.Module | None] = {}
        self._layers_at: dict[tuple[str, str], Any] = {}
        self._watched_calls: dict[Selector, int] = {}
        for name, bound in terms.items():
            bound.has_changed, bound.is_read = True, name in self.plans.read
            self._add(name)
            with errors_start_with(f"In the term {name!r}"):
                if bound.term.gradient_share is not None and not self.can_measure(name):
                    raise AccessError(
                        "gradient_share needs a site whose gradient is the term's own. It has "
                        "none if sites is a dict, or if it shares a head's result with a term."
                    )
                for path in bound.paths_in_teachers():
                    teachers.add_head(path)
        self.shifts = {name: tuple(sorted(self.plans.shifts(name))) for name in terms}
        self.ranks_of_maps = [
            tuple(positions.ranks_of_maps(m for each in models for m in devices.modules_of(each)))
            for models in ([self.collector.model], teachers.with_student())
        ]
        """The ranks of convolutions' maps in the student, and in it or any teacher."""
        if self.survey.can_probe():
            self.read_model()

    def read_model(self) -> None:
        """Make the probes that the terms need."""
        survey = self.survey
        composed = [name for name in self._bound if not self.is_simple(name)]
        if composed and layout_of(survey.tree.root) is not None:
            raise AccessError(
                f"Under tensor parallelism, the term {composed[0]!r} can't join sites, read a view "
                "or another term, or give its head inputs. Give those tensors to its loss."
            )
        self.logit_sites.read_model()
        self.logit_sites.before_pass()
        for name, bound in self._bound.items():
            if not bound.has_changed:
                continue
            self._layers_at.clear()
            own = self._selectors[name]
            selectors = self.collector.selectors_at((*own.student, *[p for _, p in own.in_views]))
            outputs = [s for s in selectors if s.kind is OUTPUT and not s.pattern]
            paths = [path for s in outputs for path, _ in survey.tree.select(s).values()]
            ending = bound.chain[-1] if bound.chain else None
            with errors_start_with(f"In the term {name!r}"):
                self._check_head(bound)
                for path in [*paths, *([".".join(ending)] if isinstance(ending, tuple) else [])]:
                    survey.read_if_output_layer(path)
                for path, _ in self._modules_at(self._selectors[name].sites):
                    if masking.needs_label_shift(bound.term, bound.loss_function()):
                        survey.read_label_shift(path)
                    if bound.criterion.moves_bias:  # It is widened before a checkpoint is loaded.
                        self._why_no_bias(name, path)
                    if any(isinstance(link, ModelHead) for link in bound.chain):
                        survey.read_model_head(path)
            bound.has_changed = False

    def _check_head(self, bound: BoundTerm) -> None:
        if self.shifts[bound.name] and not (bound.criterion.takes_shifts or bound.is_only_a_head()):
            raise AccessError(NO_SHIFT)
        for index, link in enumerate(bound.links(None, self.collector.model)):
            stage = bound.stage_at(index)[0]
            if isinstance(link, nn.Module):
                number = [each is stage for each in bound.term.stages].index(True)
                heads.check_stage(link, stage, number, bound.term.mask is not None)

    def is_simple(self, name: str) -> bool:
        """Whether a term's head gets the model's own sites alone, and no other term is read."""
        plan, own = self.plans[name], self._selectors[name]
        has_more = plan.references() or own.in_views or self._terms[name].head_sources()
        return plan.has_own_sites() and not has_more

    def can_measure(self, name: str) -> bool:
        """Whether the term's gradient can be told from the rest, at its site's last call."""
        plan = self.plans[name]
        shares = any([not (e.detach or e.teacher is not False) for e in plan.references()])
        return plan.has_own_sites() and plan.origin.call is None and not shares  # type: ignore[union-attr]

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
            before = [
                self._bound[other].links(site, self.collector.model)[
                    : self._bound[other].stage_starts[stop]
                ]
                for other, stop in self.plans.way_to(name)
                if other != name
            ]
            head = [m for part in (*before, *parts) for m in part if isinstance(m, nn.Module)]
            linear = [
                m for part in head or way[-1:] for m in part.modules() if isinstance(m, nn.Linear)
            ]
            ways_to_mask = [
                tuple(heads.way_to_mask(m, bound.stage_at(i)[0]) for m in heads.layers_of(link))
                if isinstance(link, nn.Module) and bound.term.mask is not None
                else ()
                for i, link in enumerate(links)
            ]
            earlier = before[-1][-1] if before else way[-1] if KINDS[kind] is OUTPUT else None
            last = links[-1] if links else earlier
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
                survey.why_no_model_head(path) if has_model_head else self._why_no_bias(name, path),
            )
            if any(nn.parameter.is_lazy(p) for module in head for p in module.parameters()):
                return layers
            self._layers_at[name, site] = layers
        return self._layers_at[name, site]  # type: ignore[no-any-return]

    def _why_no_bias(self, name: str, path: str) -> str:
        if not self._bound[name].criterion.moves_bias:
            return ""
        if adapters.configs_of(self.survey.tree.root):
            return "PEFT saves only adapters, so a router's bias would be lost. Use LoadBalance."
        try:
            routers.bias_of(self.survey.tree, path)
        except AccessError as error:
            return str(error)
        return ""

    def add_head(self, name: str) -> str:
        """Select what a term's head needs without its loss, and return the key of that plan."""
        key = self.plans.add_head(name)
        self._add(key)
        return key

    def _add(self, key: str) -> TermSelectors:
        if key not in self._selectors:
            plan = self.plans[key]
            read = [self._add(plans.key_of(entry)) for entry in plan.references()]
            with errors_start_with(f"In the term {plan.name!r}"):
                own = self._select(plan)
            sites = read[0].sites if isinstance(plan.origin, TermInput) else own.sites
            joined: Any = [sum((each[i] for each in read), own[i]) for i in range(2, len(own))]
            self._selectors[key] = TermSelectors(sites, own.places, *joined)
        return self._selectors[key]

    def _add_students(self, selectors: list[Selector], gaps: bool, optional: bool) -> Indices:
        tree = self.survey.tree
        selectors = adapters.in_base_model(tree, selectors)
        for selector in selectors:
            found = tree.select(selector).values()
            reasons = [tree.why_never_called(path, module) for path, module in found]
            if optional and selector.kind.fires_in_call and all(reasons):
                raise AccessError(f"{selector.text!r} can never fire: {reasons[0]}.")
            if optional:
                optional_sites.refuse_unknown_function(tree.resolve(selector))
                optional_sites.refuse_unknown_argument(selector, [module for _, module in found])
        positions = self.collector.add_selectors(selectors, gaps, optional)
        for selector, position in zip(selectors, positions, strict=True):
            self._backbones[position] = self.logit_sites.note(selector, position)
        return positions

    def _select(self, plan: plans.Plan) -> TermSelectors:
        bound, entries = self._bound[plan.name], [plan.origin, *plan.sources]
        of_sites = [entry for entry in entries if isinstance(entry, SiteInput)]
        # Sites are paired by position, so if a wildcard may have gaps, all lists take one order.
        has_gaps = bound.term.optional or any(
            _may_match_many(each)
            for entry in of_sites
            if entry.optional
            for each in entry.selectors
        )
        places, student, teacher = list[Place](), Indices(), Indices()
        for entry in entries:
            if not isinstance(entry, SiteInput):
                places.append(Place())
                continue
            optional = bound.term.optional or entry.optional
            with errors_start_with("inputs" if places else "sites"):
                add = functools.partial(
                    self._add_students, gaps=has_gaps or optional, optional=optional
                )
                if not entry.from_teacher:
                    places.append(Place(add(entry.selectors)))
                    student += places[-1].positions
                    continue
                own = self.teachers.add_selectors(entry.selectors, has_gaps or optional, optional)
                teacher += own
                view, inside = self.teachers.view_of(entry.selectors)
                if view is None and not places and plan.average is None:
                    raise AccessError(
                        "a teacher's site has no gradient, so it can only be an input. For a "
                        "second pass of the model with gradients, pass an am.View as the teacher."
                    )
                places.append(Place(own) if view is None else Place(add(inside), view))
        sites = () if plan.average is not None else places[0].positions
        reads_router = bound.criterion.reads_router and not bound.chain
        if reads_router and not (plan.has_own_sites() or bound.criterion.takes_lazy_logits):
            raise AccessError("a router is read at its own site, in the model's own pass.")
        if reads_router and plan.has_own_sites():
            further = routers.selectors_for(self.survey.tree, self.collector.selectors_at(sites))
            student += self.collector.add_selectors(further, optional=True)
        modules = [module for _, module in self._modules_at(sites)]
        modules += [each for p in sites if (each := self._backbones[p]) is not None]
        calls = self.survey.towers.around(modules)
        for selector in calls:
            if selector not in self._watched_calls:
                (self._watched_calls[selector],) = self.collector.add_selectors([selector])
        return TermSelectors(
            sites,
            places,
            student,
            teacher,
            tuple(map(self._watched_calls.__getitem__, calls)),
            tuple(
                (each.view, p) for each in places if each.view is not None for p in each.positions
            ),
            tuple(e for e in plan.sources if isinstance(e, GivenInput) and e is not ABSENT),
            tuple(entry.call for entry in of_sites if entry.call is not None),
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
        given = self._selectors[name].given
        keys = [entry.key for entry in given if not (required and entry.optional)]
        return keys + self.teachers.given_keys(self._selectors[name].teacher)

    @torch_private.no_graph_from_here
    def teachers_may_stop(self, names: list[str], student_sites: dict[int, SiteTensors]) -> bool:
        """Whether teachers may stop after their first calls, as no paired site fired twice."""
        with_teachers = [name for name in names if self._selectors[name].teacher]
        own = self.own_positions(with_teachers)
        if self.reads_later_calls(names) or any([each not in student_sites for each in own]):
            return False
        return all([len(calls) <= 1 for each in own for calls in student_sites[each].values()])

    def reads_later_calls(self, names: list[str]) -> bool:
        return any([number != 0 for name in names for number in self._selectors[name].numbered])

    @torch_private.no_graph_of_its_own
    def run_views(
        self, names: list[str], students: Arguments | None, given: Batch
    ) -> dict[str, PassTensors]:
        """Make the model's further passes, with gradients."""
        views = {}
        in_views = [each for name in names for each in self._selectors[name].in_views]
        calls = self.teachers.calls_of_views(self.teacher_positions(names), students, given)
        for view, (args, kwargs) in calls.items():
            chosen = self.logit_sites.at(tuple([p for each, p in in_views if each == view]))
            found = self.collector(args, kwargs, chosen, calls=self.watched_calls(names))
            records = found.records
            views[view] = PassTensors(names, records, found.by_selector, {}, by_site(records))
        return views

    @torch_private.no_graph_from_here
    def refuse_wrong_keys(self, names: list[str], matches: list[Match]) -> None:
        """Refuse an optional site that is misspelt, which it is if its module ran without it."""
        own = self.own_positions([n for n in names if self._terms[self.plans[n].name].optional])
        for index, position in enumerate(self.student_positions(names) if own else ()):
            match = matches[index]
            if position in own and not match.has_fired() and optional_sites.is_misspelt(match):
                raise yielded_nothing(Tree(self.collector.model), match, "")

    def pair(
        self,
        key: str,
        tensors: PassTensors,
        given: Batch,
        results_of: Callable[[TermInput], list[SiteCalls]],
    ) -> pairing.Pairing:
        """Pair a plan's sites with its inputs. One whose teacher was left out is None."""
        plan, places = self.plans[key], self._selectors[key].places
        name, origin = plan.name, plan.origin
        entries: list[Input] = [origin, *plan.sources]
        found = [self._read(name, e, places[i], tensors, results_of) for i, e in enumerate(entries)]
        sites = found[0] or []
        inputs: list[tuple[Input, list[SiteCalls]]] = []
        try:
            if isinstance(origin, SiteInput) and origin.reduction is not None:
                sites = self._transformed(name, origin, places[0], sites, None)
            for index, entry in enumerate(plan.sources):
                calls, place = found[index + 1], places[index + 1]
                if calls is None:
                    inputs.append((ABSENT, []))
                else:
                    inputs.append((entry, self._transformed(name, entry, place, calls, index)))
            return pairing.pair(name, sites, inputs, given, self._terms[name].optional)
        except Exception as error:
            if not isinstance(error, AccessError):
                add_note(error, f"The fn of an input of the term {name!r} raised this.")
            raise

    def _read(
        self,
        name: str,
        entry: Input,
        place: Place,
        tensors: PassTensors,
        results_of: Callable[[TermInput], list[SiteCalls]],
    ) -> list[SiteCalls] | None:
        if not isinstance(entry, SiteInput):
            return results_of(entry) if isinstance(entry, TermInput) else []
        if entry.from_teacher and place.view is None:
            teacher = tensors.teacher_sites
            if place.positions[0] not in teacher:
                return None
            groups = [teacher[position] for position in place.positions]
            found = pairing.in_order(groups, pairing.count_uses(teacher))
        else:
            own = tensors if place.view is None else (tensors.views or {})[place.view]
            found = self._sites_at(place.positions, own)
        return [pairing.one_call(name, entry, each) for each in found]

    def _transformed(
        self, name: str, entry: Input, place: Place, found: list[SiteCalls], source: int | None
    ) -> list[SiteCalls]:
        is_students = isinstance(entry, SiteInput) and (
            place.view is not None or not entry.from_teacher
        )
        found = [self._as_input(each, entry) for each in found] if is_students else found
        is_followed = source is not None and isinstance(entry, SiteInput)
        follow = functools.partial(self.shards, name, source) if is_followed else lambda: None
        ranks = self.ranks_of_maps[not is_students]
        return pairing.transformed(name, entry, found, follow, ranks)

    def bound(self, name: str) -> BoundTerm:
        return self._bound[name]

    def modules_of_source(self, name: str, index: int) -> list[tuple[nn.Module, SiteKind]]:
        entry = self._terms[name].sources()[index]
        assert isinstance(entry, SiteInput)
        if entry.from_teacher:
            return [(m, s.kind) for s in entry.selectors for m in self.teachers.modules_at(s)]
        selectors = self.collector.selectors_at(self._selectors[name].places[index + 1].positions)
        return [(m, s.kind) for s in selectors for _, m in self.survey.tree.select(s).values()]

    def shards(
        self, name: str, source: int | None, site: str = "", path: str = "", kind: str = ""
    ) -> Shards | None:
        """A follower of a term's site or of one input; None if nothing is tensor parallel."""
        plan = _plan_of_shards(self.number, name, source, site, path, kind)
        return None if plan is None else Shards(self._bound[name].number, plan, f"{source} {site}")

    def _sites_at(self, positions: Indices, tensors: PassTensors) -> list[SiteCalls]:
        found, sites = [], tensors.student_sites
        for position in positions:
            served = self.logit_sites.served.get(position)
            group = sites[position if served is None else served.position]
            for site, calls in group.items():
                is_shared = sum([site in each for each in sites.values()]) > 1
                name, behind = (site, None) if served is None else (served.site, (served, site))
                records = tensors.records_by_site.get(site, [])
                found.append(
                    SiteCalls(name, calls, is_shared, False, behind, records, tensors.records)
                )
        return found

    def _as_input(self, calls: SiteCalls, entry: Any) -> SiteCalls:
        """`calls`, with the model's final logits if they are those of its output layer."""
        net = self.collector.model
        if calls.logits is None:
            sites = heads.with_final_logits(
                {calls.site: calls.tensors}, self.survey.output_layers, net
            )
            return SiteCalls(calls.site, sites[calls.site], *calls[2:])
        model, call = calls.logits[0].model, heads.call_fitted
        lazy = [
            constant_logits(net, model, hidden, call)
            if entry.detach
            else lazy_logits(net, model, model.way.from_backbone, hidden, call, lambda each: each)
            for hidden in calls.tensors
        ]
        return SiteCalls(calls.site, lazy, False, False, None, *calls[5:])

    def trains_after(self, name: str, site: str, tensors: PassTensors) -> str | None:
        """An input of the term that fires with `site` or later, and passes a gradient back."""
        order = {record.site: index for index, record in enumerate(tensors.records)}
        for index, entry in enumerate(self._terms[name].sources()):
            if isinstance(entry, SiteInput) and not (entry.from_teacher or entry.detach):
                for position in self.logit_sites.at(
                    self._selectors[name].places[index + 1].positions
                ):
                    for other, calls in tensors.student_sites[position].items():
                        if calls and calls[-1].requires_grad and order[other] >= order[site]:
                            return other
        return None


@torch_private.run_while_tracing
def _plan_of_shards(
    number: str, name: str, source: int | None, site: str, path: str, kind: str
) -> ShardPlan | None:
    selection = graphs.find(Selection, number)
    if not selection.is_simple(name):
        return None  # Tensor parallelism is refused for such a term.
    return selection.shard_plans.get(selection, name, source, site, path, kind)
