"""Gives each call of `generate` its own count for `calls=`, so that its prompt is always call 0.

`generate` is no module's call, so no tap sees it. While a scope with `calls=` is open, the method
is wrapped on its class. An attribute on the model would not do: a copy of the model would take it
along, and the scope may be on a part of the model that generates.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from torch import nn

from accessmix.core.compat import torch_private
from accessmix.core.compat.patch import AttributePatch, wrap
from accessmix.core.records import Record
from accessmix.core.route_set import RouteSet
from accessmix.core.state import SavedCursors, here, lock
from accessmix.core.taps import Route
from accessmix.counting import CountsCalls

_patches: dict[type, AttributePatch] = {}
"""One for each class, so that scopes which are open together share its wrapper."""


class _OpenCounts(threading.local):
    def __init__(self) -> None:
        self.counts: list[CountPerGenerate] = []


_here = _OpenCounts()


class CountPerGenerate:
    """Restarts the counts of a scope's taps in each `generate`, from `open` until `close`."""

    def __init__(self, routes: RouteSet, generates: Iterator[int] | None = None) -> None:
        """`generates` numbers the calls of `generate`."""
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
        """After an interrupt, it can be called again."""
        with lock:
            if self in self._open_counts:
                self._open_counts.remove(self)
            for cls in self._classes:
                if cls in _patches:
                    _patches[cls].release(self)

    def _routes_in(self, generator: object) -> list[Route]:
        """Those that a `generate` of `generator` counts anew."""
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
        """The same for those that number the calls."""
        cursors = [each for r in self._routes_in(generator) for each in r.call_numbers.values()]
        if not cursors:
            return []
        # One `generate` may call another, as an adapter's calls the model's.
        generate = cursors[0].get()[0] or next(self._generates)
        return [(cursor, (generate, -1)) for cursor in cursors]


class _Numbering(Record):
    """Calls are numbered when their records arrive, so each start and end of a `generate` is a
    record too. It swaps the numbers inside for those outside.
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
    """Its count holds only while it runs, since other calls may come between its steps."""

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
