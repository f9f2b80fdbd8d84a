"""`Gradients`: the statistics of the terms' gradients, and the weights that follow from shares."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.errors import AccessError, warn
from accessmix.training import devices
from accessmix.training.parallel import ranks
from accessmix.training.step.gradient_meter import GradientMeter, Products

# A share's weight is smoothed on a logarithmic scale, by Holt's method.
_RATE = 0.25
"""How far it moves toward the weight that the last step called for."""
_TREND_RATE = 0.03
"""Without a trend, the weight would lag behind a ratio that drifts, as early in training."""
_LARGEST_ERROR = 0.5
"""One step's error counts toward the trend up to this much, so that a spike starts none."""
_SEARCH_STEP, _MOST_TRIES = 64.0, 6


class GradientStats(NamedTuple):
    """A term's weighted gradient beside all other gradient, at the term's last site."""

    ratio: float
    """Of their norms."""
    cosine: float
    """1 if they agree, and -1 if they pull against each other."""


class Share:
    """The factor that gives a term its `gradient_share`. Compiled code reads it, so as tensors."""

    def __init__(self, name: str, share: float) -> None:
        self.name, self.share = name, share
        self._tries = 0
        with torch.inference_mode(False):
            self.factor, self.trend, self.measurements = (
                torch.tensor(first, dtype=dtype, device="cpu")
                for first, dtype in ((1, torch.float32), (0, torch.float32), (0, torch.int64))
            )

    def _set(self, factor: float, trend: float, measurements: int) -> None:
        self.factor.fill_(factor)
        self.trend.fill_(trend)
        self.measurements.fill_(measurements)

    def adjust(self, products: Products, scheduled: float) -> None:
        """`products` are those of one step, in which the schedule's factor was `scheduled`."""
        # A step tells nothing if it overflowed under a gradient scaler, or if the term was idle.
        if not (0 < products.rest_squared < math.inf and scheduled):
            return
        if not 0 < products.ratio < math.inf:
            if not self.measurements:
                self._search(overflowed=products.term_squared != 0)
            return
        # Each step's ratio is free of the scaler's scale, where a running mean of norms is not.
        error = math.log(self.share * abs(scheduled) / products.ratio)
        count, trend = int(self.measurements) + 1, float(self.trend)
        if count > 1:  # The first error is only that of the loss's unit.
            trend += _TREND_RATE * max(-_LARGEST_ERROR, min(error, _LARGEST_ERROR))
        change = math.exp(max(_RATE, 1 / count) * error + trend)
        self._set(float(self.factor) * change, trend, count)

    def _search(self, overflowed: bool) -> None:
        """In half precision, the first weight may put the gradient out of range. No scaler sees
        that, as the gradient is held back from the parameters.
        """
        self._tries += 1
        if self._tries < _MOST_TRIES:
            self._set(float(self.factor) * (1 / _SEARCH_STEP if overflowed else _SEARCH_STEP), 0, 0)
        elif self._tries == _MOST_TRIES:
            self._set(1.0, 0.0, 0)
            warn(
                f"The term {self.name!r} has trained nothing yet: its gradient_share waits for a "
                f"measurement, but its gradient is {'not finite' if overflowed else '0'}. If its "
                "head starts at zero, initialise that otherwise, or give the term a weight."
            )

    def state(self) -> dict[str, Tensor]:
        return {"factor": self.factor, "trend": self.trend, "measurements": self.measurements}

    def load(self, state: dict[str, Tensor]) -> None:
        self._set(float(state["factor"]), float(state["trend"]), int(state["measurements"]))


class Gradients:
    def __init__(self, measured: list[str], shares: Mapping[str, float]) -> None:
        self.measured = measured
        self.shares = {name: Share(name, share) for name, share in shares.items()}
        self.meter = GradientMeter(self.shares)
        self.of_last_step: dict[str, GradientStats] = {}
        """Over all of its micro-batches and ranks."""
        self._last: dict[str, GradientStats] = {}

    def _stats(self, name: str, products: Products) -> GradientStats:
        is_held_back = self.meter.holds_back(name)
        return GradientStats(0.0 if is_held_back else products.ratio, products.cosine)

    def stats(self) -> dict[str, GradientStats]:
        self.meter.check()
        last, self.meter.last = self.meter.last, {}
        self._last.update({n: self._stats(n, Products(*each.tolist())) for n, each in last.items()})
        return {name: self._last[name] for name in self.measured if name in self._last}

    def stats_of_step(self) -> dict[str, GradientStats]:
        """Over this rank's micro-batches so far; once the step has ended, over its replicas too."""
        self.meter.check()
        so_far = {n: Products(*each.tolist()) for n, each in self.meter.in_step.items()}
        return {n: self._stats(n, each) for n, each in so_far.items()} or dict(self.of_last_step)

    def end_step(self, scheduled: Mapping[str, float], group: ranks.Group) -> None:
        in_step, self.meter.in_step = self.meter.in_step, {}
        local = [in_step[n][i] if n in in_step else 0.0 for n in self.measured for i in range(3)]
        sums = [
            sum(each)
            for each in zip(*ranks.gather_objects(devices.read(local), group), strict=True)
        ]
        self.stats()
        self.of_last_step = {}
        for index, name in enumerate(self.measured):
            products = Products(*sums[3 * index : 3 * index + 3])
            if any(products):
                self.of_last_step[name] = self._stats(name, products)
            if name in self.shares:
                if products.term_squared > 0 and products.rest_squared == 0:
                    raise AccessError(
                        f"The term {name!r} has a gradient_share, but no other gradient reaches "
                        "its last site, so there is nothing to take a share of. Give it a weight."
                    )
                self.shares[name].adjust(products, scheduled[name])
