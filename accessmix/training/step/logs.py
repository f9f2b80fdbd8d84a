"""`RunningMeans`: what a trainer logs of the terms, averaged over batches and ranks."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from accessmix.errors import AccessError
from accessmix.training import devices
from accessmix.training.parallel import ranks
from accessmix.training.step import weighing
from accessmix.training.step.forecast import Key
from accessmix.training.step.losses import Row
from accessmix.training.step.step import Step
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.metrics import MetricTotals

Sums = dict[Key, tuple[float, float]]
"""For each call of each site: its values times their sizes, and those sizes."""
_STATISTICS = ("grad_ratio", "grad_cosine", "weight")


class RunningMeans:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._sums: dict[Key, tuple[Number, Number]] = {}
        self.metrics: MetricTotals = {}
        self._prefix = "aux/"

    def add(self, key: str, value: Number, size: Number) -> None:
        self._add((key, "", ""), value, size)

    def _add(self, key: Key, value: Number, size: Number) -> None:
        total, sizes = self._sums.get(key, (0.0, 0.0))
        # A micro-batch that is all padding has the size 0, and may have the value NaN.
        self._sums[key] = (total + weighing.unless_zero(size, value), sizes + size)

    def add_rows(self, rows: Iterable[Row], scale: float = 1.0, prefix: str = "aux/") -> None:
        self._prefix = prefix
        for (head, site, call), value, size in rows:
            name, _, suffix = head.partition(".")
            is_sum = self._step.evaluator.term(name).term.reduction == "sum"
            logged = f"{prefix}{name}/{suffix}" if suffix else prefix + name
            # The sites of a sum are added up, and all else is averaged.
            key = (logged, site, call) if is_sum else (logged, "", site + call)
            self._add(key, value, size * scale)

    def add_step(self) -> None:
        """Add a step's routers' loads and gradient statistics, once it has ended."""
        for term in map(self._step.evaluator.term, self._step.names(True)):
            if term.criterion.moves_bias and math.isfinite(term.loss_function().overload):
                self.add(f"aux/{term.name}/overload", term.loss_function().overload, 1.0)
        gradients = self._step.gradients
        if gradients is None:
            return
        for name, stats in gradients.of_last_step.items():
            values = list(stats)
            if name in gradients.shares:
                written = self._step.evaluator.term(name).term.weight
                scale = sum(written) / len(written) if isinstance(written, tuple) else written
                values.append(scale * float(gradients.shares[name].factor))
            for statistic, value in zip(_STATISTICS, values, strict=False):
                if math.isfinite(value):  # A gradient scaler overflows on purpose.
                    self.add(f"aux/{name}/{statistic}", value, 1.0)

    def take_sums(self) -> Sums:
        """Hand over this rank's sums since the last call."""
        for key in sorted(self.metrics):
            value = _computed(key, self.metrics.pop(key), self._step.group)
            self.add(self._prefix + key, value, 1.0)
        sums, self._sums = self._sums, {}
        numbers = iter(devices.read([number for pair in sums.values() for number in pair]))
        return {key: (next(numbers), next(numbers)) for key in sums}

    def take(self) -> dict[str, float]:
        """The means since the last call. All ranks have to call it."""
        return means_of(ranks.gather_objects(self.take_sums(), self._step.group))


def _computed(key: str, metric: Any, group: ranks.Group) -> Tensor:
    """The value of a metric of torchmetrics, over all ranks of `group`."""
    if group is ranks.ALONE:
        metric.distributed_available_fn = lambda: False
    elif group is not None:
        metric.process_group = group
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise AccessError(f"The metric {key!r} can't be logged, as it computes no single number.")
    return value.reshape(())


def means_of(replicas: Iterable[Mapping[Key, tuple[float, float]]]) -> dict[str, float]:
    sums: Sums = {}
    for key, (total, size) in [item for each in replicas for item in each.items()]:
        before = sums.get(key, (0.0, 0.0))
        sums[key] = (before[0] + total, before[1] + size)
    by_site = collections.defaultdict(list)
    for (name, site, _), (total, size) in sums.items():
        if size:
            by_site[name, site].append(total / size)
    means: dict[str, float] = {}
    for (name, _), values in by_site.items():
        means[name] = means.get(name, 0.0) + sum(values) / len(values)
    return means
