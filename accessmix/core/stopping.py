"""End a forward pass once every site of a tap has fired."""

from __future__ import annotations

from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.route_set import MODEL, RouteSet
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Route, SiteRecord


class CallEnds(CallTap[SiteRecord]):
    """A tap that writes a record when a module's call has ended."""

    def leave(self, route: Route, output: object) -> None:
        here.state.log.write(SiteRecord(route, ""))


class Stopper:
    """What ends a pass early. Make it after adding a tap, and pass it that tap's records."""

    def __init__(self, routes: RouteSet, matches: list[Match], pausable: bool = True) -> None:
        self._log = here.state.log
        self._matches = matches
        self.stop = Stop(wrapper_depth=len(self._log.wrapper_calls))
        self.is_done = False
        # Routes to one module may have reached it by different paths.
        self._paths = {id(route.module): route.path for _, rs in matches for route in rs}
        self._awaited: dict[str, list[Selector]] = {}  # What is still to come from each path.
        for selector, reached in matches:
            for route in reached:
                is_idle = routes.tree.why_never_called(route.path, route.module) is not None
                if not (is_idle and route.kind.fires_in_call):
                    self._awaited.setdefault(self._path(route), []).append(selector)
        self._awaited_at_first = dict(self._awaited)
        # A compiled or sharded pass can't be cut short, so it is stopped when the model returns.
        modules = [*MODEL, *(s._replace(kind=OUTPUT, pattern=()) for s, _ in matches)]
        ends = CallEnds().deliver_to(self._on_call_end)
        ends.pausable = pausable
        routes.add(ends, modules)
        routes.follow_data_parallel_calls()

    def on_record(self, record: SiteRecord) -> None:
        # Whether a wildcard yields more from a module is known only when that module returns.
        path = self._path(record.route)
        awaited = [
            selector
            for selector in self._awaited.pop(path, [])
            if selector.kind is not record.route.kind
            or has_wildcard(selector.pattern)
            or not selector.covers(record.key)
        ]
        if awaited:
            self._awaited[path] = awaited
        self._stop_if_done()

    def _on_call_end(self, record: SiteRecord) -> None:
        self._awaited.pop(self._path(record.route), None)
        self._stop_if_done()

    def _path(self, route: Route) -> str:
        return self._paths.get(id(route.module), route.path)

    def _stop_if_done(self) -> None:
        if not (self._awaited or self.is_done) and all(m.has_fired() for m in self._matches):
            self.is_done = True
            self._log.stops.append(self.stop)

    def start_again(self) -> None:
        """Wait for every site once more, so that the next pass is stopped too."""
        self.cancel()
        self._awaited, self.is_done = dict(self._awaited_at_first), False

    def cancel(self) -> None:
        if self.stop in self._log.stops:
            self._log.stops.remove(self.stop)
