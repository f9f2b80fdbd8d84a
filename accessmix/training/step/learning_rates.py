"""The groups of an optimiser for the terms that have a learning rate of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from accessmix.errors import AccessError
from accessmix.training.terms.evaluator import Evaluator

_RATES = ("max_lr", "initial_lr", "lr", "min_lr")
"""The keys of a group that scale with its learning rate. The first that it has is its peak."""
_RATE_LISTS = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")


def rates_of(evaluator: Evaluator) -> dict[int, float]:
    """The written learning rate of each parameter that has one, by its id."""
    terms = [evaluator.term(name) for name in evaluator.all_names()]
    return {id(p): t.term.lr for t in terms if t.term.lr is not None for p in t.parameters()}


def param_groups(evaluator: Evaluator) -> list[dict[str, Any]]:
    rates, groups = rates_of(evaluator), dict[float | None, list[nn.Parameter]]({None: []})
    parameters = {id(p): p for m in (evaluator.net, evaluator.terms) for p in m.parameters()}
    for key, parameter in parameters.items():
        if parameter.requires_grad:
            groups.setdefault(rates.get(key), []).append(parameter)
    return [{"params": own} | ({"lr": rate} if rate else {}) for rate, own in groups.items() if own]


def _peak(group: dict[str, Any]) -> float:
    return next((float(group[key]) for key in _RATES if group.get(key) is not None), 0.0)


def split_groups(optimizer: Optimizer, schedulers: Iterable[Any], evaluator: Evaluator) -> None:
    """Move the heads into groups of their own rates, which `schedulers` then scale as before."""
    rates = rates_of(evaluator)
    for index, group in enumerate(list(optimizer.param_groups)):
        own, peak = [rates.get(id(each)) for each in group["params"]], _peak(group)
        lists: dict[str, list[Any]] = {
            key: list(group[key]) for key in ("params", "param_names") if key in group
        }
        if len(set(own)) == 1 and own[0] == peak:
            continue
        for rate in dict.fromkeys([None, *own]):
            taken = {
                k: [x for x, r in zip(v, own, strict=True) if r == rate] for k, v in lists.items()
            }
            if rate is None:
                group.update(taken)
                continue
            if not peak:
                raise AccessError("A term's lr needs an optimiser whose learning rate isn't 0.")
            scaled = {key: group[key] * (rate / peak) for key in _RATES if key in group}
            for scheduler in schedulers:
                _add_group(scheduler, len(optimizer.param_groups), index, rate / peak)
            optimizer.param_groups.append({**group, **taken, **scaled})


def _add_group(scheduler: Any, groups: int, like: int, factor: float) -> None:
    """Extend each of a scheduler's lists that has an entry for each group."""
    for name, value in vars(scheduler).items():
        if name == "_schedulers":
            for each in value:
                _add_group(each, groups, like, factor)
        elif isinstance(value, list) and len(value) == groups and name != "_milestones":
            entry = value[like] * factor if name in _RATE_LISTS else value[like]
            vars(scheduler)[name] = [*value, entry]


def check(optimizer: Optimizer, evaluator: Evaluator) -> None:
    """Refuse an optimiser that would train a head at the rate of other parameters."""
    rates = rates_of(evaluator)
    for group in optimizer.param_groups if rates else ():
        own = {rates.get(id(each)) for each in group["params"]}
        if len(own) > 1 and own - {None, _peak(group)}:
            raise AccessError(
                "A term has an lr of its own, but the optimiser has its head in one group with "
                "other parameters. Build the optimiser from aux.param_groups()."
            )
