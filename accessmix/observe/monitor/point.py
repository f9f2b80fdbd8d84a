"""A tensor's statistics as plain numbers, which can be pooled over the calls of a step."""

from __future__ import annotations

import copy
import math

from torch import Tensor

Numbers = Tensor | tuple[float, ...]
"""A measurement: a vector that is still on its device, or numbers that the CPU has already."""

BUILT_IN = ("rms", "norm", "mean", "std", "absmax", "zeros")
MEASURED = 7
"""How many numbers a measurement has before the custom statistics, which `Point` reads in order."""

FEWEST_DEAD_UNITS = 0.45
"""The least share of silent units that is a sign of a fault. Less may be measured as 0."""


class Point:
    """The statistics of all that one site saw in one step."""

    __slots__ = (
        *("absmax", "calls", "count", "custom", "deviations", "is_masked", "loss_scale"),
        *("mean", "silent", "size", "zeros"),
    )

    def __init__(self, count: int, measurement: list[float], loss_scale: float = 1.0) -> None:
        self.count = count
        self.calls = 1
        self.mean, spread, self.absmax, self.zeros = measurement[:4]
        self.deviations = spread * spread * count
        self.size = measurement[4]
        """The mean absolute value. A transformer's few huge values sway it less than the rms."""
        self.silent = measurement[5]
        """The share of units that are 0 in every row."""
        self.is_masked = bool(measurement[6])
        """Whether the only extreme values are negative, as those of an attention mask are."""
        self.custom = measurement[MEASURED:]
        self.loss_scale = loss_scale
        """The factor that a gradient scaler has put into a gradient."""

    @property
    def rms(self) -> float:
        return self.get(0)

    @property
    def norm(self) -> float:
        return self.get(1)

    def pool(self, other: Point) -> None:
        """Add `other` as if the tensors were one. Custom statistics are averaged over calls."""
        if other.count and (
            not self.count or math.isnan(self.silent) or other.silent < self.silent
        ):
            self.silent = other.silent
        self.is_masked |= other.is_masked
        count = self.count + other.count
        share = other.count / max(count, 1)
        shift = other.mean - self.mean
        self.deviations += other.deviations + shift * shift * self.count * share
        self.mean = self.mean + shift * share if math.isfinite(shift) else self.mean + other.mean
        self.size += (other.size - self.size) * share
        self.zeros += (other.zeros - self.zeros) * share
        self.absmax = other.absmax if math.isnan(other.absmax) else max(self.absmax, other.absmax)
        self.count = count
        self.calls += 1
        pairs = zip(self.custom, other.custom, strict=True)
        self.custom = [old + (new - old) / self.calls for old, new in pairs]

    def get(self, index: int) -> float:
        """A statistic, by its place in `BUILT_IN` and then among the custom ones."""
        if index >= len(BUILT_IN):
            return self.custom[index - len(BUILT_IN)]
        squares = self.deviations + self.count * self.mean * self.mean
        squares = math.inf if self.absmax == math.inf else squares
        return (
            math.sqrt(squares / max(self.count, 1)),
            math.sqrt(squares),
            self.mean,
            math.sqrt(self.deviations / max(self.count - 1, 1)),
            self.absmax,
            self.zeros,
        )[index]


class Parts:
    """The calls of one site in one step, while a further backward pass may replace some of them."""

    def __init__(self, settled: Point | None) -> None:
        self._settled = settled
        self._by_call: dict[int, Point] = {}

    def put(self, call_id: int | None, point: Point) -> None:
        if call_id is not None:
            self._by_call[call_id] = point
        elif self._settled is None:
            self._settled = point
        else:
            self._settled.pool(point)

    def pooled(self) -> Point:
        first, *others = filter(None, (self._settled, *self._by_call.values()))
        first = copy.copy(first)
        for other in others:
            first.pool(other)
        return first
