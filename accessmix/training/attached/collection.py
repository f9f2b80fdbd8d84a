"""`Collection`: what `aux.collect()` returns. It evaluates the passes of one block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

from accessmix.core.log import KeptTensor
from accessmix.core.state import here
from accessmix.engines import data_parallel, sharding
from accessmix.errors import AccessError
from accessmix.torch_private import eager_only
from accessmix.training.attached.passes import CallRules, Pass, PassScope
from accessmix.training.parallel import wrappers
from accessmix.training.step import losses
from accessmix.training.step.losses import AuxLosses, Evaluated, Row
from accessmix.training.step.step import Step
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.selection import PassTensors, by_site
from accessmix.training.terms.term import Given

Context = Callable[[], contextlib.AbstractContextManager[object]]


class Setting(NamedTuple):
    """What a block needs to know of the model and the trainer."""

    step: Step
    way_to_heads: list[nn.Module]
    rules: CallRules
    precision: Context
    """The trainer's autocast, which Accelerate applies only inside the model's `forward`."""
    logs: bool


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

    def __init__(self, setting: Setting, names: list[str], given: Given) -> None:
        self._setting, self._names, self._given = setting, names, given
        self._scope: PassScope | None = None
        self._results: list[tuple[_Total, Evaluated]] = []

    @eager_only
    def __enter__(self) -> Self:
        if self._scope is not None:
            raise AccessError("This block has been used. Call aux.collect() again for each batch.")
        self._scope = PassScope(self._setting.step, self._names, self._setting.rules, self._on_pass)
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
        if kind is not None:
            self._scope.__exit__(kind, error, traceback)
            self._scope.take_passes(whole=True)  # A pass that has failed gives no losses.
            return
        with contextlib.ExitStack() as stack:
            stack.push(self._scope)  # It closes the scope, whether or not a term raises.
            self._evaluate(whole=True)

    def _on_pass(self) -> None:
        # A data-parallel wrapper decides at the end of its call which parameters backward will
        # reach. With none, the terms wait, as the pass may lie inside a checkpoint.
        if data_parallel.inside_wrapper_call():
            self._evaluate(whole=False)

    def _evaluate(self, whole: bool) -> None:
        scope = self._scope
        if scope is None:
            raise AccessError("Use it as a block: with aux.collect(...) as losses: model(x)")
        for each in scope.take_passes(whole):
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
            inputs = each.call.inputs
            first = each.call.labels if self._setting.rules.call_comes_first else []
            given = {**inputs, **given, **{key: inputs[key] for key in first if key in inputs}}
        chosen = selection.student_positions(names)
        sites = selection.collector.group(each.records, scope.matches, chosen)
        selection.refuse_wrong_keys(names, scope.matches)
        teacher_sites = evaluator.teachers.run(
            selection.teacher_positions(names),
            None if each.call is None else each.call.arguments,
            given,
            selection.teachers_may_stop(names, sites),
        )
        tensors = PassTensors(
            names, each.records, sites, teacher_sites, by_site(each.records), each.call_ids
        )
        call = None if each.call is None else each.call.call

        def evaluate() -> None:
            number = len(self._results)
            evaluated = losses.evaluate(
                step, tensors, given, call, evaluator.device(), number, self._setting.logs
            )
            self._results.append((_Total(evaluated.losses.total), evaluated))
            here.state.log.write(self._results[-1][0])

        sharding.with_parameters_of(self._setting.way_to_heads, evaluate)

    @eager_only
    def has_passes(self) -> bool:
        """Whether any pass has counted."""
        self._evaluate(whole=True)
        return bool(self._results)

    def _read(self) -> list[tuple[_Total, Evaluated]]:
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
        results = self._read()
        return {n: _mean([each.losses.parts[n] for _, each in results]) for n in self._names}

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
