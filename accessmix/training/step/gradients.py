"""How a term's gradient compares with all the rest, and the weights that follow from shares.

A term reads a copy of its site. The gradient at the copy is the term's, and the gradient at the
model's own tensor is that plus the rest. Only a term's last site is measured: at an earlier one,
the rest would hold the term's own gradient from the later ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.gradients import hooking
from accessmix.core.gradients.tap import GradientRecord, GradientTap
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.state import here
from accessmix.core.taps import WHOLE, Route
from accessmix.engines.execution_mode import ORDINARY
from accessmix.engines.tensors import whole
from accessmix.errors import AccessError, warn
from accessmix.losses.maths import widen
from accessmix.training import devices
from accessmix.training.parallel import ranks

_PASSES_KEPT = 256
"""How many measurements may wait for their backward passes."""
_SEPARATE_PASSES = (
    "the term and the other losses had separate backward passes. Call backward once, on their sum"
)

CallIds = Mapping[str, int]
"""The id of each site's last firing."""


class HasMeasurements(Protocol):
    measurements: Tensor


class Products(NamedTuple):
    """Sums over the site, which add up over micro-batches and ranks."""

    term_squared: float
    rest_squared: float
    term_times_rest: float

    @property
    def ratio(self) -> float:
        if not self.rest_squared:
            return math.inf if self.term_squared else math.nan
        return math.sqrt(self.term_squared / self.rest_squared)

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.term_squared) * math.sqrt(self.rest_squared)
        return self.term_times_rest / lengths if lengths else math.nan


class _Measurement(GradientRecord):
    """The record that a term has read a site. Its copy's gradient comes with this `call_id`."""

    def __init__(
        self, route: Route, call_id: Tensor, term: str, site: str, call_ids: CallIds | None
    ) -> None:
        super().__init__(route, "", call_id)
        self.term, self.measured_site, self.call_ids = term, site, call_ids
        self.gradient: Tensor | None = None


class GradientMeter(GradientTap):
    """The one tap of all passes that sees gradients at the terms' sites and at their copies."""

    pausable = False

    def __init__(self, shares: Mapping[str, HasMeasurements]) -> None:
        super().__init__()
        self._shares = shares
        self.log, self.mode = here.state.log, ORDINARY
        self.route = Route(self, nn.Identity(), "", OUTPUT, WHOLE)
        """The route from all copies, and from the sites in traced code."""
        self.prepare([self.route])
        self.deliver_to(self._on_record)
        self.call_ids_by_site: dict[str, int] = {}
        self.last: dict[str, Tensor] = {}
        self.in_step: dict[str, Tensor] = {}
        self.refusals: dict[str, str] = {}
        self._has_new_pass = False
        self._at_copies: dict[int, _Measurement] = {}
        self._at_sites: dict[int, list[_Measurement]] = {}
        self._refused_calls: dict[int, str] = {}

    def holds_back(self, term: str) -> bool:
        """Whether the term's gradient stops at its copy, and so is no part of the sum."""
        return term in self._shares and not self._shares[term].measurements

    def prepare(self, routes: list[Route]) -> None:
        super().prepare(routes)
        self.first_node = torch_private.next_node_number()

    def measured_copy(self, term: str, site: str, call_ids: CallIds | None, of: Tensor) -> Tensor:
        """A measured copy of `of`. `call_ids` are its pass's, or None if that is the latest."""
        if not of.requires_grad:
            return of
        call_id = self.call_ids.get()
        self.call_ids.set(call_id + 1)
        here.state.log.write(_Measurement(self.route, call_id, term, site, call_ids))
        return hooking.hook_site(self.route, "", call_id, of.clone(), "own", [], [])

    def _on_record(self, record: GradientRecord) -> None:
        if not isinstance(record, _Measurement):
            self.call_ids_by_site[record.site] = record.call_id
            if record.refusal:
                self.on_refusal(record.route, record.key, record.call_id, record.refusal)
            return
        call_ids = self.call_ids_by_site if record.call_ids is None else record.call_ids
        at_site = call_ids[record.measured_site]
        self._has_new_pass = True
        self._at_copies[record.call_id] = record
        self._at_sites.setdefault(at_site, []).append(record)
        if at_site in self._refused_calls:
            self.refusals[record.term] = self._refused_calls[at_site]
        for waiting in (self._at_copies, self._at_sites, self._refused_calls):
            while len(waiting) > _PASSES_KEPT:
                del waiting[next(iter(waiting))]

    def on_refusal(self, route: Route, key: str, call_id: int, refusal: str) -> None:
        self._refused_calls[call_id] = refusal
        for measurement in self._at_sites.get(call_id, []):
            self.refusals[measurement.term] = refusal

    def on_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> None:
        if call_id in self._at_copies:
            # Autograd adds the rest to this tensor in place, so it is copied.
            self._at_copies[call_id].gradient = gradient.detach().clone()
        for measurement in self._at_sites.get(call_id, []):
            own, measurement.gradient = measurement.gradient, None
            if own is None:
                self.refusals[measurement.term] = _SEPARATE_PASSES
            elif call_id not in self._refused_calls:
                self._add(measurement.term, widen(whole(own)), widen(whole(gradient.detach())))

    def _add(self, term: str, own: Tensor, both: Tensor) -> None:
        own = own.reshape(-1)
        rest = both.reshape(-1) if self.holds_back(term) else both.reshape(-1) - own
        # On the CPU, `dot` loses digits on a large tensor, and `sum` doesn't.
        products = torch.stack([(own * own).sum(), (rest * rest).sum(), (own * rest).sum()])
        if self._has_new_pass:  # Several passes may share one backward, and then add up.
            self.last, self._has_new_pass = {}, False
        self.last[term] = products + self.last.get(term, 0.0)
        self.in_step[term] = products + self.in_step.get(term, 0.0)

    def check(self) -> None:
        refusals, self.refusals = self.refusals, {}
        for term, refusal in refusals.items():
            self.last.pop(term, None)
            raise AccessError(f"The gradient of the term {term!r} can't be measured: {refusal}.")


# A share's weight is smoothed on a logarithmic scale, by Holt's method.
_RATE = 0.25
"""How far a share's weight moves toward the weight that the last step called for."""
_TREND_RATE = 0.03
"""How fast the trend adapts. Without it, the weight would lag behind a ratio that drifts, as early
in training."""
_LARGEST_ERROR = 0.5
"""The most that one step's error counts toward the trend, so that a spike starts none."""
_SEARCH_STEP, _MOST_TRIES = 64.0, 6


class GradientStats(NamedTuple):
    """A term's weighted gradient beside all other gradient, at the term's last site."""

    ratio: float
    """The norm of the term's gradient over that of the rest."""
    cosine: float
    """The cosine between the two: 1 if they agree, and -1 if they pull against each other."""


class Share:
    """The factor that gives a term its `gradient_share`, in tensors, as compiled code reads it."""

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
        """Move the factor by one step's `products`, in which the schedule gave `scheduled`."""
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
        """Try another first weight, as in half precision one may put the gradient out of range.

        No scaler sees that, as the gradient is held back from the parameters.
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


class TermGradients:
    def __init__(self, measured: list[str], shares: Mapping[str, float]) -> None:
        self.measured = measured
        self.shares = {name: Share(name, share) for name, share in shares.items()}
        self.meter = GradientMeter(self.shares)
        self.of_last_step: dict[str, GradientStats] = {}
        """The last step's statistics, over all of its micro-batches and ranks."""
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
        """The statistics of this rank's micro-batches so far; after the step, of all replicas."""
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
