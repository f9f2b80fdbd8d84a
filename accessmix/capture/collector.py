"""`Collector`: a capture that lasts one call, inside a module's `forward`, eager or traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.gradients.tap import GradientTap
from accessmix.core.keep import KeepOptions, KeepValue, Reduce
from accessmix.core.log import Stop
from accessmix.core.matching import Match, make_routes, yielded_nothing
from accessmix.core.open_calls import Describe, NoteCalls, OpenCalls
from accessmix.core.route_set import RouteSet
from accessmix.core.scope import Scope
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.tree import Tree
from accessmix.core.stopping import Stopper
from accessmix.core.taps import AnyTap, Route, Tap, TensorRecord
from accessmix.engines import graphs, traced_routes
from accessmix.errors import AccessError

F = TypeVar("F", bound=Callable[..., Any])
Args = tuple[object, ...]
Kwargs = dict[str, object]

SiteTensors = dict[str, list[Tensor]]
"""One tensor for each call of each site that one selector yielded. A gap has none."""


class CollectedSites(NamedTuple):
    output: object
    records: list[TensorRecord]
    """The records, in the order of firing."""
    by_selector: dict[int, SiteTensors]
    """The tensors of each selector, by its position among all of the collector's."""
    matches: list[Match]


class WatchedGradients(NamedTuple):
    """A tap on the gradients at some of a collector's selectors."""

    tap: GradientTap
    positions: tuple[int, ...]
    number: Tensor
    """The number of a route to the tap. Routes that traced code makes have none of their own."""


class WatchedCalls(NamedTuple):
    """The modules at some of a collector's selectors, whose calls each record is told of."""

    describe: Describe
    positions: tuple[int, ...]


class _KeepInTrace(KeepValue):
    """A `KeepValue` that hands tensors to the rest of the same graph, and not to the log."""

    pausable = False

    def __init__(self, detach: bool, reduce: Reduce | None) -> None:
        super().__init__(KeepOptions(detach), reduce)
        self.records: list[TensorRecord] = []
        self.open_calls = OpenCalls()

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        value = self.reduced(route, key, tensor)
        record = TensorRecord(route, key)
        record.tensor = (value.detach() if self.options.detach else value).clone()
        record.calls = self.open_calls.calls
        self.records.append(record)


