"""`Evaluator`: from the tensors of one pass to the auxiliary losses.

It knows which sites the terms need, runs the teachers, and applies heads, weights and schedules. It
doesn't call the model or count steps. That is left to a front, such as `WithAuxLosses`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import registry
from accessmix.collector import Args, Kwargs, WatchedGradients
from accessmix.core.compat import torch_private
from accessmix.core.compat.tensors import is_dtensor, replicated, whole
from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError, check_flag, check_number, errors_start_with
from accessmix.training import (
    adapters,
    balance,
    conversion,
    counters,
    counting,
    devices,
    ranks,
    synchronised,
    weighing,
)
from accessmix.training.bound_term import BoundTerm, BoundTerms
from accessmix.training.counters import MAIN, Counter, Number
from accessmix.training.pairing import Paired
from accessmix.training.pass_losses import PassLosses
from accessmix.training.reminder import Reminder
from accessmix.training.saved_state import HasState
from accessmix.training.selection import PassTensors, Selection, TermSelectors
from accessmix.training.shares import Gradients
from accessmix.training.teacher import Teachers
from accessmix.training.teacher_config import read_teachers
from accessmix.training.term import Count, Given, Term, read_count

_TermSelectors = TermSelectors  # Pickles of format 2 look for it here.


class AuxLosses(NamedTuple):
    """The auxiliary losses of one call."""

    total: Tensor
    """The weighted sum of the terms, with its graph."""
    parts: dict[str, Tensor]
    """Each term's value, unweighted and detached."""
    main_weight: float | Tensor
    """The weight that the main loss is meant to have."""

    def combine(self, main_loss: Tensor) -> Tensor:
        """The loss to train on: `main_weight * main_loss + total`."""
        weight, total = self.main_weight, whole(self.total)
        if isinstance(main_loss, Tensor):  # The model may end on another device than its terms.
            weight, total = devices.moved((weight, total), main_loss.device)
        # In a sum of both kinds, a DTensor would come back as the gradient of the plain tensor.
        if is_dtensor(main_loss):
            return weight * main_loss + replicated(total, like=main_loss)
        loss = weight * main_loss + total
        return replicated(loss, like=self.total) if is_dtensor(self.total) else loss


class Evaluated(NamedTuple):
    losses: AuxLosses
    sizes: dict[str, Number]
    """How much each part counts in a mean over batches."""
    dtensors: dict[str, Tensor]
    """For each term whose loss returned a DTensor, one on that mesh. All of `losses` is plain."""
    from_main: Number | None = None
    """What the terms have taken from the main loss's weight, if any does."""
    main_factor: Number | None = None
    """What that weight was then multiplied by, if the main loss is counted."""

    def on_their_meshes(self) -> AuxLosses:
        """`losses`, with replicated DTensors where the terms' losses returned DTensors."""
        if not self.dtensors:
            return self.losses
        total, parts, main_weight = self.losses
        parts = parts | {n: replicated(parts[n], like=each) for n, each in self.dtensors.items()}
        first = next(iter(self.dtensors.values()))
        return AuxLosses(replicated(total, like=first), parts, main_weight)


def bind(terms: Mapping[str, Term], net: nn.Module, into: BoundTerms, base_path: str = "") -> None:
    into.training = net.training
    tree = Tree(net)
    for name, term in terms.items():
        with errors_start_with(f"In the term {name!r}"):
            with errors_start_with("sites"):
                for selector in adapters.in_base_model(tree, term._selectors):
                    tree.select(selector)
            if term.optional and balance.is_synced(term.loss):
                raise AccessError(
                    "with sync=True all ranks have to run the same routers, so none is optional."
                )
            # `add_module` would refuse names such as "type" and "train".
            torch_private.children(into)[name] = BoundTerm(name, term, net, base_path)


