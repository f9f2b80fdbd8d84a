"""`Evaluator` runs a pass for the terms of one model, and gives their unweighted values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.capture.collector import Args, Kwargs, WatchedGradients
from accessmix.core.scope import paused
from accessmix.core.sites.tree import Tree
from accessmix.engines import graphs
from accessmix.engines.graphs import unless_traced
from accessmix.errors import AccessError, errors_start_with, listed, warn
from accessmix.losses.chunks import LazyLogits, materialized
from accessmix.mixin import registry
from accessmix.model import adapters
from accessmix.model.positions import Tokens
from accessmix.model.probing import keeping_modes, restoring_state
from accessmix.training import devices
from accessmix.training.parallel import shards
from accessmix.training.teachers.teacher import read_teachers
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms import averaged, heads, masking, plans
from accessmix.training.terms.bound_term import BoundTerm, BoundTerms
from accessmix.training.terms.gates import Gates
from accessmix.training.terms.masking import Place
from accessmix.training.terms.pairing import Evaluation, Pairing, SiteCalls
from accessmix.training.terms.selection import PassTensors, Selection, by_site
from accessmix.training.terms.sources import SiteInput, TermInput
from accessmix.training.terms.term import Batch, Term
from accessmix.training.terms.through_head import EvaluationContext
from accessmix.training.terms.value import Value, results_of, value_of


def bind(terms: Mapping[str, Term], net: nn.Module, into: BoundTerms, base_path: str = "") -> None:
    into.training = net.training
    tree = Tree(net)
    paths = {key: path for key, (path, _) in tree.modules().items()}
    for name, term in terms.items():
        with errors_start_with(f"In the term {name!r}"):
            with errors_start_with("sites"):
                for selector in adapters.in_base_model(tree, term.selectors):
                    tree.select(selector)
            # `add_module` would refuse names such as "type" and "train".
            torch_private.children(into)[name] = BoundTerm(name, term, tree, paths, base_path)


class Evaluator:
    def __init__(
        self, place: Mapping[str, nn.Module | None], name: str, terms: BoundTerms, teacher: Any
    ) -> None:
        """Evaluate `terms` on the model `place[name]`, where the user may replace it."""
        self._place, self._name = place, name
        self.terms = terms
        self.not_for_teachers: tuple[str, ...] = ()
        """A trainer's keywords that only the student's own pass understands."""
        self._same_heads = shards.HeadBroadcast()
        self.set_teacher(teacher)

    @property
    def net(self) -> nn.Module:
        return self.selection.collector.model

    @property
    def teachers(self) -> Teachers:
        return self.selection.teachers

    def set_teacher(self, teacher: Any) -> None:
        net = self._place[self._name]
        assert net is not None
        self._select(Teachers(read_teachers(teacher), net))
        self.teachers.set_eval_mode()

    def _select(self, teachers: Teachers) -> None:
        terms = {name: self.term(name) for name in self.all_names()}
        self.selection: Selection = Selection(self._place, self._name, terms, teachers)
        teachers.read_models(may_wait=True)
        self.average_heads()
        for model in teachers.separate_models():  # `reset_registry` then clears theirs too.
            registry.reset_together(self.net, model)

    def average_heads(self) -> None:
        """Give the moving averages their copies of the heads that have their sizes."""
        for plan in self.selection.plans.values():
            if plan.average is not None:
                with errors_start_with(f"In the term {plan.name!r}"):
                    head = averaged.head_of(self.term(plan.name), plan)
                if not any(map(nn.parameter.is_lazy, [*head.parameters(), *head.buffers()])):
                    self.teachers.average_head(plan.average, plan.name, head)

    def follow_new_model(self) -> None:
        """Select the sites anew, after the user has wrapped or replaced the model."""
        self.teachers.set_student(self.net)
        self._select(self.teachers)

    def term(self, name: str) -> BoundTerm:
        term = torch_private.children(self.terms)[name]
        assert isinstance(term, BoundTerm)
        return term

    def all_names(self) -> list[str]:
        return list(torch_private.children(self.terms))

    def given_keys(self, required: bool = False) -> list[str]:
        """The keys of a batch that the terms and their teachers read."""
        keys = [k for name in self.all_names() for k in self.selection.given_keys(name, required)]
        return list(dict.fromkeys(keys))

    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.net.parameters()), torch.device("cpu"))

    def follow(self, convert: devices.Conversion) -> None:
        """Convert what is in no `parameters()`: teachers, and the heads that are only copied."""
        self.teachers.shard()  # `to_empty()` would otherwise make room for a whole one.
        templates = [head for name in self.all_names() for head in self.term(name).templates]
        for module in [
            *self.teachers.separate_models(),
            *self.teachers.averaged_heads(),
            *templates,
        ]:
            devices.follow(module, convert)

    def before_pass(self, training: bool) -> None:
        """Do all the preparation that traced code can't do."""
        self.selection.read_model()
        self.teachers.before_pass(training)
        losses = [self.term(name).loss_function() for name in self.all_names()]
        self.selection.shard_plans.before_pass([*self.teachers.with_student(), self.terms], losses)
        if training:
            self._same_heads.before_training_pass(self.net, self.terms)

    @torch_private.no_graph_of_its_own
    def run_pass(
        self,
        names: list[str],
        args: Args,
        kwargs: Kwargs,
        given: Batch,
        watched: WatchedGradients | None = None,
        only_counts: bool = False,
        stop: bool = False,
    ) -> tuple[object, PassTensors]:
        """Call the model, and then the teachers. Returns the model's output too."""
        selection = self.selection
        with_teachers = [n for n in names if not only_counts or self._count_needs_teachers(n)]
        positions = selection.teacher_positions(with_teachers)
        theirs = {key: each for key, each in kwargs.items() if key not in self.not_for_teachers}
        arguments = self.teachers.keep_arguments(positions, args, theirs)
        chosen, calls = selection.student_positions(names), selection.watched_calls(names)
        found = selection.collector(args, kwargs, chosen, stop, watched, calls)
        unless_traced(selection.refuse_wrong_keys, names, found.matches)
        may_stop = selection.teachers_may_stop(names, found.by_selector)
        teacher_sites = self.teachers.run(positions, arguments, given, may_stop)
        views = selection.run_views(with_teachers, arguments, given)
        sites, records = found.by_selector, found.records
        tensors = PassTensors(names, records, sites, teacher_sites, by_site(records), None, views)
        return found.output, tensors

    def _count_needs_teachers(self, name: str) -> bool:
        return self.term(name).count_needs_teachers() or not self.selection.is_simple(name)

    def pair(
        self, tensors: PassTensors, given: Batch, is_sizing: bool = False
    ) -> dict[str, Pairing]:
        """Pair each term's sites with its inputs. The stages that several terms read run here."""
        results = HeadResults(self, tensors, given, is_sizing)
        return {name: results.pair(name) for name in tensors.names}

    def context(self, key: str, evaluation: Evaluation, given: Batch) -> EvaluationContext:
        """What the model says of one evaluation of a plan."""
        selection, calls = self.selection, evaluation.calls
        plan, survey, record = (
            selection.plans[key],
            selection.survey,
            calls.records[evaluation.call],
        )
        name, bound = plan.name, self.term(plan.name)
        path = record.route.path if calls.logits is None else calls.logits[0].path
        kind = record.route.kind.name
        layers = _layers_at(selection.number, name, calls.site, path, kind, record.key)
        if layers[5]:
            raise AccessError(f"The term {name!r} at {calls.site!r}: {layers[5]}")
        survey.towers.refuse_two_streams(record)
        is_masked = bound.criterion.follows_masks or len(bound.chain) > 0
        tokens = survey.towers.tokens_at(record, given) if is_masked else Tokens()
        follow = functools.partial(selection.shards, name, None, calls.site, path, kind)
        target = evaluation.inputs[0].value if bound.term.inputs else None
        labels_at = masking.labels_at(bound.term, bound.loss_function(), target, tokens)
        origin = plan.origin
        return EvaluationContext(
            self.net,
            survey,
            self.teachers,
            record,
            calls.records_of_pass,
            Place(
                tokens,
                layers[0],
                layers[1],
                layers[2],
                layers[3],
                labels_at,
                selection.shifts[name],
            ),
            layers[4],
            follow_shards=None if key != name or follow() is None else follow,
            links=(bound.stage_starts[plan.start], bound.stage_starts[plan.stop]),
            is_own_site=isinstance(origin, SiteInput) and origin.reduction is None,
            is_shared=key != name,
            reads_router=bound.criterion.reads_router and not bound.chain and plan.has_own_sites(),
        )

    def values(
        self,
        name: str,
        evaluations: Sequence[Evaluation],
        given: Batch,
        gates: Sequence[Gates] = (),
        measures: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
        in_step: Callable[[str, Tensor], Tensor] | None = None,
        only_counts: bool = False,
    ) -> list[Value]:
        """The value of each of a term's evaluations. `gates` and `measures` go by their indices."""
        bound, values = self.term(name), []
        for index, evaluation in enumerate(evaluations):
            around = self.context(name, evaluation, given)
            # A bias belongs to the router's module, and a balance to the site.
            router = (
                around.record.route.path if bound.criterion.moves_bias else evaluation.calls.site
            )
            around = around._replace(
                gates=gates[index] if gates else Gates(),
                measure=None if measures is None else measures.get(index),
                in_step=None if in_step is None else functools.partial(in_step, f"{name}.{router}"),
                follow_shards=None if only_counts else around.follow_shards,
                only_counts=only_counts,
                has_other_calls=len(evaluations) > 1,
            )
            values.append(value_of(bound, evaluation, around))
        return values


