"""`RunningMeans`: what a trainer logs of the terms, averaged over batches and ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping

from accessmix.training import ranks
from accessmix.training.counters import Number
from accessmix.training.evaluator import Evaluator

_STATISTICS = ("grad_ratio", "grad_cosine", "weight")


class RunningMeans:
    def __init__(self, evaluator: Evaluator, further_keys: tuple[str, ...] = ()) -> None:
        self._evaluator = evaluator
        self._further_keys = further_keys
        self._sums: dict[str, Number] = {}
        self._sizes: dict[str, Number] = {}

    def add(self, key: str, value: Number, size: Number) -> None:
        if size:  # A micro-batch that is all padding may have the value NaN.
            self._sums[key] = self._sums.get(key, 0.0) + value * size
            self._sizes[key] = self._sizes.get(key, 0.0) + size

    def add_parts(
        self, parts: Mapping[str, Number], sizes: Mapping[str, Number], scale: float = 1.0
    ) -> None:
        for name, value in parts.items():
            self.add(f"aux/{name}", value, sizes[name] * scale)

    def add_gradients(self) -> None:
        """Call it after `after_optimizer_step`."""
        gradients = self._evaluator.gradients
        if gradients is None:
            return
        for name, stats in gradients.of_last_step.items():
            values = list(stats)
            if name in gradients.shares:
                written = self._evaluator.term(name).term.weight
                scale = sum(written) / len(written) if isinstance(written, tuple) else written
                values.append(scale * float(gradients.shares[name].factor))
            for statistic, value in zip(_STATISTICS, values, strict=False):
                if math.isfinite(value):  # A gradient scaler overflows on purpose.
                    self.add(f"aux/{name}/{statistic}", value, 1.0)

    def take(self) -> dict[str, float]:
        """The means since the last call. All ranks have to call it."""
        # Every rank sends the same keys, even if one of them has seen no batch.
        keys = list(self._further_keys)
        for name in self._evaluator.all_names():
            keys += [f"aux/{name}", *(f"aux/{name}/{each}" for each in _STATISTICS)]
        local = [table.get(key, 0.0) for key in keys for table in (self._sums, self._sizes)]
        self._sums, self._sizes = {}, {}
        sums = ranks.reduce(local, self._evaluator.group, self._evaluator.device())
        return {key: sums[2 * i] / sums[2 * i + 1] for i, key in enumerate(keys) if sums[2 * i + 1]}
