"""One term's part of the total: its values at all sites, weighted and reduced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.errors import AccessError
from accessmix.training import devices
from accessmix.training.terms.bound_term import BoundTerm
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.gates import Gate, Gates, gate_of
from accessmix.training.terms.pairing import Evaluation, Pairing
from accessmix.training.terms.term import Term


class Weights(NamedTuple):
    common: Number
    """The factor on the whole term."""
    by_site: tuple[float, ...] | None
    holds_back: Gate
    """A gate that keeps the term from training anything until its share has been measured."""

    def of_site(self, position: int) -> float:
        return 1.0 if self.by_site is None else self.by_site[position]

    def gates(self, evaluations: list[Evaluation], count: Number | None) -> list[Gates]:
        """Each evaluation's gates. A written `count` of 0 shuts them, as that loss may be NaN."""
        inside = gate_of(self.common if count is None else self.common * (count != 0))
        if self.holds_back is None or inside is None:
            common = Gates(inside, inside if self.holds_back is None else self.holds_back)
        else:
            common = Gates(inside, inside & self.holds_back)
        shut = None if self.by_site is None or all(self.by_site) else gate_of(0.0)
        return [common if self.of_site(e.position) else Gates(shut, shut) for e in evaluations]


def weights_of(bound: BoundTerm, paired: Pairing, step: Tensor, device: torch.device) -> Weights:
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
    if term.schedule is not None:
        common = common * term.schedule(devices.moved(step, device))
    return Weights(common, by_site, None)


def reduced(reduction: str, evaluations: list[Evaluation], values: Sequence[Number]) -> Number:
    """The mean or sum of one number for each evaluation. A site's calls are always averaged."""
    if len(values) <= 1:
        return values[0] if values else 0.0
    if reduction == "mean":
        return sum(values[1:], values[0]) / len(values)
    means = [values[i] / len(each.calls.tensors) for i, each in enumerate(evaluations)]
    return sum(means[1:], means[0])


def check_main_weight(
    terms: Mapping[str, Term], paired: Mapping[str, Pairing], main: Number
) -> None:
    """Raise if the written weights, at their schedules' height, leave the main loss none."""
    taken = {n: _most_taken(t, paired.get(n)) for n, t in terms.items() if t.takes_from_main}
    if taken and sum(taken.values()) >= main:
        raise AccessError(
            f"The terms {list(taken)} take their weights from the main loss and leave it none. "
            "Lower them until their sum is below main_weight, which is 1 unless you set it."
        )


def _most_taken(term: Term, paired: Pairing | None) -> float:
    """What a term takes from the main loss's weight. Before a pass, its sites aren't known."""
    written = term.weight if isinstance(term.weight, tuple) else (term.weight,)
    height = max(1.0, term.schedule.final) if term.schedule and term.schedule.decay else 1.0
    written = tuple([height * weight for weight in written])
    if paired is None:
        return sum(written) / len(written)
    each = [written[evaluation.position % len(written)] for evaluation in paired.evaluations]
    return float(reduced(term.reduction, paired.evaluations, each))


def unless_zero(factor: Number, value: Number) -> Number:
    """`factor * value`. A factor of 0 gives 0 even for NaN, which is a mean of nothing."""
    if not isinstance(value, Tensor):
        return factor * value
    if isinstance(factor, Tensor):
        factor = devices.moved(factor, value.device)
        return factor * torch.where(factor != 0, value, 0.0)
    return factor * (value if factor else value.nan_to_num(0.0, 0.0, 0.0))


def gated_value(value: Tensor, gates: Gates, weight: float) -> Tensor:
    """`weight * value`, or 0 if a gate is shut. If only the outer one is, it has its gradient."""
    if gates.inside is not None:
        value = torch.where(gates.inside, value, 0.0)
    if gates.outside is not gates.inside and gates.outside is not None:
        value = value - torch.where(gates.outside, 0.0, value.detach())
    return value if weight == 1 else weight * value
