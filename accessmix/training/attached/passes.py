"""One `aux.collect()` block: `PassScope` finds its passes, and `Collection` evaluates them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from accessmix.core.keep import KeepOptions, KeepValue, keep
from accessmix.core.log import KeptTensor
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.open_calls import NoteCalls, OpenCalls
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope
from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Route, SiteRecord, TensorRecord
from accessmix.engines import data_parallel, no_grad_depth, patches, sharding
from accessmix.engines.data_parallel import AttachedRecord
from accessmix.errors import AccessError
from accessmix.torch_private import eager_only
from accessmix.training.attached import rehearsal
from accessmix.training.parallel import wrappers
from accessmix.training.step import losses
from accessmix.training.step.gradients import CallIds
from accessmix.training.step.losses import AuxLosses, PassLosses, Row
from accessmix.training.step.step import GIVE_FIRST, Step
from accessmix.training.teachers.arguments import Arguments, copy_arguments
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.metrics import MetricTotals
from accessmix.training.terms.selection import PassTensors, by_site
from accessmix.training.terms.term import LABELS, Batch


def _has_gradients() -> bool:
    return torch.is_grad_enabled() or here.state.in_reentrant_checkpoint


class _PassRecord(TensorRecord, AttachedRecord):
    had_gradients = False


class _KeepForPass(KeepValue):
    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        record = _PassRecord(route, key)
        keep(record, tensor, self.options)
        record.had_gradients = _has_gradients()
        here.state.log.write(record)


class CallStart(SiteRecord):
    """The record that a call of the model has begun."""

    may_count = False
    depth = 0
    """How many `no_grad` blocks the call lies in. In training, it is always 0."""
    arguments: Arguments | None = None
    """A copy of the call's arguments, for the teachers."""
    call: Arguments
    inputs: dict[str, object]
    """The arguments that have the name of something that the terms are given."""
    labels: list[str]
    """The names of the arguments that may take the place of the batch's."""
    autocast: torch.dtype | None = None
    has_tensors = True


class _CallEnd(SiteRecord):
    has_failed = False
    outputs: Sequence[Tensor] = ()


class _ModelCalls(CallTap[SiteRecord]):
    def __init__(
        self,
        trains: bool,
        copies: bool,
        keys: list[str],
        device_type: str,
        left_out: tuple[str, ...],
        keeps_outputs: bool = False,
    ) -> None:
        self.keeps_outputs = keeps_outputs
        self.is_in_own_call = False
        """In eager code, whether the model is running on tensors that it was called with."""
        self.trains, self.copies, self.keys = trains, copies, keys
        self.device_type, self.left_out = device_type, left_out

    def enter(self, route: Route, call: ModuleCall) -> None:
        record = self.describe(route, call)
        self._note_own_call(record.has_tensors)
        here.state.log.write(record)

    def _note_own_call(self, is_in_own_call: bool) -> None:
        if not is_dynamo_compiling():
            self.is_in_own_call = is_in_own_call

    def describe(self, route: Route, call: ModuleCall) -> CallStart:
        record = CallStart(route, "")
        record.may_count = _has_gradients() or not self.trains
        record.depth = 0 if self.trains else no_grad_depth.depth.blocks
        inputs = call.inputs()
        record.has_tensors = rehearsal.has_tensors(inputs)
        record.inputs = {key: inputs[key] for key in self.keys if key in inputs}
        record.labels = rehearsal.later_tensors(inputs)
        record.call = Arguments(tuple(call.args), dict(call.kwargs))
        if record.may_count and self.copies:
            kwargs = {key: value for key, value in call.kwargs.items() if key not in self.left_out}
            record.arguments = copy_arguments(call.args, kwargs)
        if self.device_type != "meta" and torch.is_autocast_enabled(self.device_type):
            record.autocast = torch.get_autocast_dtype(self.device_type)
        return record

    def leave(self, route: Route, output: object) -> None:
        record = _CallEnd(route, "")
        if self.keeps_outputs:
            record.outputs = nested.tensors(output)
        self._note_own_call(False)
        here.state.log.write(record)

    def fail(self, route: Route, error: BaseException) -> None:
        record = _CallEnd(route, "")
        record.has_failed = True
        self._note_own_call(False)
        here.state.log.write(record)


class _BackboneCalls(CallTap[CallStart]):
    """A tap on the calls that stand in for the model's; see `rehearsal.stand_in`."""

    def __init__(self, of_model: _ModelCalls) -> None:
        self._of_model = of_model

    def enter(self, route: Route, call: ModuleCall) -> None:
        if not (is_dynamo_compiling() or self._of_model.is_in_own_call):
            here.state.log.write(self._of_model.describe(route, call))


