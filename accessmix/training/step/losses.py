"""The losses of one pass: each term's values, weighted by its settings, share and counts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.engines.graphs import lasting, unless_traced
from accessmix.engines.tensors import is_on_mesh, replicated
from accessmix.errors import AccessError, warn
from accessmix.losses.maths import checked
from accessmix.training import devices
from accessmix.training.parallel import meshes, wrappers
from accessmix.training.step import weighing
from accessmix.training.step.forecast import Key, Tally, key_of
from accessmix.training.step.step import Step
from accessmix.training.step.totals import ROWS, PassTallies
from accessmix.training.step.weighing import Weights
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms import criteria, metrics
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.gates import Gates, gate_of
from accessmix.training.terms.masking import WRONG_MASK
from accessmix.training.terms.metrics import MetricTotals
from accessmix.training.terms.pairing import Pairing
from accessmix.training.terms.selection import PassTensors
from accessmix.training.terms.term import Batch
from accessmix.training.terms.value import Value

Row = tuple[Key, Number, Number]
"""One entry for the logs: a key, a value, and how much it counts in a mean over batches.

The key starts with the term's name, a dot, and any name of a part, a site or a metric.
"""
ALL_SITES = "*"


class AuxLosses(NamedTuple):
    """The auxiliary losses of one call."""

    total: Tensor
    """The weighted sum of the terms, with its graph."""
    parts: dict[str, Tensor]
    """Each term's value, unweighted and detached. Its loss's parts and its metrics follow a `/`."""
    main_weight: float | Tensor
    """The weight that the main loss is meant to have."""

    def combine(self, main_loss: Tensor) -> Tensor:
        """The loss to train on: `main_weight * main_loss + total`."""
        # The model may end on another device than its terms.
        weight = devices.moved(self.main_weight, devices.device_of(main_loss))
        main = (
            weight * main_loss if is_on_mesh(main_loss) else weighing.unless_zero(weight, main_loss)
        )
        return meshes.sum_of(main_loss, self.total, lambda total: main + total)


AuxLosses.__module__ = "accessmix"  # A pickle then names it by a path that stays.


class PassLosses(NamedTuple):
    losses: AuxLosses
    rows: list[Row]
    by_mesh: dict[str, Tensor]
    """For each term whose loss lay on a mesh, a tensor on that mesh. All of `losses` is plain."""
    from_main: Number | None = None
    """What the terms have taken from the main loss's weight, if any does."""
    main_factor: Number | None = None
    """What the main loss's weight was then multiplied by, if the main loss is counted."""

    def on_their_meshes(self) -> AuxLosses:
        """`losses`, replicated on the mesh wherever a term's loss lay on one."""
        if not self.by_mesh:
            return self.losses
        total, parts, main_weight = self.losses
        parts = parts | {n: replicated(parts[n], like=each) for n, each in self.by_mesh.items()}
        first = next(iter(self.by_mesh.values()))
        return AuxLosses(replicated(total, like=first), parts, main_weight)


class _Term(NamedTuple):
    """One term in one pass."""

    paired: Pairing
    as_written: Weights
    weights: Weights
    gates: list[Gates]
    values: list[Value]


