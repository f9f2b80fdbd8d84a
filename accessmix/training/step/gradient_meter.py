"""How a term's gradient compares with all other gradient, from the one ordinary backward pass.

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
from accessmix.errors import AccessError
from accessmix.losses.maths import widen

_PASSES_KEPT = 256
"""So many measurements may wait for their backward passes."""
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
    """A term has read a site. The gradient at its copy will come with this `call_id`."""

    def __init__(
        self, route: Route, call_id: Tensor, term: str, site: str, call_ids: CallIds | None
    ) -> None:
        super().__init__(route, "", call_id)
        self.term, self.measured_site, self.call_ids = term, site, call_ids
        self.gradient: Tensor | None = None


class GradientMeter(GradientTap):
    """One tap for all passes. It stands on the terms' sites, and on the copies that they read."""

    pausable = False

    def __init__(self, shares: Mapping[str, HasMeasurements]) -> None:
        super().__init__()
        self._shares = shares
        self.log, self.mode = here.state.log, ORDINARY
        self.route = Route(self, nn.Identity(), "", OUTPUT, WHOLE)
        """It leads from all copies, and from the sites in traced code."""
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
        """`call_ids` are those of the term's pass; None if no other pass has come since."""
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
