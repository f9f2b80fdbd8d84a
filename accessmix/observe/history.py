"""What a monitor has measured: bounded series for each site, and the first non-finite value."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.errors import AccessError, MissingSiteError, NonFiniteError, nearest
from accessmix.observe.statistics import ABSMAX, BUILT_IN, Point

_MOST_WAITING = 4096


class NonFinite(NamedTuple):
    site: str
    step: int
    direction: str
    """"forward" or "backward"."""


class History:
    def __init__(self, length: int, custom: Sequence[str], raises: bool) -> None:
        self.names = (*BUILT_IN, *custom)
        self._length = length
        self._raises = raises
        self._lock = threading.RLock()  # Gradients arrive on autograd's threads.
        self._waiting: list[tuple[str, bool, int, int, Tensor]] = []
        self._points: dict[tuple[str, bool], dict[int, Point]] = {}
        self._first_nonfinite: NonFinite | None = None

    def add(self, site: str, grad: bool, step: int, count: int, measurement: Tensor) -> None:
        with self._lock:
            self._waiting.append((site, grad, step, count, measurement))
        if len(self._waiting) >= _MOST_WAITING:
            self.fetch()
        if self._raises and not math.isfinite(measurement[ABSMAX]):
            raise NonFiniteError(
                f"The {'gradient' if grad else 'value'} at {site!r} holds NaN or infinity in step "
                f"{step}. Look at what comes just {'after' if grad else 'before'} that site."
            )

    def fetch(self) -> dict[tuple[str, bool], dict[int, Point]]:
        """Bring measurements to the host, with one transfer for each device."""
        with self._lock:
            waiting, self._waiting = self._waiting, []
            by_device: dict[torch.device, list[Tensor]] = {}
            for *_, measurement in waiting:
                by_device.setdefault(measurement.device, []).append(measurement)
            numbers = {device: iter(torch.stack(m).tolist()) for device, m in by_device.items()}
            for site, grad, step, count, measurement in waiting:
                point = Point(count, next(numbers[measurement.device]))
                if self._first_nonfinite is None and not math.isfinite(point.absmax):
                    self._first_nonfinite = NonFinite(site, step, "backward" if grad else "forward")
                points = self._points.setdefault((site, grad), {})
                if step in points:
                    points[step].pool(point)
                else:
                    points[step] = point
                    if len(points) > self._length:
                        del points[min(points)]
            return self._points

    def first_nonfinite(self) -> NonFinite | None:
        self.fetch()
        return self._first_nonfinite

    def sites(self, grad: bool = False) -> list[str]:
        """In the order of the forward pass, for gradients too."""
        points = self.fetch()
        return [site for site, is_grad in points if not is_grad and (site, grad) in points]

    def series(self, site: str, stat: str, grad: bool) -> dict[int, float]:
        """Step -> value, in order."""
        if stat not in self.names:
            raise AccessError(
                f"There is no statistic {stat!r}.{nearest(str(stat), self.names, most=1)} "
                f"The monitor has: {', '.join(self.names)}."
            )
        points = self.fetch()
        site = site if (site, False) in points else site.removesuffix(":output")
        if (site, False) not in points:
            raise MissingSiteError(
                f"Nothing was monitored at {site!r}.{nearest(site, self.sites())}"
            )
        if (site, grad) not in points:
            raise AccessError(
                f"No gradient was monitored at {site!r}: backward has not reached it, nothing "
                "before it requires a gradient, or the monitor has grad=False."
            )
        index = self.names.index(stat)
        return {step: point.get(index) for step, point in sorted(points[site, grad].items())}

    def at_step(self, stat: str, grad: bool, step: int | None) -> tuple[int, dict[str, float]]:
        """Site -> value, at `step` or else at the last one that was measured."""
        points = self.fetch()
        sites = self.sites(grad)
        if not sites:
            what = "gradient" if grad else "value"
            raise AccessError(f"The monitor has no {what} yet. Run a training step inside it.")
        self.series(sites[0], stat, grad)  # Refuses an unknown statistic.
        steps = {step for site in sites for step in points[site, grad]}
        step = max(steps) if step is None else step
        if step not in steps:
            raise AccessError(
                f"Step {step} was not monitored, or has left the history, which runs from step "
                f"{min(steps)} to {max(steps)}."
            )
        index = self.names.index(stat)
        return step, {s: points[s, grad][step].get(index) for s in sites if step in points[s, grad]}