class Pass(NamedTuple):
    records: list[TensorRecord]
    call: CallStart | None
    """The start of the model's call; None if only parts of the model were called."""
    call_ids: CallIds
    given: Batch
    """What `give` had been handed by the end of the pass."""
    nodes: Sequence[Node]
    """The ends of the pass's graph, if a later loss has to be traced back to it."""


class PassScope(Scope):
    """Sorts what fires in a block into passes.

    Each pass with gradients counts; in a block without, each that would have had them.
    """

    def __init__(
        self, setting: BlockContext, names: list[str], on_pass: Callable[[], None]
    ) -> None:
        super().__init__(setting.step.evaluator.net, strict=True)
        self._step, self._names, self._setting = setting.step, names, setting
        self._open_calls = OpenCalls()
        self._on_pass: Callable[[], None] | None = on_pass
        self.trains = torch.is_grad_enabled()
        self.matches: list[Match] = []
        self.is_evaluating = False
        """Whether teachers or heads are running, which may call the model's modules too."""
        self._passes: list[Pass] = []
        self._least_depth = math.inf
        """The `no_grad` depth of the passes that have counted so far."""
        self._calls: list[CallStart] = []
        self._backbone_calls: list[CallStart] = []
        self._in_call: list[TensorRecord] = []
        self._outside_calls: list[TensorRecord] = []

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        evaluator, names = self._step.evaluator, self._names
        selection = evaluator.selection
        selectors = selection.collector.selectors_at(selection.student_positions(names))
        self.matches = routes.add(
            _KeepForPass(KeepOptions()).deliver_to(self._on_tensor), selectors
        )
        if (watched := self._step.watched_gradients(names)) is not None:
            routes.add(watched.tap, selection.collector.selectors_at(watched.positions))
        copies = evaluator.teachers.needs_arguments(selection.teacher_positions(names))
        keys = [key for name in names for key in selection.given_keys(name)]
        if self._setting.labels_of is not None:  # A decoder's labels are its mask too.
            keys += [rehearsal.DECODER_IDS, *["input_ids"] * (LABELS in keys)]
        device, left_out = evaluator.device().type, evaluator.not_for_teachers
        calls = _ModelCalls(self.trains, copies, keys, device, left_out, self._setting.is_piecewise)
        routes.add(calls.deliver_to(self._on_call), MODEL)
        if stand_ins := self._setting.stand_in.backbone:
            routes.add(_BackboneCalls(calls).deliver_to(self._on_backbone_call), stand_ins)
        if (towers := selection.watched_calls(names)) is not None:
            noting = NoteCalls(towers.describe).deliver_to(self._open_calls.on_record)
            routes.add(noting, selection.collector.selectors_at(towers.positions))
        if not self.trains:
            patches.NO_GRAD_DEPTH.acquire(self)
        return []

    def abandon(self) -> None:
        """Close the scope, and don't ask whether its sites have fired."""
        self._close(strict=False)

    def _finish(self) -> None:
        patches.NO_GRAD_DEPTH.release(self)
        self._on_pass = None  # That would be a cycle, which would keep the graph alive.

    def _on_tensor(self, record: TensorRecord) -> None:
        assert isinstance(record, _PassRecord)
        if self.is_evaluating:
            return
        self._step.evaluator.selection.logit_sites.refuse_late_edits()
        record.calls = self._open_calls.calls
        if self._calls:
            if self._counts(self._calls[0]):
                self._in_call.append(record)
        elif record.had_gradients or not self.trains:
            self._outside_calls.append(record)

    def _counts(self, call: CallStart) -> bool:
        return call.may_count and call.depth <= self._least_depth

    def _on_backbone_call(self, record: CallStart) -> None:
        if not self.is_evaluating and record.may_count:
            self._backbone_calls.append(record)

    def _on_call(self, record: SiteRecord) -> None:
        if self.is_evaluating:
            return
        if isinstance(record, CallStart):
            self._calls.append(record)
            return
        assert isinstance(record, _CallEnd)
        call = self._calls.pop() if self._calls else None
        if call is None or self._calls:  # The model has called itself.
            return
        records, self._in_call = self._in_call, []
        # A loss may call such a model again for the result that it has cached.
        is_cached = not (records or call.has_tensors) and bool(self._setting.stand_in.inner_models)
        if self._counts(call) and not (record.has_failed or is_cached):
            if call.depth < self._least_depth:
                self._passes, self._least_depth = [], call.depth
            # An encoder that was called by itself, before the model, belongs to this pass.
            records = self._outside_calls + records if self.trains else records
            self._add_pass(records, call, record.outputs)
            if self._on_pass is not None and self.trains:
                self._on_pass()

    def _add_pass(
        self, records: list[TensorRecord], call: CallStart | None, outputs: Sequence[Tensor] = ()
    ) -> None:
        least = min([each.depth for each in self._backbone_calls], default=0)
        stand_ins = [each for each in self._backbone_calls if each.depth == least]
        nodes = [each.grad_fn for each in outputs]
        if call is None and self._setting.is_piecewise:  # A record holds a copy of its site.
            copies = [each.tensor.grad_fn for each in records if each.tensor.grad_fn is not None]
            nodes = [node for each in copies for node, _ in each.next_functions]
        if len(stand_ins) == 1 and (call is None or not call.has_tensors):
            call = stand_ins[0]
        gradients = self._step.gradients
        call_ids = dict(gradients.meter.call_ids_by_site) if gradients else {}
        given, ends = self._step.given, [each for each in nodes if each is not None]
        self._passes.append(Pass(records, call, call_ids, given, ends))
        self._outside_calls, self._backbone_calls = [], []

    def take_passes(self, whole: bool, behind: Tensor | None = None) -> list[Pass]:
        """Hand over the new passes, or only those that the loss `behind` was computed from.

        In a `whole` block, what fired outside calls is a pass too.
        """
        if whole:
            self._drain()
            if self._outside_calls and (self.trains or self._least_depth == math.inf):
                self._add_pass(self._outside_calls, None)
        graph = set[Node]() if behind is None else _graph_of(behind)
        # A frozen model's pass has no graph, so its heads may join any loss.
        is_taken = [
            not (behind is not None and p.nodes and graph.isdisjoint(p.nodes)) for p in self._passes
        ]
        passes = list(itertools.compress(self._passes, is_taken))
        self._passes = [each for i, each in enumerate(self._passes) if not is_taken[i]]
        return passes


