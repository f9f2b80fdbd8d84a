"""What the forward passes of one thread see: its scopes, the flags, and its log.

Traced code reads and writes all of this, which decides its shape. It is plain attributes under one
`threading.local`, so that Dynamo guards on their values and never on an object's identity.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from accessmix.core.log import END_OF_CHAIN, Log

if TYPE_CHECKING:
    from omegaconf import DictConfig

T = TypeVar("T")

lock = threading.RLock()
"""The lock for changes to models and to torch. A forward pass never takes it."""


class Flags:
    """The mixin's flag and config, by guid."""

    def __init__(self, enabled: dict[str, bool], configs: dict[str, DictConfig]) -> None:
        self.enabled = enabled
        self.configs = configs
        self.any_enabled = any(enabled.values())


class _Cell(Generic[T]):
    def __init__(self, value: T) -> None:
        self.value = value


class _CellPerThread(threading.local, Generic[T]):
    # Dynamo loses a write to an attribute of a `threading.local`, so the value is one step away.
    def __init__(self, value: T) -> None:
        self.cell = _Cell(value)


class Cursor(Generic[T]):
    """How far each thread is through a tap's calls.

    A checkpoint saves and restores it, so that `edit(calls=2)` edits the same call when that is
    recomputed.
    """

    def __init__(self, start: T) -> None:
        self._threads = _CellPerThread(start)

    def get(self) -> T:
        return self._threads.cell.value

    def set(self, position: T) -> None:
        self._threads.cell.value = position


SavedCursors = list[tuple[Cursor[Any], object]]
"""Each cursor, and where it stood."""


class RouteSetLike(Protocol):
    """What checkpoints and pipelines need of a `RouteSet`, which is in a higher layer."""

    asks_for_names: bool

    def connect(self, state: ThreadState) -> None: ...
    def disconnect(self, state: ThreadState) -> None: ...
    def save_cursors(self) -> SavedCursors: ...
    def without_a_trace(self) -> AbstractContextManager[None]: ...


class WatchLike(Protocol):
    """What the function mode and a checkpoint need of a `Watch`, which is in a higher layer."""

    def on_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> object: ...
    def copy(self) -> WatchLike: ...
    def is_in_own_code(self) -> bool: ...


global_flags = Flags({}, {})
_logs: list[tuple[weakref.ref[ThreadState], Log]] = []


class ThreadState:
    def __init__(self) -> None:
        self.log = Log()
        self.flags = global_flags
        """The mixin's flags. In a recomputation, a copy of them as its forward pass had them."""
        self.route_sets: tuple[RouteSetLike, ...] = ()
        self.route_sets_after_backward: tuple[RouteSetLike, ...] | None = None
        """The thread's own route sets, while a recomputation's stay connected for the next one."""
        self.asks_for_names = False
        self.watch: WatchLike | None = None
        """The `Watch` of a module with function sites, while that module runs its own code."""
        self.paused = False
        self.in_reentrant_checkpoint = False
        self.infers_shapes = False
        """Whether a pipeline is calling its stages on made-up tensors."""
        with lock:
            # The log of a thread that has ended stays until it is drained.
            _logs[:] = [(t, log) for t, log in _logs if t() or log.pending is not END_OF_CHAIN]
            _logs.append((weakref.ref(self), self.log))


class _Here(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


here = _Here()
"""The holder of each thread's state: `here.state` is that of the thread that reads it."""


def all_logs() -> list[Log]:
    return [log for _, log in _logs]