class Evaluator:
    def __init__(
        self,
        place: Mapping[str, nn.Module | None],
        name: str,
        terms: BoundTerms,
        teacher: Any,
        main_weight: float | Tensor,
        main_count: Count | None = None,
        measure_gradients: bool = False,
    ) -> None:
        """The model is `place[name]`, where the user may replace it."""
        self._place, self._name = place, name
        self.terms = terms
        is_tensor = isinstance(main_weight, Tensor)
        self.main_weight = main_weight if is_tensor else check_number(main_weight, "main_weight")
        self.main_count = read_count(main_count, "main_count")
        self.set_teacher(teacher)
        self._check_main_weight({})
        declared = {name: self.term(name).term for name in self.all_names()}
        shares = {n: t.gradient_share for n, t in declared.items() if t.gradient_share is not None}
        measures_all = check_flag(measure_gradients, "measure_gradients")
        measured = [
            n for n, t in declared.items() if n in shares or (measures_all and not t.detach)
        ]
        self.gradients = Gradients(measured, shares) if measured or measures_all else None
        self.counting = counting.Counting()
        self.assignments = balance.Assignments()
        self.reminder = Reminder()
        self.group: ranks.Group = None
        self.ended: list[str] = []
        """The terms that are skipped, as their schedules have ended."""

    @property
    def net(self) -> nn.Module:
        return self.selection.collector.model

    @property
    def teachers(self) -> Teachers:
        return self.selection.teachers

    def set_teacher(self, teacher: Any) -> None:
        net = self._place[self._name]
        assert net is not None
        terms = {name: self.term(name) for name in self.all_names()}
        teachers = Teachers(read_teachers(teacher), net)
        self.selection: Selection = Selection(self._place, self._name, terms, teachers)
        teachers.set_eval_mode()

    def term(self, name: str) -> BoundTerm:
        term = torch_private.children(self.terms)[name]
        assert isinstance(term, BoundTerm)
        return term

    def all_names(self) -> list[str]:
        return list(torch_private.children(self.terms))

    def names(self, training: bool) -> list[str]:
        """The terms that count in this mode."""
        running = [name for name in self.all_names() if name not in self.ended]
        return [name for name in running if training or not self.term(name).term.training_only]

    def is_scheduled(self) -> bool:
        return any([self.term(name).term.schedule is not None for name in self.all_names()])

    def note_step(self, step: Tensor | None) -> None:
        """Find the terms that have ended. This reads the step, which compiled code can't."""
        terms = {name: self.term(name).term for name in self.all_names()}
        ends = {n: t.schedule.end for n, t in terms.items() if t.skip_when_ended and t.schedule}
        if step is not None and ends:
            self.ended = [n for n, end in ends.items() if end is not None and int(step) >= end]

    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.net.parameters()), torch.device("cpu"))

    def follow(self, convert: conversion.Conversion) -> None:
        """Convert what is in no `parameters()`: teachers, and the heads that are only copied."""
        templates = [head for name in self.all_names() for head in self.term(name).templates]
        for module in [*self.teachers.separate_models(), *templates]:
            conversion.follow(module, convert)

    def share_registry(self) -> None:
        """Have `reset_registry` on the student clear the teachers' too."""
        self.teachers.set_student(self.net)
        for teacher in self.teachers.separate_models():
            registry.reset_together(self.net, teacher)

    def parts_with_state(self) -> dict[str, HasState]:
        shares = self.gradients.shares if self.gradients else {}
        parts: dict[str, HasState] = {f"share:{name}": share for name, share in shares.items()}
        return parts | {f"teacher:{name}": a for name, a in self.teachers.averages().items()}

    def watched_gradients(self, names: list[str]) -> WatchedGradients | None:
        if self.gradients is None or not torch.is_grad_enabled():
            return None
        measured = [name for name in names if name in self.gradients.measured]
        meter, positions = self.gradients.meter, self.selection.own_positions(measured)
        return WatchedGradients(meter, positions, meter.route.number) if measured else None

    @torch_private.no_graph_of_its_own
    def run_pass(
        self, names: list[str], args: Args, kwargs: Kwargs, given: Given
    ) -> tuple[object, PassTensors]:
        """Call the model, and then the teachers. Returns the model's output too."""
        selection = self.selection
        taught = selection.teacher_positions(names)
        self.teachers.before_pass(torch.is_grad_enabled())
        arguments = self.teachers.keep_arguments(taught, args, kwargs)
        chosen, watched = selection.student_positions(names), self.watched_gradients(names)
        output, records, sites, matches = selection.collector(args, kwargs, chosen, False, watched)
        if not is_dynamo_compiling():
            selection.refuse_wrong_keys(names, matches)
        stop = selection.teachers_may_stop(names, sites)
        teacher_sites = self.teachers.run(taught, arguments, given, stop)
        return output, PassTensors(names, records, sites, teacher_sites)

    def _counter(self, name: str) -> Counter | None:
        if name == MAIN:
            return None if self.main_count is None else Counter(self.main_count)
        return counters.counter_of(self.term(name).term, self.term(name).loss_function())

    def evaluate(
        self,
        tensors: PassTensors,
        given: Given,
        step: Tensor | None,
        device: torch.device | None,
        *,
        is_new_batch: bool = True,
        needs_sizes: bool = False,
    ) -> Evaluated:
        """`step` is what the schedules see. If no site fired, the total is a zero on `device`."""
        paired = self.selection.pair(tensors, given)
        if not is_dynamo_compiling():
            synchronised.check_optional_heads(self.net, self.terms, paired)
        counted = self.counting.step if torch.is_grad_enabled() else None
        names = [*tensors.names, MAIN] if counted else tensors.names if needs_sizes else []
        found = {name: self._counter(name) for name in names}
        known = {name: counter for name, counter in found.items() if counter is not None}
        if counted is None:
            counts = {name: counters.count_of(name, each, given) for name, each in known.items()}
        else:
            counts = counted.count(known, given, is_new_batch)
        losses = PassLosses(
            self.selection, self.gradients, self.assignments, tensors, given, step, counted
        )
        device = tensors.records[0].tensor.device if tensors.records else device
        total: Number = 0.0
        main_weight, parts, sizes, dtensors = self.main_weight, {}, {}, {}
        from_main: Number | None = None
        main_factor: Number | None = None
        for name, each in paired.items():
            weighted = losses.weigh(self.term(name), each, known.get(name), counts.get(name))
            parts[name], sizes[name] = _as_tensor(weighted.part, device).detach(), weighted.size
            if weighted.dtensor is not None:
                dtensors[name] = weighted.dtensor
            total = total + weighted.in_total if isinstance(total, Tensor) else weighted.in_total
            if self.term(name).term.takes_from_main:
                main_weight = main_weight - weighted.from_main
                from_main = weighted.from_main + (0.0 if from_main is None else from_main)
        for name in self.all_names():
            if name in self.ended or (name in paired and self.term(name).term.optional):
                total = total + devices.moved(weighing.touching_heads(self.term(name)), device)
        self._check_main_weight(paired)
        if counted is not None and MAIN in counts:
            main_factor = counted.factor(MAIN, counts[MAIN], None, given)
            main_weight = main_weight * counting.in_dtype_of(total, main_factor)
        result = AuxLosses(_as_tensor(total, device), parts, main_weight)
        return Evaluated(result, sizes, dtensors, from_main, main_factor)

    def _check_main_weight(self, paired: Mapping[str, Paired]) -> None:
        """The weights as they are written, at the height of their schedules, must leave some."""
        taken = {}
        for name in paired or self.all_names():
            term = self.term(name).term
            if term.takes_from_main:
                taken[name] = weighing.most_taken(term, paired.get(name))
        if taken and sum(taken.values()) >= self.main_weight:
            raise AccessError(
                f"The terms {list(taken)} take their weights from the main loss and leave it none. "
                "Lower them until their sum is below main_weight, which is 1 unless you set it."
            )

    def waits_for_steps(self) -> str:
        """What stands still unless `after_optimizer_step` is called; empty if nothing does."""
        if self.gradients is not None and self.gradients.shares:
            return "gradient_share"
        if self._syncs_balance():
            return "LoadBalance(sync=True)"
        return "a teacher with ema" if self.teachers.averages() else ""

    def remind(self, schedules_wait: bool) -> None:
        """Note a training pass. Unless `schedules_wait`, the front advances them at each call."""
        waiting = self.waits_for_steps()
        if not waiting and schedules_wait and self.is_scheduled():
            waiting = "a schedule"
        if waiting:
            self.reminder.note_pass(waiting)

    def counts_passes(self) -> bool:
        """Whether evaluating one pass twice would change a result."""
        return self._syncs_balance() or self.gradients is not None or self.counting.step is not None

    def _syncs_balance(self) -> bool:
        return any([balance.is_synced(self.term(n).loss_function()) for n in self.all_names()])

    def begin_step(self, batches: Sequence[Given], group: ranks.Group) -> None:
        names = [*self.names(training=True), *[MAIN] * (self.main_count is not None)]
        self.group = group
        self.end_counting()
        self.counting.begin({n: self._counter(n) for n in names}, batches, group, self.device())

    def forget_step(self) -> None:
        """Drop what is known of a step that was cut short."""
        self.counting.step = None
        self.assignments.clear()

    def end_counting(self) -> None:
        """Raise unless the micro-batches that ran are those that `begin_step` was given."""
        running = self.names(self.net.training)
        self.counting.end([name for name in self.all_names() if name not in running])

    def after_optimizer_step(self, step: Tensor | None) -> None:
        """`step` is what the schedules saw in the step that has ended."""
        self.reminder.has_stepped = True
        self.assignments.clear()
        self.end_counting()
        for average in self.teachers.averages().values():
            average.update(self.net)
        if self.gradients is not None:
            schedules = {name: self.term(name).term.schedule for name in self.gradients.shares}
            factors = {
                name: 1.0 if schedule is None or step is None else float(schedule(step))
                for name, schedule in schedules.items()
            }
            self.gradients.end_step(factors, self.group, self.device())


def _as_tensor(number: Number, device: torch.device | None) -> Tensor:
    return number if isinstance(number, Tensor) else torch.zeros((), device=device)