class HeadResults:
    """What heads have returned in one pass. Each stage runs once, when it is first needed."""

    def __init__(
        self, evaluator: Evaluator, tensors: PassTensors, given: Batch, is_sizing: bool = False
    ) -> None:
        self._evaluator, self._tensors, self._given = evaluator, tensors, given
        self._is_sizing = is_sizing
        self._by_plan: dict[str, list[tuple[SiteCalls, list[list[Any]]]]] = {}
        """For each site, and each of its calls, the tensor and then each link's result."""

    def pair(self, key: str) -> Pairing:
        return self._evaluator.selection.pair(key, self._tensors, self._given, self._read)

    def _read(self, entry: TermInput) -> list[SiteCalls]:
        found = self.of_stage(plans.key_of(entry), entry.stage)
        for result in [each for calls in found for each in calls.tensors]:
            if not isinstance(result, (Tensor, LazyLogits)):
                raise AccessError(
                    f"Stage {entry.stage} of the head of {entry.term!r} is read by a term, so it "
                    f"has to return a tensor, not a {type(result).__name__}."
                )
        return found

    def of_stage(self, key: str, stage: int) -> list[SiteCalls]:
        plan = self._evaluator.selection.plans[key]
        if key not in self._by_plan:
            self._by_plan[key] = self._run(key, plan)
        starts = self._evaluator.term(plan.name).stage_starts
        index = starts[stage + 1] - starts[plan.start]
        return [
            SiteCalls(calls.site, [each[index] for each in results], True, False, None, *calls[5:])
            for calls, results in self._by_plan[key]
        ]

    def _run(self, key: str, plan: plans.Plan) -> list[tuple[SiteCalls, list[list[Any]]]]:
        evaluator, (evaluations, sites) = self._evaluator, self.pair(key)
        bound = evaluator.term(plan.name)
        found: list[tuple[SiteCalls, list[list[Any]]]] = [(calls, []) for calls in sites]
        with _sizing(bound, evaluations) if self._is_sizing else contextlib.nullcontext():
            for each in evaluations:
                if plan.average is None:
                    results = results_of(bound, each, evaluator.context(key, each, self._given))
                else:
                    results = averaged.results_of(
                        bound, plan, each, evaluator.teachers, self._is_sizing
                    )
                found[each.position][1].append([each.tensor, *results])
        return found


