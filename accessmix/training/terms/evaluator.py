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
from accessmix.mixin import registry
from accessmix.model import adapters
from accessmix.model.positions import Tokens
from accessmix.model.probing import keeping_modes, restoring_state
from accessmix.training import devices
from accessmix.training.parallel import shards
from accessmix.training.teachers.teacher import read_teachers
from accessmix.training.teachers.teachers import Teachers
from accessmix.training.terms import heads, masking
from accessmix.training.terms.bound_term import BoundTerm, BoundTerms
from accessmix.training.terms.gates import Gates
from accessmix.training.terms.masking import Place
from accessmix.training.terms.pairing import Evaluation
from accessmix.training.terms.selection import PassTensors, Selection, by_site
from accessmix.training.terms.term import Batch, Term
from accessmix.training.terms.through_head import EvaluationContext
from accessmix.training.terms.value import Value, value_of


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
        for model in teachers.separate_models():  # `reset_registry` then clears theirs too.
            registry.reset_together(self.net, model)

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

    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.net.parameters()), torch.device("cpu"))

    def follow(self, convert: devices.Conversion) -> None:
        """Convert what is in no `parameters()`: teachers, and the heads that are only copied."""
        self.teachers.shard()  # `to_empty()` would otherwise make room for a whole one.
        templates = [head for name in self.all_names() for head in self.term(name).templates]
        for module in [*self.teachers.separate_models(), *templates]:
            devices.follow(module, convert)

    def before_pass(self, training: bool) -> None:
        """Do all the preparation that traced code can't do."""
        self.selection.read_model()
        self.teachers.before_pass(training)
        losses = [self.term(name).loss_function() for name in self.all_names()]
        self.selection.plans.before_pass([*self.teachers.with_student(), self.terms], losses)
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
        with_teachers = [n for n in names if not only_counts or self.term(n).count_needs_teachers()]
        positions = selection.teacher_positions(with_teachers)
        arguments = self.teachers.keep_arguments(positions, args, kwargs)
        chosen, calls = selection.student_positions(names), selection.watched_calls(names)
        found = selection.collector(args, kwargs, chosen, stop, watched, calls)
        unless_traced(selection.refuse_wrong_keys, names, found.matches)
        may_stop = selection.teachers_may_stop(names, found.by_selector)
        teacher_sites = self.teachers.run(positions, arguments, given, may_stop)
        sites, records = found.by_selector, found.records
        return found.output, PassTensors(names, records, sites, teacher_sites, by_site(records))

    def values(
        self,
        name: str,
        evaluations: Sequence[Evaluation],
        tensors: PassTensors,
        given: Batch,
        gates: Sequence[Gates] = (),
        measures: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
        in_step: Callable[[str, Tensor], Tensor] | None = None,
        only_counts: bool = False,
    ) -> list[Value]:
        """The value of each of a term's evaluations. `gates` and `measures` go by their indices."""
        bound, survey, teachers = self.term(name), self.selection.survey, self.teachers
        values = []
        for index, evaluation in enumerate(evaluations):
            site = evaluation.calls.site
            record = tensors.records_by_site[evaluation.calls.source][evaluation.call]
            served = evaluation.calls.logits
            path = record.route.path if served is None else served[0].path
            kind = record.route.kind.name
            layers = _layers_at(self.selection.number, name, site, path, kind, record.key)
            if layers[5]:
                raise AccessError(f"The term {name!r} at {site!r}: {layers[5]}")
            survey.towers.refuse_two_streams(record)
            is_masked = bound.criterion.follows_masks or len(bound.chain) > 0
            tokens = survey.towers.tokens_at(record, given) if is_masked else Tokens()
            follow = functools.partial(self.selection.shards, name, None, site, path, kind)
            target = evaluation.inputs[0].value if evaluation.inputs else None
            labels_at = masking.labels_at(bound.term, bound.loss_function(), target, tokens)
            around = EvaluationContext(
                self.net,
                survey,
                teachers,
                record,
                tensors.records,
                Place(tokens, layers[0], layers[1], layers[2], layers[3], labels_at),
                layers[4],
                gates[index] if gates else Gates(),
                None if measures is None else measures.get(index),
                None if in_step is None else functools.partial(in_step, f"{name}.{site}"),
                None if only_counts or follow() is None else follow,
                only_counts,
                len(evaluations) > 1,
            )
            values.append(value_of(bound, evaluation, around))
        return values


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
    if _unsized(evaluator):
        warn(
            f"Some heads of the terms {listed(_unsized(evaluator))} have no size yet, as their "
            "sites didn't fire. Call materialize with another batch, or give them sizes."
        )


def _unsized(evaluator: Evaluator) -> list[str]:
    names = evaluator.all_names()
    return [n for n in names if any(map(nn.parameter.is_lazy, evaluator.term(n).parameters()))]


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
            for name, (evaluations, _) in evaluator.selection.pair(tensors, given).items():
                bound = evaluator.term(name)
                for evaluation in evaluations if bound.term.per_site else []:
                    bound.add_head(evaluation.calls.site).to(evaluation.tensor.device)
                with heads.following_their_inputs(bound.eval().own_heads()):
                    evaluator.values(name, evaluations, tensors, given)
