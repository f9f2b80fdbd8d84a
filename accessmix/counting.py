"""`calls=`, for `capture` and `edit`: which calls of each site a tap acts on."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from accessmix.core.call_schedule import CallSchedule
from accessmix.core.records import Record
from accessmix.core.route_set import RouteSet
from accessmix.core.sites import function_keys
from accessmix.core.sites.kinds import FUNCTION
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.core.state import here
from accessmix.core.taps import Route, SiteRecord, Tap
from accessmix.errors import AccessError, check_count

Calls = int | Iterable[int] | slice

TOO_FEW_CALLS = " Or it was called too few times for calls=, which counts from 0."


class ChosenCalls(NamedTuple):
    numbers: Container[int]
    end: int
    """From this call on, all are chosen or none is."""
    goes_on: bool = False

    def schedule(self) -> CallSchedule:
        return CallSchedule(
            lambda number: number in self.numbers if number < self.end else self.goes_on, self.end
        )


class CountsCalls(Tap[Any]):
    """A tap that acts on the calls of a schedule, or on all if it is given none."""

    schedule: CallSchedule | None = None

    def follow(self, schedule: CallSchedule | None) -> None:
        self.schedule = schedule
        self.skips_calls = schedule is not None

    def prepare(self, routes: list[Route]) -> None:
        super().prepare(routes)
        if self.schedule is None:
            return
        for route in routes:
            # A module's inputs or outputs fire together, but each registered name by itself.
            # With a schedule, each function has a tap of its own.
            names = [""] if route.kind.fires_in_call else [name for (name,) in route.patterns]
            route.call_cursors = {name: self.new_cursor(self.schedule.start) for name in names}
            route.call_numbers = {name: self.new_cursor((0, -1)) for name in names}

    def is_due(self, route: Route, name: str) -> bool:
        assert self.schedule is not None
        name = "" if route.kind.fires_in_call else name
        is_due = self.schedule.advance(route.call_cursors[name])
        if is_due:
            here.state.log.write(_ChosenCall(self.schedule, route, name))
        return is_due


class _ChosenCall(Record):
    """Compiled code knows only that a call is chosen. Its number is found when this arrives."""

    def __init__(self, schedule: CallSchedule, route: Route, name: str) -> None:
        self.schedule, self.route, self.name = schedule, route, name

    def deliver(self, log: object, is_repeat: bool) -> None:
        if not is_repeat:
            cursor = self.route.call_numbers[self.name]
            generate, number = cursor.get()
            cursor.set((generate, self.schedule.next_due(number)))


def note_call_number(record: SiteRecord) -> None:
    """Call it when `record` is delivered."""
    route = record.route
    if isinstance(route.tap, CountsCalls) and route.tap.schedule is not None:
        record.call_number = route.call_numbers[
            "" if route.kind.fires_in_call else record.key
        ].get()


def check_countable(selectors: list[Selector]) -> None:
    for selector in selectors:
        if not selector.kind.fires_in_call and has_wildcard(selector.pattern):
            raise AccessError(
                f"calls counts for each registered name, so {selector.text!r} has to spell "
                "its names out, as in 'blocks.3/{q,k}'."
            )


def counted_apart(routes: RouteSet, selectors: list[Selector]) -> list[list[Selector]]:
    """Group selectors so that, at any module, the function sites of a group fire together."""
    groups: dict[object, list[Selector]] = {}
    for selector in map(routes.tree.resolve, selectors):
        firing = None
        if selector.kind is FUNCTION:
            firing = function_keys.parsed(selector.pattern[0])._replace(keys=())
            if "*" in str(firing):
                raise AccessError(
                    f"calls counts for each site, so {selector.text!r} has to spell its functions "
                    "out, as in 'blocks.3@add.{0..2}'."
                )
        groups.setdefault(firing, []).append(selector)
    return list(groups.values())


def read_calls(calls: Calls) -> ChosenCalls:
    if isinstance(calls, slice):
        if calls.step not in (None, 1):
            raise AccessError(f"calls takes no slice with a step. Use a range for {calls!r}.")
        start = check_count(calls.start or 0, "The start of calls")
        if calls.stop is None:
            return ChosenCalls((), start, goes_on=True)
        calls = range(start, check_count(calls.stop, "The end of calls"))
    if isinstance(calls, (str, bytes, Mapping)):
        raise AccessError(f"calls must be a number, a list of them or a slice, not {calls!r}.")
    if isinstance(calls, range):  # It may be far too long to list.
        numbers: Container[int] = calls
        ends = [check_count(number, "Each of calls") for number in (*calls[:1], *calls[-1:])]
    else:
        each = calls if isinstance(calls, Iterable) else [calls]
        ends = [check_count(number, "Each of calls") for number in each]
        numbers = set(ends)
    if not ends:
        raise AccessError(
            "calls must name at least one call. For every call from n on, pass slice(n, None)."
        )
    return ChosenCalls(numbers, max(ends) + 1)