def predict(
    evaluator: Evaluator, args: Args, kwargs: Kwargs, given: Batch
) -> Callable[[], dict[str, Any]]:
    """Call the model. The function that is returned gives each term's head's result, by name."""
    selection = evaluator.selection
    keys = [selection.add_head(n) for n in evaluator.all_names() if evaluator.term(n).chain]
    given = selection.with_arguments(keys, given, kwargs)
    evaluator.before_pass(training=False)
    results = HeadResults(evaluator, evaluator.run_pass(keys, args, kwargs, given)[1], given)

    def of_term(key: str) -> Any:
        fired = [c for c in results.of_stage(key, selection.plans[key].stop - 1) if c.tensors]
        calls = {c.site: [materialized(each) for each in c.tensors] for c in fired}
        by_site = {site: each[0] if len(each) == 1 else each for site, each in calls.items()}
        return next(iter(by_site.values())) if len(by_site) == 1 else by_site

    return lambda: {selection.plans[key].name: of_term(key) for key in keys}


@torch_private.run_while_tracing
def _layers_at(number: str, name: str, site: str, path: str, kind: str, key: str) -> Any:
    return graphs.find(Selection, number).layers_at(name, site, path, kind, key)


def materialize(evaluator: Evaluator, args: Args, kwargs: Kwargs, given: Batch) -> None:
    """Make and size every head from one batch, and leave the model as it was."""
    given = evaluator.selection.with_arguments(evaluator.all_names(), given, kwargs)
    evaluator.before_pass(training=False)
    _size_heads(evaluator, evaluator.all_names(), args, kwargs, given, in_eval_mode=False)
    if _unsized(evaluator) and evaluator.net.training:
        # LayerDrop skips no layer in eval mode. A site that needs training mode is missed.
        with contextlib.suppress(AccessError):
            _size_heads(evaluator, _unsized(evaluator), args, kwargs, given, in_eval_mode=True)
    evaluator.average_heads()
    if _unsized(evaluator):
        warn(
            f"Some heads of the terms {listed(_unsized(evaluator))} have no size yet, as their "
            "sites didn't fire. Call materialize with another batch, or give them sizes."
        )


