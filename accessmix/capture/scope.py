"""`capture`: keep the values, and the gradients, at sites."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from accessmix.capture.counting import (
    TOO_FEW_CALLS,
    Calls,
    ChosenCalls,
    CountPerGenerate,
    check_countable,
    counted_apart,
    note_call_number,
    read_calls,
)
from accessmix.capture.gradients import Gradients, KeepGradient
from accessmix.capture.recording import ModelRecording, Recording, cut_back, describe
from accessmix.capture.reducing import FieldRecord, KeepReduced, Layouts, Reduce, Reducer
from accessmix.core.fields import Field
from accessmix.core.gradients import frozen
from accessmix.core.gradients.tap import GradientRecord
from accessmix.core.keep import KeepOptions, KeepValue
from accessmix.core.log import Log
from accessmix.core.matching import Match
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.scope import Scope, switched
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector, Sites, parse_required, with_config_sites
from accessmix.core.state import here
from accessmix.core.stopping import CallEnds, Stopper
from accessmix.core.taps import SiteRecord, TensorRecord
from accessmix.engines.tensors import shape_of
from accessmix.errors import AccessError, check_flag
from accessmix.torch_private import eager_only


class RecordsBySite(dict[str, list[TensorRecord]]):
    """A record for each call of each site."""

    _cleared_at: int | None = None

    def forget(self) -> None:
        self._cleared_at = here.state.log.mark()
        self.clear()

    def visible(self) -> Mapping[str, Sequence[TensorRecord]]:
        """The records as code that runs now should see them."""
        log = here.state.log
        if log.recomputation is None:
            return self
        if self._cleared_at is not None and log.recomputation.began_before(self._cleared_at):
            raise AccessError(
                "A checkpoint reads this capture again in backward, but it was cleared since the "
                "forward pass. Call clear() after backward, or make a capture for each pass."
            )
        return _RecomputedView(self, log)


class _RecomputedView(Mapping[str, Sequence[TensorRecord]]):
    """A capture's records, as an edit that runs again in a checkpoint's backward sees them."""

    def __init__(self, records: RecordsBySite, log: Log) -> None:
        self._records = records
        self._log = log

    def __getitem__(self, site: str) -> Sequence[TensorRecord]:
        if visible := self._log.visible(self._records[site]):
            return visible
        raise KeyError(site)

    def __iter__(self) -> Iterator[str]:
        return (site for site in self._records if site in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Values(ValuesView[Tensor]):
    """A capture's `values()`, which reads all sites at once."""

    _mapping: Recording

    @eager_only
    def __iter__(self) -> Iterator[Tensor]:
        capture = self._mapping
        sites = capture._sites()
        if not isinstance(sites, RecordsBySite):
            return super().__iter__()
        return (
            calls[0].read(site) if len(calls) == 1 else capture[site]
            for site, calls in sites.copy().items()
        )


