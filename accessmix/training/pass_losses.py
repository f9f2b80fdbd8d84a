"""`PassLosses`: the terms of one pass, each weighted by its settings, its share and its count."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core.compat import torch_private
from accessmix.core.compat.operators import lasting_copy
from accessmix.errors import AccessError, warn
from accessmix.losses import LoadBalance
from accessmix.training import agreement, counters, counting, devices, weighing
from accessmix.training.balance import Assignments
from accessmix.training.bound_term import BoundTerm
from accessmix.training.counters import Counter, Number
from accessmix.training.counting import Step
from accessmix.training.gates import Gates, gate_of
from accessmix.training.pairing import Paired
from accessmix.training.selection import PassTensors, Selection
from accessmix.training.shares import Gradients
from accessmix.training.term import Given
from accessmix.training.term_value import Surroundings, Value
from accessmix.training.weighing import Weights


class Weighted(NamedTuple):
    """One term in one pass."""

    part: Number
    in_total: Number
    from_main: Number
    size: Number
    """How much the part counts in a mean over batches."""
    dtensor: Tensor | None
    """One of the term's values that its loss returned as a DTensor."""


class PassLosses(NamedTuple):
    selection: Selection
    gradients: Gradients | None
    assignments: Assignments
    tensors: PassTensors
    given: Given
    step: Tensor | None
    """What the schedules see."""
    counted: Step | None
    """The optimiser step that the pass is a micro-batch of, if that was announced."""

    def weigh(
        self, bound: BoundTerm, paired: Paired, counter: Counter | None, count: Number | None
    ) -> Weighted:
        """`counter` is None if the term isn't counted. `count` is what it found in the batch."""
        name, evaluations = bound.name, paired.evaluations
        device = self._device()
        step, count = devices.moved(self.step, device), devices.moved(count, device)
        weights = as_written = weighing.weights_of(bound, paired, step)
        if self.gradients is not None and name in self.gradients.shares:
            share = self.gradients.shares[name]
            weights = Weights(
                weights.common * share.factor, weights.by_site, gate_of(share.measurements)
            )
        counted = self.counted if counter and self.counted and self.counted.counts(name) else None
        gates = [weights.gates(each.position, count) for each in evaluations]
        values = self._values(bound, paired, weights, gates, is_weighted=counted is not None)
        numbers = [devices.moved(value.tensor, device) for value in values]

        def reduced(value_of: Callable[[int], Number]) -> Number:
            return weighing.reduced(bound.term.reduction, evaluations, value_of)

        def of_site(index: int) -> float:
            return weights.of_site(evaluations[index].position)

        part = reduced(lambda i: numbers[i].detach())
        if is_dynamo_compiling() and isinstance(part, Tensor):
            # It may equal the total, and inductor 2.14 would then detach that one too.
            part = lasting_copy(part)
        by_site = reduced(lambda i: weighing.counted(numbers[i], gates[i], of_site(i)))
        actual = None
        if counter is not None and values:
            actual = counter.actual([each.value for each in evaluations[0].inputs], values[0].shape)
            actual = devices.moved(actual, device)
        if counted is not None:
            size = counted.factor(name, count, actual, self.given)
            in_total = weights.common * counting.in_dtype_of(by_site, size) * by_site
        else:
            size = 1.0 if counter is None else counters.size_in_means(count, actual, self.given)
            in_total = weights.common * by_site
        dtensors = [value.dtensor for value in values if value.dtensor is not None]
        from_main = as_written.common * reduced(of_site)
        return Weighted(part, in_total, from_main, size, dtensors[0] if dtensors else None)

    def _values(
        self,
        bound: BoundTerm,
        paired: Paired,
        weights: Weights,
        gates: list[Gates],
        is_weighted: bool,
    ) -> list[Value]:
        net, teachers = self.selection.collector.model, self.selection.teachers
        measured, loss = self._measured(bound, paired, weights), bound.loss_function()
        takes_samples = agreement.needs_samples(bound.number, teachers.number)
        values = []
        for index, evaluation in enumerate(paired.evaluations):
            site, measure, with_state = evaluation.calls.site, None, None
            if self.gradients is not None and index == measured:
                copy, call_ids = self.gradients.meter.measured_copy, self.tensors.call_ids
                measure = functools.partial(copy, bound.name, site, call_ids)
            if isinstance(loss, LoadBalance) and loss.sync:
                with_state = self.assignments.loss_at(loss, f"{bound.name}.{site}", is_weighted)
            dims: tuple[int | None, ...] = ()
            if takes_samples:
                dims = agreement.dims_taken_for_sharded(bound.number, teachers.number, site)
            around = Surroundings(
                net, teachers, gates[index], measure, with_state, takes_samples, dims
            )
            values.append(bound.value(evaluation, around))
        if takes_samples:
            subjects = [subject for value in values for subject in value.subjects]
            samples = [sample for value in values for sample in value.samples]
            agreement.check(bound.number, teachers.number, subjects, samples)
        return values

    def _device(self) -> torch.device | None:
        """Where all terms are added up: on the device of the first site to have fired."""
        return self.tensors.records[0].tensor.device if self.tensors.records else None

    def _measured(self, bound: BoundTerm, paired: Paired, weights: Weights) -> int | None:
        """The index of the evaluation whose gradient is measured: the last one to have fired."""
        name = bound.name
        if not (self.gradients and name in self.gradients.measured and torch.is_grad_enabled()):
            return None
        order = {record.site: index for index, record in enumerate(self.tensors.records)}
        last, site = None, ""
        for index, each in enumerate(paired.evaluations):
            is_later = last is None or order[each.calls.site] >= order[site]
            if is_later and weights.of_site(each.position):
                last, site = index, each.calls.site
        other = None if last is None else self.selection.trains_after(name, site, self.tensors)
        if other is None:
            return last
        message = (
            f"In the term {name!r}: its gradient can't be told from the rest, as it reaches "
            f"{site!r} through the input {other!r} too. To have it measured, detach that input."
        )
        if bound.term.gradient_share is not None:
            raise AccessError(message)
        _warn(message)
        return None


@torch_private.run_while_tracing
def _warn(message: str) -> None:
    warn(message)