def evaluate(
    step: Step,
    tensors: PassTensors,
    given: Batch,
    call: Arguments | None,
    device: torch.device,
    number: int = 0,
    totals: MetricTotals | None = None,
) -> PassLosses:
    """The losses of pass `number` of a micro-batch. `device` serves if no site fired.

    A logger gives its `totals`, and gets rows.
    """
    evaluator, trains, logs = step.evaluator, torch.is_grad_enabled(), totals is not None
    paired = evaluator.pair(tensors, given)
    wrappers.check_optional_heads(evaluator.net, evaluator.terms, paired, step.number)
    device = tensors.records[0].tensor.device if tensors.records else device
    is_announced, sizes = trains and step.totals is not None, {}
    if is_announced or (logs and not trains):
        # A loss that counts for itself is logged by that count.
        names = [n for n in paired if trains or _averaging(step, n) != criteria.COUNTED]
        sizes = step.sizes(names, given, call, number == 0, device)
    terms = {n: _values(step, n, paired[n], tensors, given, sizes.get(n), device) for n in paired}
    parts = [_part(step, n, term, i) for n, term in terms.items() for i in range(len(term.values))]
    flags = [t.to(device) for term in terms.values() for value in term.values for t in value.wrong]
    wrong = torch.stack(flags).any() if flags else None
    total: Number = 0.0
    factors, main_factor = None, None
    if is_announced:
        factors = step.factors(PassTallies(number, given, call, parts, wrong), device)
        main_factor = None if step.main_count is None else factors[-1]
    elif wrong is not None:
        total = checked(torch.zeros((), device=device), wrong, WRONG_MASK)

    rows: list[Row] = []
    values, by_mesh, start = {}, {}, 0
    from_main: Number | None = None
    for name, term in terms.items():
        own = parts[start : start + len(term.values)]
        numbers = [devices.moved(value.tensor, device) for value in term.values]
        scales = [_factor(factors, start + i, own[i].count, numbers[i]) for i in range(len(own))]
        start += len(own)
        of_site = [term.weights.of_site(each.position) for each in term.paired.evaluations]
        reduced = functools.partial(
            weighing.reduced, evaluator.term(name).term.reduction, term.paired.evaluations
        )
        gated_values = [
            weighing.gated_value(numbers[i], term.gates[i], of_site[i]) for i in range(len(own))
        ]
        weighted = term.weights.common * reduced(
            [_times(scales[i], gated_values[i]) for i in range(len(own))]
        )
        total = total + weighted if isinstance(total, Tensor) else weighted
        by_key = {"": [each.detach() for each in numbers], **_parts_of_loss(term.values, device)}
        for key, detached in by_key.items():
            # It may equal the total, and inductor 2.14 would then detach both.
            values[f"{name}/{key}" if key else name] = lasting(
                _as_tensor(reduced(detached), device)
            )
            if logs and trains:
                shares = [weighing.unless_zero(scales[i], detached[i]) for i in range(len(own))]
                rows.append(((f"{name}.{key}", ALL_SITES, ""), reduced(shares), 1.0))
            elif logs:
                counts = [_size(step, each, sizes) for each in own]
                rows += [
                    ((f"{name}.{key}", *own[i].key[1:]), detached[i], counts[i])
                    for i in range(len(own))
                ]
        if logs and (len(term.paired.sites) > 1 or evaluator.term(name).is_portion):
            counts = [1.0 if trains else _size(step, each, sizes) for each in own]
            rows += _rows_by_site(name, term.paired, by_key[""], scales if trains else None, counts)
        if evaluator.term(name).term.metrics:
            for key, (mean, count) in _metrics(step, name, term.values, totals, device).items():
                values[f"{name}/{key}"] = mean
                rows += [((f"{name}.{key}", "", ""), mean, count)] * logs
        for value in [each for each in term.values if each.on_mesh is not None][:1]:
            by_mesh[name] = value.on_mesh
        if evaluator.term(name).term.takes_from_main:
            from_main = term.as_written.common * reduced(of_site) + (
                0.0 if from_main is None else from_main
            )
    for name in evaluator.all_names():
        bound = evaluator.term(name)
        if name in step.ended or bound.is_only_a_head() or (name in paired and bound.term.optional):
            total = total + devices.moved(wrappers.touching_heads(bound), device)
    weighing.check_main_weight(
        {n: evaluator.term(n).term for n in paired}, paired, step.main_weight
    )
    main_weight = step.main_weight if from_main is None else step.main_weight - from_main
    main_weight = main_weight if main_factor is None else main_weight * main_factor
    total = _as_tensor(total, device)
    if trains:
        unless_traced(step.watch_backward, total)
    losses = AuxLosses(total, values, main_weight)
    return PassLosses(losses, rows, by_mesh, from_main, main_factor)  # type: ignore[arg-type]


def _parts_of_loss(values: list[Value], device: torch.device) -> dict[str, list[Tensor]]:
    """For each key of a loss's dict, a number for each evaluation."""
    parts = [each.parts or {} for each in values]
    keys = {key: None for each in parts for key in each}
    zero = torch.zeros((), device=device) if keys else None
    return {key: [devices.moved(each.get(key, zero), device) for each in parts] for key in keys}  # type: ignore[misc]


def _rows_by_site(
    name: str,
    paired: Pairing,
    values: list[Tensor],
    scales: list[Number] | None,
    counts: list[Number],
) -> list[Row]:
    return [
        (
            (f"{name}.{each.calls.site}", "", f"{each.call}"),
            values[index] if scales is None else weighing.unless_zero(scales[index], values[index]),
            counts[index],
        )
        for index, each in enumerate(paired.evaluations)
    ]


