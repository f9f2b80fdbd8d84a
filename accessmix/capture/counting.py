"""Which calls of each site a tap acts on, for `calls=` and a monitor's `every=`.

Dynamo would guard on a counter's value, and compile again for each count. So the calls are links in
a chain, and traced code only reads whether the next link is due.

Each call of `generate` has its own count, so that its prompt is always call 0. `generate` is no
module's call, so no tap sees it. While a scope with `calls=` is open, the method is wrapped on its
class. An attribute on the model would not do: a copy of the model would take it along, and the
scope may be on a part of the model that generates.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from torch import nn

from accessmix import torch_private
from accessmix.core.log import Record
from accessmix.core.route_set import RouteSet
from accessmix.core.sites import functions
from accessmix.core.sites.kinds import FUNCTION
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.wildcards import has_wildcard
from accessmix.core.state import Cursor, SavedCursors, here, lock
from accessmix.core.taps import Route, SiteRecord, Tap
from accessmix.engines.graphs import drain_when_run
from accessmix.engines.patch import AttributePatch, wrap
from accessmix.errors import AccessError, check_count

LOOKAHEAD = 4096
"""The number of links kept ready, as traced code can't add any. One graph may use half."""


class CallLink:
    next: CallLink | None = None

    def __init__(self, number: int, is_due: bool) -> None:
        self.number = number
        self.is_due = is_due


class CallSchedule:
    """A chain of calls from number `first` on, of which `is_due` picks some.

    From call `repeats_from` on, the answers repeat every `period` calls. If that happens soon, the
    chain is a loop. Otherwise it grows as it is used.
    """

    def __init__(
        self, is_due: Callable[[int], bool], repeats_from: int, period: int = 1, first: int = 0
    ) -> None:
        self._is_due = is_due
        # Dynamo guards on a link that is its own next, so a loop has at least two.
        end = repeats_from + max(period, 2)
        self._grows = end - first > LOOKAHEAD
        links = [CallLink(n, is_due(n)) for n in range(first, min(end, first + LOOKAHEAD))]
        self.start = CallLink(first - 1, False)
        """Where a cursor stands before the first call."""
        for link, following in zip([self.start, *links], links, strict=False):
            link.next = following
        self._last = links[-1]
        if not self._grows:
            self._last.next = links[repeats_from - first]

    def advance(self, cursor: Cursor[CallLink]) -> bool:
        """Move on to the next call, and tell whether it is due."""
        link = cursor.get().next
        if link is None:
            raise AccessError(
                f"One compiled graph calls a site more than {LOOKAHEAD // 2} times, which is too "
                "many for calls= or every=. Compile the body of the loop instead."
            )
        cursor.set(link)
        if self._grows:
            drain_when_run()
            here.state.log.write(_UsedLink(self, link))
        return link.is_due

    def next_due(self, after: int) -> int:
        return next(filter(self._is_due, itertools.count(after + 1)))

    def keep_ahead_of(self, link: CallLink) -> None:
        while self._last.number < link.number + LOOKAHEAD:
            number = self._last.number + 1
            self._last.next = self._last = CallLink(number, self._is_due(number))


class _UsedLink(Record):
    def __init__(self, schedule: CallSchedule, link: CallLink) -> None:
        self.schedule = schedule
        self.link = link

    def deliver(self, log: object, is_repeat: bool) -> None:
        self.schedule.keep_ahead_of(self.link)


Calls = int | Iterable[int] | slice

TOO_FEW_CALLS = " Or it was called too few times for calls=, which counts from 0."


class ChosenCalls(NamedTuple):
    numbers: Container[int]
    end: int
    """The call from which on all are chosen or none is."""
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
    """The record of a chosen call. Compiled code doesn't know its number, so delivery finds it."""

    def __init__(self, schedule: CallSchedule, route: Route, name: str) -> None:
        self.schedule, self.route, self.name = schedule, route, name

    def deliver(self, log: object, is_repeat: bool) -> None:
        if not is_repeat:
            cursor = self.route.call_numbers[self.name]
            generate, number = cursor.get()
            cursor.set((generate, self.schedule.next_due(number)))


def note_call_number(record: SiteRecord) -> None:
    """Give `record` the number of its call. That has to be done when it is delivered."""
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
            firing = functions.parsed(selector.pattern[0])._replace(keys=())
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


_patches: dict[type, AttributePatch] = {}
"""The patch of each class's `generate`, which scopes that are open together share."""


class _OpenCounts(threading.local):
    def __init__(self) -> None:
        self.counts: list[CountPerGenerate] = []


_here = _OpenCounts()


