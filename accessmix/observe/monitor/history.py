"""What a monitor has measured: a bounded series for each site and each parameter."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from accessmix.errors import AccessError, MissingSiteError, NonFiniteError, nearest
from accessmix.observe.monitor.nonfinite import Fault, FirstFault, NonFinite, Source
from accessmix.observe.monitor.point import BUILT_IN, Numbers, Parts, Point

UPDATE_STATISTICS = ("update_rms", "update_ratio")
_MOST_WAITING = 4096
_WORDS = {"forward": "value", "backward": "gradient", "update": "update"}

Direction = Literal["forward", "backward", "update"]
Points = dict[tuple[str, bool], dict[int, Point]]
"""Points by their name, whether they are of the gradient, and their step."""


class Measurement(NamedTuple):
    """The statistics of one tensor."""

    site: str
    direction: Direction
    step: int
    elements: int
    statistics: Numbers
    """The numbers of a `Point`, or `UPDATE_STATISTICS`, or one that is finite if all is well."""
    is_parameter: bool = False
    loss_scale: Tensor | None = None
    source: Source | None = None
    call_id: int | None = None
    """The call whose earlier measurement this replaces, if it is a sum over backward passes."""


class History:
    def __init__(self, length: int, custom: Sequence[str], raises: bool) -> None:
        self.names = (*BUILT_IN, *custom)
        self.classes: dict[str, str] = {}
        """The name of the class of each site's module."""
        self.integer_sites: set[str] = set()
        """The sites that hold ids, counts or flags, whose size says nothing of a model's health."""
        self.called_again_after: dict[str, str] = {}
        """For a site with several calls in a step, the last new site before its last call."""
        self._newest = ""
        self._length = length
        self._raises = raises
        self._lock = threading.RLock()  # Gradients arrive on autograd's threads.
        self._waiting: list[Measurement] = []
        self._points: Points = {}
        self._parts: dict[str, dict[int, Parts]] = {}
        self._changed_parts: dict[tuple[str, int], Parts] = {}
        self._parameters: Points = {}
        self._updates: dict[str, dict[int, list[float]]] = {}
        self._first = FirstFault(length)
        self._refusals: dict[str, str] = {}

    def __getstate__(self) -> dict[str, object]:
        self.fetch()
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def add(self, measurement: Measurement) -> None:
        with self._lock:
            self._waiting.append(measurement)
            is_due = self._raises or len(self._waiting) >= _MOST_WAITING
            fault = self._fetch() if is_due else None
        if fault is not None and self._raises:
            site, step, direction = fault.where
            raise NonFiniteError(
                f"The {_WORDS[direction]} at {site!r} holds NaN or infinity in step {step}. "
                + fault.advice()
            )

    def fetch(self) -> Points:
        """Bring measurements to the host, and return those of the sites."""
        with self._lock:
            self._fetch()
            return self._points

    def _fetch(self) -> Fault | None:
        """File what waits, with one transfer per device. Returns the last measurement's fault."""
        waiting, self._waiting = self._waiting, []
        tensors = [each.statistics for each in waiting if isinstance(each.statistics, Tensor)]
        tensors += [each.loss_scale for each in waiting if each.loss_scale is not None]
        numbers, fault = _to_host(tensors), None
        for each in waiting:
            scale = None if each.loss_scale is None else numbers[id(each.loss_scale)][0]
            own = each.statistics
            fault = self._file(each, numbers[id(own)] if isinstance(own, Tensor) else [*own], scale)
        while self._changed_parts:
            (site, step), parts = self._changed_parts.popitem()
            if step in self._points[site, True]:
                self._points[site, True][step] = parts.pooled()
        return fault

    def _file(self, entry: Measurement, numbers: list[float], scale: float | None) -> Fault | None:
        where = NonFinite(entry.site, entry.step, entry.direction)
        is_finite, is_masked = math.isfinite(numbers[0]), False
        if entry.direction == "update":
            self._trim(updates := self._updates.setdefault(entry.site, {}), entry.step)
            updates[entry.step] = numbers
        elif len(numbers) > 1:
            point = Point(entry.elements, numbers, scale or 1.0)
            is_finite, is_masked = math.isfinite(point.absmax), point.is_masked
            table = self._parameters if entry.is_parameter else self._points
            points = table.setdefault((entry.site, entry.direction == "backward"), {})
            is_value = entry.direction == "forward" and not entry.is_parameter
            if (parts := self._parts_for(entry, points)) is not None:
                parts.put(entry.call_id, point)
                self._trim(points, entry.step)
                points[entry.step] = point  # `_fetch` pools the parts, once for all of them.
            elif entry.step in points and not entry.is_parameter:
                points[entry.step].pool(point)
                if is_value:
                    self.called_again_after[entry.site] = self._newest
            else:
                if is_value:
                    self._newest = entry.site
                self._trim(points, entry.step)
                points[entry.step] = point
        if is_finite:
            self._first.on_finite(where, entry.is_parameter, scale)
        elif is_masked and entry.direction == "forward":
            self._first.on_minus_infinity(where, entry.source)
        else:
            return self._first.on_nonfinite(where, entry.is_parameter, scale, entry.source)
        return None

    def _parts_for(self, entry: Measurement, points: dict[int, Point]) -> Parts | None:
        """The parts of a gradient that may have several backward passes in its step, or None."""
        if entry.call_id is not None and entry.step not in self._parts.setdefault(entry.site, {}):
            self._trim(self._parts[entry.site], entry.step)
            self._parts[entry.site][entry.step] = Parts(points.get(entry.step))
        if entry.site not in self._parts or entry.direction != "backward" or entry.is_parameter:
            return None
        if (parts := self._parts[entry.site].get(entry.step)) is not None:
            self._changed_parts[entry.site, entry.step] = parts
        return parts

    def _trim(self, series: dict[int, Any], new_step: int) -> None:
        while len(series) > self._length - (new_step not in series):
            del series[min(series)]

    def join_steps(self, step: int, first_kept: int) -> None:
        """Make `step` of itself and all later ones. Those before `first_kept` are dropped."""
        with self._lock:
            self._fetch()
            self._parts.clear()
            self._first.join_steps(step)
            tables: list[dict[Any, Any]] = [self._points, self._parameters, self._updates]
            for table in tables:
                for key, series in list(table.items()):
                    later = {each: series.pop(each) for each in sorted(series) if each >= step}
                    for value in [value for each, value in later.items() if each >= first_kept]:
                        if table is self._points and step in series:
                            series[step].pool(value)
                        else:  # A parameter's gradient is a sum over the passes already.
                            series[step] = value
                    if not series:
                        del table[key]

    def explain_gradient(self, site: str, reason: str) -> None:
        """Keep why a gradient can't be seen, for when the user asks for it."""
        self._refusals[site] = reason

    def drop_gradient(self, site: str, step: int) -> None:
        """Forget one step's gradient at `site`, of which only a part has arrived."""
        with self._lock:
            self._waiting = [m for m in self._waiting if m[:3] != (site, "backward", step)]
            self._parts.get(site, {}).pop(step, None)
            points = self._points.get((site, True), {})
            points.pop(step, None)
            if not points:
                self._points.pop((site, True), None)

    def first_fault(self) -> Fault | None:
        self.fetch()
        return self._first.fault

    def skipped_steps(self) -> list[int]:
        self.fetch()
        return sorted(self._first.skipped)

    def sites(self, grad: bool = False) -> list[str]:
        """The measured sites in the order of the forward pass, for gradients too."""
        points = self.fetch()
        return [site for site, is_grad in points if not is_grad and (site, grad) in points]

    def parameters(self) -> list[str]:
        """The parameters whose statistics are kept. Backward meets them last to first."""
        self.fetch()
        return [name for name, is_grad in reversed(self._parameters) if not is_grad]

    def series(self, site: str, stat: str, grad: bool) -> dict[int, float]:
        """A statistic's value by step, in order. `site` may be a parameter's name."""
        points = self.fetch()
        if (site, False) in self._parameters:
            points = self._parameters
            if stat in UPDATE_STATISTICS and stat not in self.names:
                return self._update_series(site, UPDATE_STATISTICS.index(stat))
        index = self._index(stat, BUILT_IN if points is self._parameters else self.names)
        site = site if (site, False) in points else site.removesuffix(":output")
        if (site, False) not in points:
            is_weight = site.endswith(("weight", "bias")) and not self._parameters
            advice = " For a parameter, pass parameters=True." if is_weight else ""
            known = [*self.sites(), *self.parameters()]
            raise MissingSiteError(
                f"Nothing was monitored at {site!r}.{nearest(site, known)}{advice}"
            )
        if (site, grad) not in points:
            reason = self._refusals.get(site) or (
                "backward has not reached it, nothing before it requires a gradient, or the "
                "monitor has grad=False"
            )
            raise AccessError(f"No gradient was monitored at {site!r}: {reason}.")
        return {step: point.get(index) for step, point in sorted(points[site, grad].items())}

    def _index(self, stat: str, names: Sequence[str]) -> int:
        if stat in names:
            return names.index(stat)
        if stat in UPDATE_STATISTICS:
            raise AccessError(f"Only parameters have {stat!r}. Pass parameters=True, and name one.")
        raise AccessError(
            f"There is no statistic {stat!r}.{nearest(str(stat), names, most=1)} "
            f"The monitor has: {', '.join(names)}."
        )

    def _update_series(self, name: str, index: int) -> dict[int, float]:
        if name not in self._updates:
            raise AccessError(
                f"No update of {name!r} was monitored: no torch.optim optimiser has stepped it."
            )
        return {step: numbers[index] for step, numbers in sorted(self._updates[name].items())}

    def all_series(self, stat: str, grad: bool, parameters: bool) -> dict[str, dict[int, float]]:
        """The series of each site, or of each parameter, that has one."""
        names = self.sites(grad)
        if stat in UPDATE_STATISTICS and stat not in self.names:
            names, parameters = [name for name in self.parameters() if name in self._updates], True
        elif parameters:
            names = [name for name in self.parameters() if (name, grad) in self._parameters]
        if not names:
            what = (
                "such statistic of a parameter" if parameters else "gradient" if grad else "value"
            )
            raise AccessError(
                f"The monitor has no {what} yet. Run a training step inside it"
                f"{', with parameters=True' * parameters}."
            )
        return {name: self.series(name, stat, grad) for name in names}

    def latest(self) -> dict[str, float]:
        tables = ((self.fetch(), self.names), (self._parameters, BUILT_IN))
        step = max((max(series) for series in self._points.values()), default=None)
        metrics = {
            f"{'grad_' * grad}{name}/{site}": series[step].get(index)
            for table, names in tables
            for (site, grad), series in table.items()
            if step is not None and step in series
            for index, name in enumerate(names)
        }
        for site, updates in self._updates.items():
            if step is not None and step in updates:
                pairs = zip(UPDATE_STATISTICS, updates[step], strict=True)
                metrics.update({f"{name}/{site}": value for name, value in pairs})
        return metrics


def _to_host(tensors: list[Tensor]) -> dict[int, list[float]]:
    """The numbers of each vector, by its id."""
    groups: dict[object, dict[int, Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.shape), {})[id(tensor)] = tensor
    return {
        key: numbers
        for group in groups.values()
        for key, numbers in zip(group, torch.stack(list(group.values())).tolist(), strict=True)
    }