def _graph_of(loss: Tensor) -> set[Node]:
    found, waiting = set[Node](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found


Context = Callable[[], contextlib.AbstractContextManager[object]]


class BlockContext(NamedTuple):
    """What a block needs to know of the model and the trainer."""

    step: Step
    way_to_heads: list[nn.Module]
    call_comes_first: bool
    precision: Context
    """The trainer's autocast, which Accelerate applies only inside the model's `forward`."""
    logs: MetricTotals | None
    stand_in: rehearsal.StandIn
    labels_of: rehearsal.LabelsOf | None
    is_piecewise: bool
    """Whether each of several losses takes its own passes out of the block, with `take`."""


class _Total(KeptTensor):
    """A pass's total, as a record, so that a data-parallel wrapper takes it for an output."""

    keeps_graph = True
    site = "the auxiliary losses"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def deliver(self, log: object, is_repeat: bool) -> None:
        pass


class Collection:
    """The auxiliary losses of the model's passes in a `with` block, averaged over the passes."""

    def __init__(self, setting: BlockContext, names: list[str], given: Batch) -> None:
        self._setting, self._names, self._given = setting, names, given
        self._scope: PassScope | None = None
        self._results: list[tuple[_Total, PassLosses]] = []

    @eager_only
    def __enter__(self) -> Self:
        if self._scope is not None:
            raise AccessError("This block has been used. Call aux.collect() again for each batch.")
        self._scope = PassScope(self._setting, self._names, self._on_pass)
        self._scope.open()
        return self

    @eager_only
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._scope is not None
        with contextlib.ExitStack() as stack:
            stack.callback(self._setting.step.with_given, {})  # It was for this block alone.
            if kind is not None or self._setting.is_piecewise:
                # A pass that has failed, or that no loss was computed from, gives no losses.
                self._scope.abandon()
                self._scope.take_passes(whole=True)
                return
            stack.push(self._scope)  # It closes the scope, whether or not a term raises.
            self._evaluate(whole=True)
            step = self._setting.step
            if self._results and step.given is not step.last_taken:
                raise AccessError(f"give was called in the block, but {GIVE_FIRST}")

    def _on_pass(self) -> None:
        # A data-parallel wrapper decides at the end of its call which parameters backward will
        # reach. With none, the terms wait, as the pass may lie inside a checkpoint.
        if data_parallel.inside_wrapper_call() and not self._setting.is_piecewise:
            self._evaluate(whole=False)

    def _evaluate(self, whole: bool) -> None:
        scope = self._scope
        if scope is None:
            raise AccessError("Use it as a block: with aux.collect(...) as losses: model(x)")
        passes = scope.take_passes(whole)
        if len(passes) == 1 and not self._results:  # Only that pass can be meant by a late `give`.
            passes = [passes[0]._replace(given=self._setting.step.given)]
        self._evaluate_passes(scope, passes)

    @eager_only
    def take(self, loss: Tensor, before: Callable[[], None]) -> bool:
        """Evaluate the passes that `loss` comes from, in the place of those taken earlier.

        Returns whether there are any. If so, `before` is called first.
        """
        assert self._scope is not None
        passes, self._results = self._scope.take_passes(whole=True, behind=loss), []
        if passes:
            before()
        self._evaluate_passes(self._scope, passes)
        return bool(passes)

    def discard(self, loss: Tensor) -> None:
        """Forget the passes that `take` would evaluate."""
        assert self._scope is not None
        self._scope.take_passes(whole=True, behind=loss)

    def _evaluate_passes(self, scope: PassScope, passes: list[Pass]) -> None:
        for each in passes:
            self._setting.step.last_taken = each.given
            try:
                scope.is_evaluating = True
                with torch.set_grad_enabled(scope.trains), self._precision_of(each):
                    self._evaluate_pass(scope, each)
            finally:
                here.state.log.drain()
                scope.is_evaluating = False

    @contextlib.contextmanager
    def _precision_of(self, each: Pass) -> Iterator[None]:
        dtype = None if each.call is None else each.call.autocast
        device = self._setting.step.evaluator.device().type
        with self._setting.precision() if dtype is None else torch.autocast(device, dtype):
            yield

    def _evaluate_pass(self, scope: PassScope, each: Pass) -> None:
        step, names, given = self._setting.step, self._names, self._given
        evaluator, selection = step.evaluator, step.evaluator.selection
        wrappers.check_running_wrappers(evaluator.net, evaluator.terms)
        if each.call is not None:
            first = each.call.labels if self._setting.call_comes_first else []
            given = rehearsal.merged(given, each.call.inputs, first, self._setting.labels_of)
        given = {**given, **each.given} if each.given else given
        chosen = selection.student_positions(names)
        sites = selection.collector.group(each.records, scope.matches, chosen)
        selection.refuse_wrong_keys(names, scope.matches)
        arguments = None if each.call is None else each.call.arguments
        teacher_sites = evaluator.teachers.run(
            selection.teacher_positions(names),
            arguments,
            given,
            selection.teachers_may_stop(names, sites),
        )
        views = selection.run_views(names, arguments, given)
        tensors = PassTensors(
            names, each.records, sites, teacher_sites, by_site(each.records), each.call_ids, views
        )
        call = None if each.call is None else each.call.call

        def evaluate_with_heads() -> None:
            number = 0 if step.totals and step.totals.calls else len(self._results)
            evaluated = losses.evaluate(
                step, tensors, given, call, evaluator.device(), number, self._setting.logs
            )
            self._results.append((_Total(evaluated.losses.total), evaluated))
            here.state.log.write(self._results[-1][0])

        sharding.with_parameters_of(self._setting.way_to_heads, evaluate_with_heads)

    @eager_only
    def has_passes(self) -> bool:
        """Whether any pass has counted."""
        if not self._setting.is_piecewise:
            self._evaluate(whole=True)
        return bool(self._results)

    def number_of_passes(self) -> int:
        return len(self._results)

    def _read(self) -> list[tuple[_Total, PassLosses]]:
        if not self.has_passes():
            raise AccessError(
                "There are no auxiliary losses, as no pass of the model ran inside the block. "
                "Call it there as model(x), on this thread. A pass without gradients counts only "
                "if the block itself is under no_grad. Attach after PEFT has wrapped the model."
            )
        return self._results

    @property
    def total(self) -> Tensor:
        """The weighted sum of the terms, with its graph."""
        return _mean([total.tensor for total, _ in self._read()])

    @property
    def parts(self) -> dict[str, Tensor]:
        """Each term's value, unweighted and detached."""
        parts = [each.losses.parts for _, each in self._read()]
        keys = {key: None for each in parts for key in each}
        return {key: _mean([each[key] for each in parts if key in each]) for key in keys}

    @property
    def main_weight(self) -> float | Tensor:
        """The weight that the main loss is meant to have."""
        return _mean([each.losses.main_weight for _, each in self._read()])

    def combine(self, main_loss: Tensor) -> Tensor:
        """The loss to train on: `main_weight * main_loss + total`."""
        return AuxLosses(self.total, {}, self.main_weight).combine(main_loss)

    def rows(self) -> list[Row]:
        """What a trainer logs. Each of several passes counts for its part."""
        results = self._read()
        return [
            (key, value, size / len(results))
            for _, each in results
            for key, value, size in each.rows
        ]


def _mean(values: list[Number]) -> Tensor:
    return values[0] if len(values) == 1 else sum(values) / len(values)  # type: ignore[return-value]