class Capture(Scope, ModelRecording):
    """What `capture` returns: a scope, and a mapping from site to tensor.

    It can be opened again. The new calls come after those that it holds, unless it was cleared.
    """

    def __init__(
        self,
        model: nn.Module,
        selectors: list[Selector],
        options: KeepOptions,
        reducer: Reducer | None,
        calls: ChosenCalls | None,
        grad: bool,
        stop: bool,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._selectors = selectors
        self._options = options
        self._reducer = reducer
        self._calls = calls
        if calls is not None:
            self._advice = TOO_FEW_CALLS
        self._count: CountPerGenerate | None = None
        self._generates = itertools.count(1)
        self._layouts = Layouts()
        self._field_by_name: dict[str, Field] = {}
        self._records = RecordsBySite()
        self._gradients = None
        if grad:
            self._gradients = Gradients(model, options, reducer or Reducer(model, None))
        self._stops = stop
        self._stopper: Stopper | None = None
        self._in_with = False
        self._first_unfrozen: str | None = None
        self._buffers: frozen.BufferGuard | None = None
        # The other options keep counts, or match selectors of their own.
        is_plain = not (grad or stop) and calls is None and (reducer is None or not reducer.rules)
        self._reuses_routes = is_plain and not any(["@" in each.text for each in selectors])

    @property
    def grad(self) -> Gradients:
        """The gradients, summed over backward passes as `.grad` is."""
        if self._gradients is None:
            raise AccessError("This capture keeps no gradients. Pass grad=True to capture.")
        return self._gradients

    @eager_only
    def clear(self) -> None:
        """Forget the values and the gradients that were kept. An open scope stays open.

        >>> model = nn.Sequential(nn.Identity())
        >>> run = am.capture(model, "0")
        >>> for x in torch.tensor([1, 2]):
        ...     with run:
        ...         _ = model(x)
        ...     print(run["0"])
        ...     run.clear()
        tensor(1)
        tensor(2)
        """
        self._drain()
        self._records.forget()
        if self._opening is None:
            self._generates = itertools.count(1)
        if self._reducer is not None:
            self._layouts, self._field_by_name = Layouts(), {}
        if self._gradients is not None:
            self._gradients._clear()

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        if self._stops and not self._in_with:
            raise AccessError("stop=True needs a `with` statement, as it ends that block.")
        routes.forgetting = weakref.WeakMethod(self._forgetting)
        schedule = None if self._calls is None else self._calls.schedule()
        groups = [self._selectors] if schedule is None else counted_apart(routes, self._selectors)
        if self._reducer is None:
            plain = KeepValue(self._options).deliver_to(self._on_value)
            matches = routes.add(plain, self._selectors)
        else:
            matches = []
            for group in groups:
                keep = KeepReduced(self._options, self._reducer).deliver_to(self._on_reduced)
                keep.follow(schedule)
                matches += routes.add(keep, group)
            self._reducer.check_rules(matches, have_run=False)
        if schedule is not None:
            self._count = CountPerGenerate(routes, self._generates)
            self._count.open()
        self._stopper = Stopper(routes, matches) if self._stops else None
        if self._gradients is not None:
            self._gradients._log = here.state.log
            for group in groups:
                watch = KeepGradient(self._gradients).deliver_to(self._on_gradient_expected)
                watch.follow(schedule)
                routes.add(watch, group)
            routes.add(CallEnds().deliver_to(self._on_pass_end), MODEL)
        return matches

    @contextlib.contextmanager
    def _forgetting(self) -> Iterator[None]:
        """Drop the block's records at its end. A pipeline's loss function may read them before."""
        gradients = {} if self._gradients is None else self._gradients._records
        before = {site: len(calls) for site, calls in self._records.items()}
        gradients_before = {site: len(calls) for site, calls in gradients.items()}
        try:
            yield
        finally:
            cut_back(self._records, before)
            if self._gradients is not None:
                self._gradients._cut_back(gradients_before)

    def _on_value(self, record: TensorRecord) -> None:
        if self._stopper is not None:
            if self._stopper.is_done:  # A pass that can't be cut short runs on, and adds nothing.
                return
            self._stopper.on_record(record)
        route, key = record.route, record.key
        site = route.path if route.kind is OUTPUT and not key else route.site(key)
        self._records.setdefault(site, []).append(record)

    def _on_reduced(self, record: FieldRecord) -> None:
        if self._stopper is not None and self._stopper.is_done:
            return
        self._layouts.check(record)
        note_call_number(record)
        if record.field is not None:
            self._field_by_name[record.name] = record.field
        self._records.setdefault(record.name, []).append(record)
        if self._stopper is not None and record.is_last:
            self._stopper.on_record(record)

    def _on_gradient_expected(self, record: GradientRecord) -> None:
        note_call_number(record)
        if record.was_frozen:
            self._first_unfrozen = self._first_unfrozen or record.site
            self._buffers = self._buffers or frozen.BufferGuard(self._model)
        if self._stopper is None or not self._stopper.is_done:
            self.grad._records.setdefault(record.site, []).append(record)

    def _on_pass_end(self, record: SiteRecord | None = None) -> None:
        buffers, self._buffers = self._buffers, None
        if buffers is not None:
            buffers.detach()

    def _finish(self) -> None:
        self._in_with = False
        if self._count is not None:
            self._count.close()
        self._count = None
        if self._stopper is not None:
            self._stopper.cancel()
        self._on_pass_end()  # The user may have called only a part of the model.

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        super()._check(routes, required)
        if self._reducer is not None:
            self._reducer.check_rules(required, have_run=True)

    @eager_only
    def values(self) -> ValuesView[Tensor]:
        return Values(self)

    def _sites(self) -> Mapping[str, Sequence[TensorRecord]]:
        self._drain()
        return self._records.visible()

    def _fields(self) -> Mapping[str, Field]:
        self._drain()
        return self._field_by_name

    def _read(self, site: str, call: int) -> Tensor:
        log = here.state.log
        if log.recomputation is None:
            return self._records[site][call].read(site)
        record = log.visible(self._records[site])[call]
        log.recomputation.check_reachable(record)
        return record.read(site)

    def _turn(self, name: str, call: int) -> tuple[int, ...]:
        return (self._records[name][call].position,)

    def _summary(self, site: str) -> str:
        tensor = self._records[site][0].tensor
        return describe(shape_of(tensor), tensor.dtype)

    @eager_only
    def __enter__(self) -> Capture:
        self._in_with = True
        return self.open()

    @eager_only
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        super().__exit__(kind, error, traceback)
        if error is not None and self._first_unfrozen is not None:
            frozen.explain(error, self._first_unfrozen)
        if self._stopper is None or error is not self._stopper.stop:
            return False
        error.__traceback__ = None  # Its frames hold the activations.
        return True


@eager_only
def capture(
    model: nn.Module,
    *sites: Sites,
    detach: bool = False,
    convert_to_cpu: bool = False,
    copy: bool = True,
    reduce: Reduce | None = None,
    calls: Calls | None = None,
    grad: bool = False,
    stop: bool = False,
    strict: bool = True,
    enabled: bool = True,
    **more: Any,
) -> Capture:
    """Keep the tensors at `sites` while the scope is open.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> with am.capture(model, "1", "2:input", grad=True) as run:
    ...     out = model(torch.ones(3, 4))
    >>> out.sum().backward()
    >>> run["1"].shape, run.grad["1"].shape
    (torch.Size([3, 8]), torch.Size([3, 8]))

    Args:
        detach: Keep no graph.
        convert_to_cpu: Move what is kept to the CPU.
        copy: If off, keep the model's own tensor; reading it raises if it has changed since.
        reduce: A function of the tensor, and of its gradient. Only the result is kept: a tensor,
            or a tuple or a dict of tensors. Or a dict from selectors to such functions.
        calls: Keep only these calls of each site, counted from 0: a number, several, or a slice.
            Each call of the model's `generate` counts from 0 again.
        grad: Also keep the gradient at each site, in `.grad`.
        stop: End the forward pass, and the `with` block, once every site has fired.
        strict: Raise, when the scope ends, for a selector that yielded nothing.
        enabled: If off, the scope does nothing, and stays empty.
    """
    sites = with_config_sites(capture, sites, more) if more else sites
    options = KeepOptions(
        check_flag(detach, "detach"),
        check_flag(convert_to_cpu, "convert_to_cpu"),
        check_flag(copy, "copy"),
    )
    flags = (check_flag(grad, "grad"), check_flag(stop, "stop"), check_flag(strict, "strict"))
    if not check_flag(enabled, "enabled"):
        return switched(Capture(model, [], options, None, None, *flags), False)
    if reduce is None and calls is None:
        return Capture(model, parse_required(sites), options, None, None, *flags)
    reducer, chosen = Reducer(model, reduce), None
    selectors = reducer.selectors(sites)
    if calls is not None:
        if stop:
            raise AccessError(
                "stop=True ends the block at the first call of each site, so it can't go with "
                "calls=. Leave out one of them; to end generate early, lower max_new_tokens."
            )
        check_countable(selectors)
        chosen = read_calls(calls)
    return Capture(model, selectors, options, reducer, chosen, *flags)
