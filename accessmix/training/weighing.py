"""One term's part of the total: its values at all sites, weighted and reduced."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.core.compat import data_parallel, zero
from accessmix.errors import AccessError
from accessmix.training import devices
from accessmix.training.bound_term import BoundTerm
from accessmix.training.counters import Number
from accessmix.training.gates import Gate, Gates, gate_of
from accessmix.training.pairing import Evaluation, Paired
from accessmix.training.term import Term


class Weights(NamedTuple):
    common: Number
    """The factor on the whole term."""
    by_site: tuple[float, ...] | None
    holds_back: Gate
    """It is false while the term's share has not been measured, when it must train nothing."""

    def of_site(self, position: int) -> float:
        return 1.0 if self.by_site is None else self.by_site[position]

    def gates(self, position: int, count: Number | None) -> Gates:
        weight = self.common * self.of_site(position)
        inside = gate_of(weight if count is None else weight * (count != 0))
        if self.holds_back is None or inside is None:
            return Gates(inside, inside if self.holds_back is None else self.holds_back)
        return Gates(inside, inside & self.holds_back)


def weights_of(bound: BoundTerm, paired: Paired, step: Tensor | None) -> Weights:
    """The weights as the user has set them, at this step of the schedule."""
    term = bound.term
    weight = term.weight if bound.weight_as_tensor is None else bound.weight_as_tensor
    by_site = weight if isinstance(weight, tuple) else None
    if by_site is not None and len(by_site) != len(paired.sites):
        raise AccessError(
            f"In the term {bound.name!r}: weight lists {len(by_site)} numbers for the sites "
            f"{[each.site for each in paired.sites]}. Give one for each. If some may not fire, "
            "set optional."
        )
    common: Number = 1.0 if isinstance(weight, tuple) else weight
    if term.schedule is not None and step is not None:
        common = common * term.schedule(step)
    return Weights(common, by_site, None)


def reduced(
    reduction: str, evaluations: list[Evaluation], value_of: Callable[[int], Number]
) -> Number:
    """Of the numbers for each evaluation, by its index. A site's calls are always averaged."""
    values = [value_of(index) for index in range(len(evaluations))]
    if len(values) <= 1:
        return values[0] if values else 0.0
    if reduction == "mean":
        return sum(values[1:], values[0]) / len(values)
    means = [values[i] / len(each.calls.tensors) for i, each in enumerate(evaluations)]
    return sum(means[1:], means[0])


def most_taken(term: Term, paired: Paired | None) -> float:
    """What a term takes from the main loss's weight. Before a pass, its sites aren't known."""
    written = term.weight if isinstance(term.weight, tuple) else (term.weight,)
    height = max(1.0, term.schedule.final) if term.schedule and term.schedule.decay else 1.0
    written = tuple([height * weight for weight in written])
    if paired is None:
        return sum(written) / len(written)
    each = [written[evaluation.position % len(written)] for evaluation in paired.evaluations]
    return float(reduced(term.reduction, paired.evaluations, lambda index: each[index]))


def counted(value: Tensor, gates: Gates, weight: float) -> Tensor:
    """`weight * value`, or 0 if a gate is shut. If only the outer one is, it has its gradient."""
    if gates.inside is not None:
        value = torch.where(gates.inside, value, 0.0)
    if gates.outside is not gates.inside and gates.outside is not None:
        value = value - torch.where(gates.outside, 0.0, value.detach())
    return value if weight == 1 else weight * value


def touching_heads(bound: BoundTerm) -> Number:
    """A zero that depends on the term's parameters.

    A head that is idle on one rank still has to get a gradient there, or the other ranks would wait
    for it.
    """
    if not (torch.is_grad_enabled() and data_parallel.is_distributed()):
        return 0.0
    trained = [p for p in bound.parameters() if p.requires_grad and type(p) is torch.nn.Parameter]
    # ZeRO-3 takes a gradient only while it has gathered the parameter, and its ranks idle together.
    zeros = [p.flatten()[:0].sum() for p in trained if not zero.is_partitioned(p)]
    return sum(devices.moved(zeros, devices.device_of(zeros)), 0.0)