def _unsized(evaluator: Evaluator) -> list[str]:
    names = evaluator.all_names()
    return [
        n
        for n in names
        if any(map(nn.parameter.is_lazy, evaluator.term(n).state_dict(keep_vars=True).values()))
    ]


def _size_heads(
    evaluator: Evaluator,
    names: list[str],
    args: Args,
    kwargs: Kwargs,
    given: Batch,
    in_eval_mode: bool,
) -> None:
    net = evaluator.net
    with torch.no_grad(), paused(), restoring_state(net, keep_new_layers=True), keeping_modes(net):
        if in_eval_mode:
            net.eval()
        _, tensors = evaluator.run_pass(names, args, kwargs, given)
    # The heads are made outside that block, whose random numbers would be drawn again later.
    # In eval mode, no head learns statistics from the batch. One may be the model's.
    with torch.no_grad(), paused(), keeping_modes(evaluator.terms):
        with restoring_state(net, random_state=False):
            for name, (evaluations, _) in evaluator.pair(tensors, given, is_sizing=True).items():
                bound = evaluator.term(name)
                with _sizing(bound, evaluations):
                    if not bound.is_only_a_head():
                        evaluator.values(name, evaluations, given)


def _sizing(
    bound: BoundTerm, evaluations: Sequence[Evaluation]
) -> contextlib.AbstractContextManager[None]:
    for evaluation in evaluations if bound.term.per_site else []:
        bound.add_head(evaluation.calls.site).to(evaluation.tensor.device)
    loss = [bound.loss] if isinstance(bound.loss, nn.Module) else []
    return heads.following_their_inputs([*bound.eval().own_heads(), *loss])