class CountPerGenerate:
    """Restarts the counts of a scope's taps in each `generate`, from `open` until `close`."""

    def __init__(self, routes: RouteSet, generates: Iterator[int] | None = None) -> None:
        """Prepare to count for `routes`. `generates` numbers the calls of `generate`."""
        self._routes, self._generates = routes, generates or itertools.count(1)
        self._classes = _classes_that_generate(routes.model)
        self._open_counts = _here.counts  # Another thread may be the one to close the scope.

    def open(self) -> None:
        with lock:
            self._open_counts.append(self)
            for cls in self._classes:
                if cls not in _patches:
                    _patches[cls] = _patch_of(cls)
                _patches[cls].acquire(self)

    def close(self) -> None:
        """Stop restarting the counts. After an interrupt, it can be called again."""
        with lock:
            if self in self._open_counts:
                self._open_counts.remove(self)
            for cls in self._classes:
                if cls in _patches:
                    _patches[cls].release(self)

    def _routes_in(self, generator: object) -> list[Route]:
        """The routes that a `generate` of `generator` counts anew."""
        if not isinstance(generator, nn.Module):
            return []
        routes = self._routes.routes()
        inside = {id(module) for module in generator.modules()}
        if not any(id(route.module) in inside for route in routes):
            return []  # It is another model's, such as the assistant's in assisted decoding.
        return [r for r in routes if isinstance(r.tap, CountsCalls) and r.tap.schedule is not None]

    def starts(self, generator: object) -> SavedCursors:
        """The cursors that choose the calls, each with its start."""
        return [
            (cursor, cast(Any, route.tap).schedule.start)
            for route in self._routes_in(generator)
            for cursor in route.call_cursors.values()
        ]

    def first_numbers(self, generator: object) -> SavedCursors:
        """The cursors that number the calls, each with its start."""
        cursors = [each for r in self._routes_in(generator) for each in r.call_numbers.values()]
        if not cursors:
            return []
        # One `generate` may call another, as an adapter's calls the model's.
        generate = cursors[0].get()[0] or next(self._generates)
        return [(cursor, (generate, -1)) for cursor in cursors]


class _Numbering(Record):
    """The record of a start or an end of `generate`, which swaps the numbers inside for those
    outside. It is a record because calls are numbered when their records arrive.
    """

    def __init__(self, generator: object) -> None:
        self._counts, self._generator = list(_here.counts), generator
        self._others: SavedCursors | None = None

    def deliver(self, log: object, is_repeat: bool) -> None:
        if self._others is None:
            self._others = [x for each in self._counts for x in each.first_numbers(self._generator)]
        self._others = _swap(self._others)


def _classes_that_generate(model: nn.Module) -> set[type]:
    classes = {type(module) for module in model.modules()}
    # A scope may be on `model.transformer`, whose own class can't generate.
    if mixin := getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None):
        classes.add(mixin)
    bases = {base for cls in classes for base in cls.__mro__}
    return {base for base in bases if inspect.isfunction(vars(base).get("generate"))}


def _patch_of(cls: type) -> AttributePatch:
    def overrides() -> list[Any]:
        original = vars(cls)["generate"]
        streams = inspect.isgeneratorfunction(inspect.unwrap(original))
        wrapper = _stream_counting_anew if streams else _generate_counting_anew
        return [wrap(cls, "generate", wrapper, functools.wraps(original))]

    return AttributePatch(overrides)


@torch_private.no_graph_from_here
def _starts(generator: object) -> SavedCursors:
    return [start for count in list(_here.counts) for start in count.starts(generator)]


@torch_private.no_graph_from_here
def _swap(positions: SavedCursors, numbering: _Numbering | None = None) -> SavedCursors:
    """Move the cursors to `positions`, and return where they stood."""
    if numbering is not None:
        here.state.log.write(numbering)
    before: SavedCursors = [(cursor, cursor.get()) for cursor, _ in positions]
    for cursor, position in positions:
        cursor.set(position)
    return before


@torch_private.no_graph_of_its_own
def _generate_counting_anew(
    generate: Callable[..., object], model: object, /, *args: object, **kwargs: object
) -> object:
    numbering = _Numbering(model)
    outside = _swap(_starts(model), numbering)
    try:
        return generate(model, *args, **kwargs)
    finally:
        _swap(outside, numbering)


class _CountedStream(Generator[object, object, object]):
    """A streaming `generate`. Its count holds only while it runs, as calls may come in between."""

    def __init__(self, stream: Generator[object, object, object], model: object) -> None:
        self._stream = stream
        self._positions, self._numbering = _starts(model), _Numbering(model)

    def _step(self, resume: Callable[..., object], *args: object) -> object:
        outside = _swap(self._positions, self._numbering)
        try:
            return resume(*args)
        finally:
            self._positions = _swap(outside, self._numbering)

    def send(self, value: object) -> object:
        return self._step(self._stream.send, value)

    def throw(self, *error: Any) -> object:
        return self._step(self._stream.throw, *error)


def _stream_counting_anew(
    generate: Callable[..., Any], model: object, /, *args: object, **kwargs: object
) -> Generator[object, object, object]:
    return (yield from _CountedStream(generate(model, *args, **kwargs), model))