def _metrics(
    step: Step, name: str, values: list[Value], totals: MetricTotals | None, device: torch.device
) -> dict[str, tuple[Tensor, Number]]:
    """Each metric's mean over all that the term has counted in this pass, and that count."""
    functions = metrics.in_use(name, step.evaluator.term(name).term.metrics, totals)
    found = [each.measure(functions) for each in values if each.measure is not None]
    follows_masks = step.evaluator.term(name).criterion.follows_masks
    counts = [devices.moved(each.count, device) if follows_masks else 1.0 for each in values]
    count = torch.as_tensor(sum(counts), device=device)
    sums = {
        key: sum([each[key].to(device) * counts[i] for i, each in enumerate(found)])
        for key in (found[0] if found else ())
    }
    return {key: (total / (count + (count == 0)), count) for key, total in sums.items()}


def _averaging(step: Step, name: str) -> str:
    return step.evaluator.term(name).criterion.averaging


def _values(
    step: Step,
    name: str,
    paired: Pairing,
    tensors: PassTensors,
    given: Batch,
    written_count: Number | None,
    device: torch.device,
) -> _Term:
    bound, gradients = step.evaluator.term(name), step.gradients
    weights = as_written = weighing.weights_of(bound, paired, step.count, device)
    if gradients is not None and name in gradients.shares:
        share = gradients.shares[name]
        weights = Weights(
            weights.common * share.factor, weights.by_site, gate_of(share.measurements)
        )
    gates = weights.gates(paired.evaluations, devices.moved(written_count, device))
    measures: dict[int, Callable[[Tensor], Tensor]] = {}
    if (
        gradients is not None
        and (last := _measured(step, name, paired, weights, tensors)) is not None
    ):
        site = paired.evaluations[last].calls.source
        measures[last] = functools.partial(
            gradients.meter.measured_copy, name, site, tensors.call_ids
        )
    in_step = None
    # Ranks may evaluate different numbers of batches, so there none can wait for another.
    if bound.syncs_balance() and torch.is_grad_enabled():
        in_step = functools.partial(step.assignments_so_far, bound.loss_function())
    values = step.evaluator.values(name, paired.evaluations, given, gates, measures, in_step)
    return _Term(paired, as_written, weights, gates, values)


def _part(step: Step, name: str, term: _Term, index: int) -> Tally:
    evaluation, value = term.paired.evaluations[index], term.values[index]
    shape = tuple(evaluation.tensor.shape) if _averaging(step, name) == criteria.EXAMPLES else ()
    return Tally(key_of(name, evaluation), value.count, shape, value.basis)


def _factor(factors: list[Number] | None, index: int, count: Number, like: Tensor) -> Number:
    if factors is None:
        return 1.0
    constant, slope = factors[2 * index], factors[2 * index + 1]
    if not isinstance(slope, Tensor) and not slope:
        return devices.moved(constant, like.device)
    count = count.to(like.device, like.dtype) if isinstance(count, Tensor) else count
    return slope * count + constant if isinstance(constant, Tensor) else slope * count


def _times(factor: Number, value: Tensor) -> Tensor:
    return value if not isinstance(factor, Tensor) and factor == 1 else factor * value


def _size(step: Step, part: Tally, sizes: dict[str, Number]) -> Number:
    name, averaging = part.key[0], _averaging(step, part.key[0])
    if averaging in (criteria.COUNTED, criteria.SUM):
        return part.count if averaging == criteria.COUNTED else 1.0
    return sizes[name] if name in sizes else sizes[ROWS]


def _as_tensor(number: Number, device: torch.device) -> Tensor:
    return number if isinstance(number, Tensor) else torch.zeros((), device=device)


def _measured(
    step: Step, name: str, paired: Pairing, weights: Weights, tensors: PassTensors
) -> int | None:
    """The index of the evaluation whose gradient is measured: the last one to have fired."""
    if not (step.gradients and name in step.gradients.measured and torch.is_grad_enabled()):
        return None
    order = {record.site: index for index, record in enumerate(tensors.records)}
    last, site = None, ""
    for index, each in enumerate(paired.evaluations):
        is_later = last is None or order[each.calls.source] >= order[site]
        if is_later and weights.of_site(each.position):
            last, site = index, each.calls.source
    other = None if last is None else step.evaluator.selection.trains_after(name, site, tensors)
    if other is None:
        return last
    message = (
        f"In the term {name!r}: its gradient can't be told from the rest, as it reaches "
        f"{site!r} through the input {other!r} too. To have it measured, detach that input."
    )
    if step.evaluator.term(name).term.gradient_share is not None:
        raise AccessError(message)
    _warn(message)
    return None


@torch_private.run_while_tracing
def _warn(message: str) -> None:
    warn(message)
