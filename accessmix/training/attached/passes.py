"""`PassScope`: sorts the sites that fire inside `aux.collect()` into the passes that count."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.core.keep import KeepOptions, KeepValue, keep
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.open_calls import NoteCalls, OpenCalls
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Route, SiteRecord, TensorRecord
from accessmix.engines import no_grad_depth, patches
from accessmix.engines.data_parallel import RefusedAtOnce
from accessmix.training.step.gradient_meter import CallIds
from accessmix.training.step.step import Step
from accessmix.training.teachers.arguments import Arguments, copy_arguments


class CallRules(NamedTuple):
    """What a trainer knows of the calls that it makes."""

    not_for_teachers: tuple[str, ...] = ()
    """The keywords that only the student understands."""
    call_comes_first: bool = False
    """Whether an argument of the model's call takes the place of the batch's key of that name."""


def _has_gradients() -> bool:
    return torch.is_grad_enabled() or here.state.in_reentrant_checkpoint


class _Kept(TensorRecord, RefusedAtOnce):
    had_gradients = False


class _Keep(KeepValue):
    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        record = _Kept(route, key)
        keep(record, tensor, self.options)
        record.had_gradients = _has_gradients()
        here.state.log.write(record)


class CallBegan(SiteRecord):
    """A call of the model has begun."""

    may_count = False
    depth = 0
    """How many `no_grad` blocks it lies in. In training, it is always 0."""
    arguments: Arguments | None = None
    """A copy for the teachers."""
    call: Arguments
    inputs: dict[str, object]
    """The arguments that have the name of something that the terms are given."""
    labels: list[str]
    """The names of those that may take the place of the batch's."""
    autocast: torch.dtype | None = None


class _CallEnded(SiteRecord):
    has_failed = False


class _ModelCalls(CallTap[SiteRecord]):
    def __init__(
        self, trains: bool, copies: bool, keys: list[str], device_type: str, rules: CallRules
    ) -> None:
        self.trains, self.copies, self.keys = trains, copies, keys
        self.device_type, self.rules = device_type, rules

    def enter(self, route: Route, call: ModuleCall) -> None:
        record = CallBegan(route, "")
        record.may_count = _has_gradients() or not self.trains
        record.depth = 0 if self.trains else no_grad_depth.depth.blocks
        inputs = call.inputs()
        record.inputs = {key: inputs[key] for key in self.keys if key in inputs}
        # A model's first tensor is often a noisy form of the batch's, which terms then restore.
        record.labels = [key for key in inputs if isinstance(inputs[key], Tensor)][1:]
        record.call = Arguments(tuple(call.args), dict(call.kwargs))
        if record.may_count and self.copies:
            left_out = self.rules.not_for_teachers
            kwargs = {key: value for key, value in call.kwargs.items() if key not in left_out}
            record.arguments = copy_arguments(call.args, kwargs)
        if self.device_type != "meta" and torch.is_autocast_enabled(self.device_type):
            record.autocast = torch.get_autocast_dtype(self.device_type)
        here.state.log.write(record)

    def leave(self, route: Route, output: object) -> None:
        here.state.log.write(_CallEnded(route, ""))

    def fail(self, route: Route, error: BaseException) -> None:
        record = _CallEnded(route, "")
        record.has_failed = True
        here.state.log.write(record)


class Pass(NamedTuple):
    records: list[TensorRecord]
    call: CallBegan | None
    """None if only parts of the model were called."""
    call_ids: CallIds


class PassScope(Scope):
    """Each pass with gradients counts; in a block without, each that would have had them."""

    def __init__(
        self, step: Step, names: list[str], rules: CallRules, on_pass: Callable[[], None]
    ) -> None:
        super().__init__(step.evaluator.net, strict=True)
        self._step, self._names, self._rules = step, names, rules
        self._open_calls = OpenCalls()
        self._on_pass: Callable[[], None] | None = on_pass
        self.trains = torch.is_grad_enabled()
        self.matches: list[Match] = []
        self.is_evaluating = False
        """The teachers' and the heads' calls may go through the model's modules too."""
        self._passes: list[Pass] = []
        self._least_depth = math.inf
        """That of the passes that have counted so far."""
        self._calls: list[CallBegan] = []
        self._in_call: list[TensorRecord] = []
        self._outside_calls: list[TensorRecord] = []

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        evaluator, names = self._step.evaluator, self._names
        selection = evaluator.selection
        selectors = selection.collector.selectors_at(selection.student_positions(names))
        self.matches = routes.add(_Keep(KeepOptions()).deliver_to(self._on_tensor), selectors)
        if (watched := self._step.watched_gradients(names)) is not None:
            routes.add(watched.tap, selection.collector.selectors_at(watched.positions))
        copies = evaluator.teachers.needs_arguments(selection.teacher_positions(names))
        keys = [key for name in names for key in selection.given_keys(name)]
        calls = _ModelCalls(self.trains, copies, keys, evaluator.device().type, self._rules)
        routes.add(calls.deliver_to(self._on_call), MODEL)
        if (towers := selection.watched_calls(names)) is not None:
            noting = NoteCalls(towers.describe).deliver_to(self._open_calls.on_record)
            routes.add(noting, selection.collector.selectors_at(towers.positions))
        if not self.trains:
            patches.NO_GRAD_DEPTH.acquire(self)
        return []

    def _finish(self) -> None:
        patches.NO_GRAD_DEPTH.release(self)
        self._on_pass = None  # That would be a cycle, which would keep the graph alive.

    def _on_tensor(self, record: TensorRecord) -> None:
        assert isinstance(record, _Kept)
        if self.is_evaluating:
            return
        record.calls = self._open_calls.calls
        if self._calls:
            if self._counts(self._calls[0]):
                self._in_call.append(record)
        elif record.had_gradients or not self.trains:
            self._outside_calls.append(record)

    def _counts(self, call: CallBegan) -> bool:
        return call.may_count and call.depth <= self._least_depth

    def _on_call(self, record: SiteRecord) -> None:
        if self.is_evaluating:
            return
        if isinstance(record, CallBegan):
            self._calls.append(record)
            return
        assert isinstance(record, _CallEnded)
        call = self._calls.pop() if self._calls else None
        if call is None or self._calls:  # The model has called itself.
            return
        records, self._in_call = self._in_call, []
        if self._counts(call) and not record.has_failed:
            if call.depth < self._least_depth:
                self._passes, self._least_depth = [], call.depth
            # An encoder that was called by itself, before the model, belongs to this pass.
            self._add_pass(self._outside_calls + records if self.trains else records, call)
            if self._on_pass is not None and self.trains:
                self._on_pass()

    def _add_pass(self, records: list[TensorRecord], call: CallBegan | None) -> None:
        gradients = self._step.gradients
        call_ids = dict(gradients.meter.call_ids_by_site) if gradients else {}
        self._passes.append(Pass(records, call, call_ids))
        self._outside_calls = []

    def take_passes(self, whole: bool) -> list[Pass]:
        """If the block is `whole`, what fired outside the model's calls is a pass too."""
        if whole:
            self._drain()
            if self._outside_calls and (self.trains or self._least_depth == math.inf):
                self._add_pass(self._outside_calls, None)
        passes, self._passes = self._passes, []
        return passes
