"""End a forward pass once every site of a tap has fired."""

from __future__ import annotations

from typing import Any

from accessmix.core.selectors import CALL, REGISTERED, Selector, covers, has_wildcard
from accessmix.core.state import Record, Stop, here
from accessmix.core.taps import Route, Tap
from accessmix.core.tree import never_called
from accessmix.core.wiring import Request, Wiring, has_yielded


class _CallEnds(Tap):
    def leave(self, route: Route, output: Any) -> None:
        here.state.log.write(Record(route, "", None))


class Stopper:
    """Add it after the taps that it watches, and pass it each of their records."""

    def __init__(self, wiring: Wiring, requests: list[Request], pausable: bool = True) -> None:
        self._log = here.state.log
        self._requests = requests
        self.stop = Stop(depth=len(self._log.regions))
        self.done = False
        # For each module, what is still to come from it.
        self._awaited: dict[int, list[Selector]] = {}
        for selector, routes in requests:
            for route in routes:
                if route.kind == REGISTERED or not never_called(
                    wiring.tree, route.path, route.module
                ):
                    self._awaited.setdefault(id(route.module), []).append(selector)
        # The root's end is where a compiled or sharded pass, which can't be cut, is stopped.
        calls = [
            Selector("", (), CALL, ()),
            *(s._replace(kind=CALL, pattern=()) for s, _ in requests),
        ]
        ends = _CallEnds()
        ends.pausable = pausable
        wiring.add(ends.report_to(self), calls)
        wiring.wait_for_wrappers()

    def deliver(self, site: str, record: Record) -> None:
        route = record.sink
        assert isinstance(route, Route)
        awaited = self._awaited.pop(id(route.module), [])
        # Whether a wildcard or a module that was merely matched yields more is known at its end.
        if route.kind != CALL:
            awaited = [s for s in awaited if not self._settles(s, route, record.key)]
            if awaited:
                self._awaited[id(route.module)] = awaited
        if not (self._awaited or self.done) and all(map(has_yielded, self._requests)):
            self.done = True
            self._log.stops.append(self.stop)

    @staticmethod
    def _settles(selector: Selector, route: Route, key: str) -> bool:
        if selector.kind != route.kind or has_wildcard(selector.pattern):
            return False
        return covers(selector.kind, selector.pattern, key)

    def cancel(self) -> None:
        if self.stop in self._log.stops:
            self._log.stops.remove(self.stop)