class CollectingScope(Scope):
    """A scope that keeps the tensors at some selectors' sites, even under `am.paused()`."""

    def __init__(
        self, model: nn.Module, selectors: list[Selector], tap: KeepValue, stop: bool
    ) -> None:
        super().__init__(model, strict=True)
        self._selectors = selectors
        self._tap = tap
        self._stops = stop
        self._records: list[TensorRecord] = []
        self._stopper: Stopper | None = None
        self.matches: list[Match] = []
        self.further_taps: list[tuple[AnyTap, list[Selector]]] = []
        self.open_calls = OpenCalls()

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        self._tap.pausable = False
        self.matches = routes.add(self._tap.deliver_to(self._on_value), self._selectors)
        for tap, selectors in self.further_taps:
            tap.pausable = False
            routes.add(tap, selectors)
        if self._stops:
            self._stopper = Stopper(routes, self.matches, pausable=False)
        return []

    def _on_value(self, record: TensorRecord) -> None:
        record.calls = self.open_calls.calls
        self._records.append(record)
        if self._stopper is not None:
            self._stopper.on_record(record)

    def _finish(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()

    @torch_private.eager_only
    def abandon(self) -> None:
        """Close the scope, and drop the stop that an interrupt in its closing may have left."""
        self._close(strict=False)
        self._finish()

    def has_stopped_with(self, signal: Stop) -> bool:
        return self._stopper is not None and signal is self._stopper.stop

    @torch_private.eager_only
    def take_records(self) -> list[TensorRecord]:
        self._drain()
        records, self._records = self._records, []
        return records


class Collector:
    """Calls a model and returns the tensors at its sites.

    The model is `place[name]`. It is looked up, and its selectors are matched, at each call,
    because users wrap and replace modules after the fact.
    """

    def __init__(
        self,
        place: Mapping[str, nn.Module | None],
        name: str,
        selectors: list[Selector],
        detach: bool = False,
        reduce: Reduce | None = None,
    ) -> None:
        self.place = place
        self.name = name
        self.selectors = selectors
        self.detach = detach
        self.reduce = reduce
        self.with_gaps: tuple[int, ...] = ()
        """The selectors whose sites are listed in the model's order, those that didn't fire too."""
        self.optional: tuple[int, ...] = ()
        """The selectors that may yield nothing."""
        self.number = graphs.number_of(self)

    @property
    def model(self) -> nn.Module:
        model = self.place[self.name]
        assert model is not None
        return model

    def add_selectors(
        self, selectors: list[Selector], with_gaps: bool = False, optional: bool = False
    ) -> tuple[int, ...]:
        """Add selectors, and return their positions, by which a call chooses them."""
        positions = tuple(range(len(self.selectors), len(self.selectors) + len(selectors)))
        self.selectors += selectors
        self.with_gaps += positions if with_gaps else ()
        self.optional += positions if optional else ()
        return positions

    def add_like(self, selector: Selector, other: int) -> int:
        """Add a selector that may have gaps, or yield nothing, if the one at `other` may."""
        return self.add_selectors([selector], other in self.with_gaps, other in self.optional)[0]

    def selectors_at(self, positions: tuple[int, ...]) -> list[Selector]:
        return [self.selectors[position] for position in positions]

    def check_selectors(self) -> None:
        tree = Tree(self.model)
        for selector in self.selectors:
            tree.select(selector)

    @torch_private.no_graph_of_its_own
    def __call__(
        self,
        args: Args,
        kwargs: Kwargs,
        chosen: tuple[int, ...] | None = None,
        stop: bool = False,
        watched: WatchedGradients | None = None,
        calls: WatchedCalls | None = None,
    ) -> CollectedSites:
        """Call the model, and collect for the selectors at the `chosen` positions, or else all.

        With `stop`, only each site's first call is wanted, and there may be no output.
        """
        chosen = tuple(range(len(self.selectors))) if chosen is None else chosen
        if is_dynamo_compiling():  # Nothing is stopped, as the compiler drops unneeded layers.
            output, records, matches = self._run_in_trace(args, kwargs, chosen, watched, calls)
        else:
            scope = self.scope(chosen, stop, watched, calls)
            output, records, matches = self._run(args, kwargs, scope)
        return CollectedSites(output, records, self.group(records, matches, chosen, stop), matches)

    def _run_in_trace(
        self,
        args: Args,
        kwargs: Kwargs,
        chosen: tuple[int, ...],
        watched: WatchedGradients | None,
        calls: WatchedCalls | None,
    ) -> tuple[object, list[TensorRecord], list[Match]]:
        if torch_private.OLD_DYNAMO:
            _needs_newer_torch()
        tap = _KeepInTrace(self.detach, self.reduce)
        routes = self._traced_routes(tap, chosen)

        def collect() -> object:
            return routes.run(lambda: self.model(*args, **kwargs))

        def run() -> object:
            if calls is None:
                return collect()
            noting = NoteCalls(calls.describe, tap.open_calls)
            noting.pausable = False
            return self._traced_routes(noting, calls.positions).run(collect)

        if watched is None:
            return run(), tap.records, routes.matches
        gradient_routes = self._traced_routes(watched.tap, watched.positions)
        for match in gradient_routes.matches:
            for route in match.routes:
                route.number = watched.number
        return gradient_routes.run(run), tap.records, routes.matches

    def _traced_routes(self, tap: AnyTap, chosen: tuple[int, ...]) -> traced_routes.TracedRoutes:
        plan = _plan(self.number, chosen)
        return traced_routes.TracedRoutes(self.model, plan, tap, self.selectors_at(chosen))

    @torch_private.no_graph_of_its_own
    def _run(
        self, args: Args, kwargs: Kwargs, scope: CollectingScope
    ) -> tuple[object, list[TensorRecord], list[Match]]:
        output = None
        try:
            with scope:
                try:
                    output = _call(self.model, args, kwargs)
                except Stop as signal:
                    if not scope.has_stopped_with(signal):
                        raise
                    signal.__traceback__ = None  # Its frames hold the activations.
        except BaseException:
            scope.abandon()
            raise
        return output, scope.take_records(), scope.matches

    @torch_private.eager_only
    def scope(
        self,
        chosen: tuple[int, ...],
        stop: bool,
        watched: WatchedGradients | None,
        calls: WatchedCalls | None,
    ) -> CollectingScope:
        tap = KeepValue(KeepOptions(self.detach), self.reduce)
        scope = CollectingScope(self.model, self.selectors_at(chosen), tap, stop)
        if watched is not None:
            scope.further_taps.append((watched.tap, self.selectors_at(watched.positions)))
        if calls is not None:
            noting = NoteCalls(calls.describe).deliver_to(scope.open_calls.on_record)
            scope.further_taps.append((noting, self.selectors_at(calls.positions)))
        return scope

    @torch_private.no_graph_from_here
    def group(
        self,
        records: list[TensorRecord],
        matches: list[Match],
        chosen: tuple[int, ...],
        first_calls: bool = False,
    ) -> dict[int, SiteTensors]:
        """Sort `records` by the selectors that asked for them. Each has to have yielded one."""
        # Dynamo can't use a route as a key, so its path and kind stand for it.
        by_route: dict[tuple[str, str], list[int]] = {}
        for index, record in enumerate(records):
            by_route.setdefault((record.route.path, record.route.kind.name), []).append(index)
        groups = {}
        for index, match in enumerate(matches):
            group: SiteTensors = {}
            reached = [i for r in match.routes for i in by_route.get((r.path, r.kind.name), [])]
            for record in [records[i] for i in sorted(reached)]:
                if match.selector.covers(record.key) and not (first_calls and record.site in group):
                    group.setdefault(record.site, []).append(record.tensor)
            if not group and chosen[index] not in self.optional:
                if is_dynamo_compiling():
                    raise AccessError(_nothing_in_trace(self.number, chosen[index]))
                raise yielded_nothing(Tree(self.model), match, "")
            has_gaps = chosen[index] in self.with_gaps
            groups[chosen[index]] = _with_gaps(group, match, records) if has_gaps else group
        return groups


def _with_gaps(group: SiteTensors, match: Match, records: list[TensorRecord]) -> SiteTensors:
    """The sites in the order of the model's modules, with a gap for each module that gave none."""
    key = ".".join(match.selector.pattern)
    by_path: dict[str, SiteTensors] = {}
    for record in records:
        if record.site in group:
            by_path.setdefault(record.route.path, {})[record.site] = group[record.site]
    sites: SiteTensors = {}
    for route in match.routes:
        sites.update(by_path.get(route.path) or {route.site(key): []})
    return sites


def _call(model: nn.Module, args: Args, kwargs: Kwargs) -> object:
    """Call `model` in a frame where Dynamo can start a graph, if the caller's ran uncompiled."""
    return model(*args, **kwargs)


@torch_private.run_while_tracing
def _plan(number: str, chosen: tuple[int, ...]) -> traced_routes.Plan:
    collector = graphs.find(Collector, number)
    return traced_routes.make_plan(collector.model, collector.selectors_at(chosen))


@torch_private.run_while_tracing
def _nothing_in_trace(number: str, position: int) -> str:
    collector = graphs.find(Collector, number)
    tree = Tree(collector.model)
    _, (match,) = make_routes(tree, Tap(), [collector.selectors[position]])
    return str(yielded_nothing(tree, match, " Or no tensor had that name or key."))


@torch_private.eager_only
def _needs_newer_torch() -> None:
    """End the trace. Before torch 2.13, the scope has to open in eager code."""


def opens_a_scope(forward: F) -> F:
    """Where Dynamo can't trace a `Collector`, have it compile the model that this one calls."""
    return torch_private.no_graph_of_its_own(forward) if torch_private.OLD_DYNAMO else forward
