"""`Gradients`: what a capture with `grad=True` has as its `.grad`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from accessmix.capture.counting import CountsCalls
from accessmix.capture.recording import ModelRecording, cut_back, describe
from accessmix.capture.reducing import FieldRecord, Layouts, Reducer
from accessmix.core.fields import Field
from accessmix.core.gradients.tap import GradientRecord, GradientTap
from accessmix.core.keep import KeepOptions
from accessmix.core.log import Log
from accessmix.core.taps import Route, SiteRecord
from accessmix.engines.tensors import shape_of
from accessmix.errors import AccessError

_NO_GRADIENT_YET = (
    "backward has not run yet, the loss doesn't depend on this tensor, or autograd.grad was asked "
    "only for tensors after it"
)
_REDUCED_TWICE = (
    "backward reached it twice, and a sum of reduced gradients is not the reduced sum. "
    "Leave out reduce, or open one capture for each backward pass"
)

GradientKey = tuple[Route, str, int]
"""A route, a key and a call's id."""


class Gradients(ModelRecording):
    """The gradient at each site of a capture, read as its values are."""

    def __init__(self, model: nn.Module, options: KeepOptions, reducer: Reducer) -> None:
        self._model = model
        self._options = options._replace(copy=True)
        self._reducer = reducer
        self._log: Log | None = None
        self._clear()

    def _clear(self) -> None:
        self._records: dict[str, list[GradientRecord]] = {}
        self._gradients: dict[GradientKey, list[FieldRecord]] = {}
        self._arrivals: dict[GradientKey, int] = {}
        self._refusals: dict[GradientKey, str] = {}
        self._layouts = Layouts()
        self._field_by_name: dict[str, Field] = {}

    def _cut_back(self, lengths: Mapping[str, int]) -> None:
        """Drop the calls beyond these lengths, with their gradients. Their ids will be reused."""
        for record in cut_back(self._records, lengths):
            for table in (self._gradients, self._arrivals, self._refusals):
                table.pop((record.route, record.key, record.call_id), None)

    def _sites(self) -> Mapping[str, Sequence[SiteRecord]]:
        if self._log is not None:
            self._log.drain()
        if not self._field_by_name:
            return self._records
        # Which fields a site has is known only once a gradient has arrived there.
        return {
            name: records
            for site, records in self._records.items()
            for name in [f.name_at(site) for f in self._layouts.by_site.get(site, ())] or [site]
        }

    def _fields(self) -> Mapping[str, Field]:
        return self._field_by_name

    def _add_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> None:
        new = self._reducer.records(route, key, gradient, self._options)
        self._layouts.check(new[0])
        self._field_by_name.update({each.name: each.field for each in new if each.field})
        self._arrivals.setdefault((route, key, call_id), len(self._arrivals))
        old = self._gradients.setdefault((route, key, call_id), new)
        if old is not new and self._reducer.function_at(route, key) is not None:
            self._refusals[route, key, call_id] = _REDUCED_TWICE
        elif old is not new:
            old[0].tensor = old[0].read("") + new[0].read("")

    def _calls_of(self, name: str) -> list[GradientRecord]:
        field = self._field_by_name.get(name)
        return self._records[name if field is None else field.site_of(name)]

    def _kept(self, name: str, record: GradientRecord) -> FieldRecord | None:
        arrived = self._gradients.get((record.route, record.key, record.call_id), [])
        return next((each for each in arrived if each.name == name), None)

    def _read(self, site: str, call: int) -> Tensor:
        calls = self._calls_of(site)
        record = calls[call]
        refusal = record.refusal or self._refusals.get((record.route, record.key, record.call_id))
        if (kept := self._kept(site, record)) and not refusal:
            return kept.read(site)
        which = f" in call {call}" if len(calls) > 1 else ""
        raise AccessError(
            f"There is no gradient at {site!r}{which}: {refusal or _NO_GRADIENT_YET}."
        )

    def _turn(self, name: str, call: int) -> tuple[int, ...]:
        """A key that sorts in the order of the backward pass. What has not arrived comes last."""
        record = self._calls_of(name)[call]
        key = (record.route, record.key, record.call_id)
        return (self._arrivals.get(key, len(self._arrivals)),)

    def _summary(self, site: str) -> str:
        kept = self._kept(site, self._calls_of(site)[0])
        return describe(shape_of(kept.tensor), kept.tensor.dtype) if kept else "not arrived"


class KeepGradient(CountsCalls, GradientTap):
    unfreezes = True
    keeps_graph = True

    def __init__(self, gradients: Gradients) -> None:
        super().__init__()
        self._gradients = weakref.ref(gradients)  # The reason is that given at `Tap.deliver_to`.
        self._reducer = gradients._reducer

    def prepare(self, routes: list[Route]) -> None:
        super().prepare(routes)
        self._reducer.prepare(routes)

    def on_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> None:
        if (gradients := self._gradients()) is not None:
            gradients._add_gradient(route, key, call_id, gradient)

    def on_refusal(self, route: Route, key: str, call_id: int, refusal: str) -> None:
        if (gradients := self._gradients()) is not None:
            gradients._refusals[route, key, call_id] = refusal
