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
from typing import Any

from torch import nn

from accessmix.core.compat import torch_private
from accessmix.core.compat.patch import AttributePatch, wrap
from accessmix.core.route_set import RouteSet
from accessmix.core.state import SavedCursors, here, lock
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

    def starts(self, generator: object) -> SavedCursors:
        """The cursors that a `generate` of `generator` counts anew, each with its start."""
        if not isinstance(generator, nn.Module):
            return []
        routes = self._routes.routes()
        inside = {id(module) for module in generator.modules()}
        if not any(id(route.module) in inside for route in routes):
            return []  # It is another model's, such as the assistant's in assisted decoding.
        starts: SavedCursors = []
        numbers = [
            each for route in routes for each in vars(route).get("call_numbers", {}).values()
        ]
        # One `generate` may call another, as an adapter's calls the model's.
        generate = (numbers and numbers[0].get()[0]) or next(self._generates)
        for route in routes:
            if isinstance(route.tap, CountsCalls) and route.tap.schedule is not None:
                starts += [(each, route.tap.schedule.start) for each in route.call_cursors.values()]
        return starts + [(each, (generate, -1)) for each in numbers]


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
def _swap(positions: SavedCursors) -> SavedCursors:
    """Move the cursors to `positions`, and return where they stood."""
    here.state.log.drain()  # Records that wait there are still to get the numbers of their calls.
    before: SavedCursors = [(cursor, cursor.get()) for cursor, _ in positions]
    for cursor, position in positions:
        cursor.set(position)
    return before


@torch_private.no_graph_of_its_own
def _generate_counting_anew(
    generate: Callable[..., object], model: object, /, *args: object, **kwargs: object
) -> object:
    outside = _swap(_starts(model))
    try:
        return generate(model, *args, **kwargs)
    finally:
        _swap(outside)


class _CountedStream(Generator[object, object, object]):
    """Its count holds only while it runs, since other calls may come between its steps."""

    def __init__(self, stream: Generator[object, object, object], starts: SavedCursors) -> None:
        self._stream = stream
        self._positions = starts

    def _step(self, resume: Callable[..., object], *args: object) -> object:
        outside = _swap(self._positions)
        try:
            return resume(*args)
        finally:
            self._positions = _swap(outside)

    def send(self, value: object) -> object:
        return self._step(self._stream.send, value)

    def throw(self, *error: Any) -> object:
        return self._step(self._stream.throw, *error)


def _stream_counting_anew(
    generate: Callable[..., Any], model: object, /, *args: object, **kwargs: object
) -> Generator[object, object, object]:
    return (yield from _CountedStream(generate(model, *args, **kwargs), _starts(model)))
