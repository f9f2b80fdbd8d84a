"""What a thread's forward passes see, and the log through which they report.

Traced code reads and writes all of this, which decides its shape: plain attributes under one
`threading.local`, so that Dynamo guards on their values and never on an object's identity.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core import torch_private
from accessmix.errors import AccessError

lock = threading.RLock()  # For changes to models and to torch. A forward pass never takes it.


class Sink(Protocol):
    def receive(self, record: Record, log: Log) -> None: ...
    def describe(self, record: Record) -> str: ...


class Record:
    """One firing of a site."""

    previous: Record
    delivered = False
    carried = False  # Keeps its graph, so wrappers that steer backward have to know of it.
    version: int | None = None  # Set where the tensor was not copied.
    arrival: Any = None  # A CUDA event, while the copy to the CPU is under way.
    extra: Any = None

    def __init__(self, sink: Sink, key: str, tensor: Any) -> None:
        self.sink = sink
        self.key = key
        self.tensor = tensor

    def read(self, site: str) -> Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
            self.arrival = None
        if self.version is not None and self.version != torch_private.version(self.tensor):
            raise AccessError(
                f"The tensor at {site!r} was changed in place after it was recorded with "
                "copy=False. Leave copy on to keep the value that it had at the site."
            )
        tensor: Tensor = self.tensor
        return tensor

    def reroute(self, tensor: Tensor) -> None:
        """Take the same value with another way into the graph."""
        if self.version is not None:
            unchanged = self.version == torch_private.version(self.tensor)
            self.version = torch_private.version(tensor) if unchanged else -1
        self.tensor = tensor


# Ends every chain of records. None would do, but Dynamo guards on the type of what it links to.
NOTHING = Record(None, "", None)  # type: ignore[arg-type]
NOTHING.delivered = True


class Stop(BaseException):
    """Ends a forward pass early. Not an `Exception`, so that a model's handlers let it through."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


class Log:
    """Delivers records in the order in which they were made."""

    def __init__(self, replaying: bool = False) -> None:
        self.replaying = replaying
        self.pending = NOTHING
        # For each wrapper whose forward pass is under way, the records made in it so far.
        self.regions: dict[object, list[Record]] = {}
        self.stops: list[Stop] = []
        self._draining = threading.RLock()

    def write(self, record: Record) -> None:
        if is_dynamo_compiling():
            # A chain that traced code never reads needs no guard. A list would be guarded on its
            # length, and so be compiled again for each block and each call.
            record.previous = self.pending
            self.pending = record
            return
        if self.pending is not NOTHING:
            self.drain()
        if self.regions:
            self._carry(record)
        record.sink.receive(record, self)

    def _carry(self, record: Record) -> None:
        if record.carried and (record.tensor.is_floating_point() or record.tensor.is_complex()):
            for records in list(self.regions.values()):
                records.append(record)

    def drain(self) -> None:
        """Deliver what compiled code has left."""
        with self._draining:
            record, self.pending = self.pending, NOTHING
            newest_first = []
            # A graph that was running during the last drain links to records delivered since.
            while not record.delivered:
                newest_first.append(record)
                record.delivered = True
                record.previous, record = NOTHING, record.previous
            for record in reversed(newest_first):
                self._carry(record)
                record.sink.receive(record, self)

    def begin_region(self, wrapper: object) -> None:
        self.drain()
        self.regions[wrapper] = []

    def end_region(self, wrapper: object) -> list[Record]:
        try:
            self.drain()
        finally:
            records = self.regions.pop(wrapper, [])
        return records

    def stop_if_due(self) -> None:
        # A wrapper that was entered since the scope opened has to finish its pass first.
        for stop in self.stops:
            if len(self.regions) <= stop.depth:
                raise stop


class Switches:
    """The flag and the config, by guid."""

    def __init__(self, enabled: dict[Any, bool], configs: dict[Any, Any]) -> None:
        self.enabled = enabled
        self.configs = configs
        self.any_enabled = any(enabled.values())


class Cell:
    def __init__(self, value: Any) -> None:
        self.value = value


class PerThread(threading.local):
    """A cell for each thread. Dynamo loses a write to the `threading.local` itself."""

    def __init__(self, value: Any) -> None:
        self.cell = Cell(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, ((),)  # Reached through a module's own `__deepcopy__`: no routes.


class Clock:
    """A position that a tap advances. Recomputation turns it back, on whichever thread it runs."""

    def __init__(self, now: Any) -> None:
        self._now = PerThread(now)

    @property
    def now(self) -> Any:
        return self._now.cell.value

    def set(self, now: Any) -> None:
        self._now.cell.value = now


class Connection(Protocol):
    clocks: list[Clock]
    asks_for_names: bool

    def connect(self, state: ThreadState) -> None: ...
    def disconnect(self, state: ThreadState) -> None: ...


switches = Switches({}, {})
_logs: list[tuple[weakref.ref[ThreadState], Log]] = []


class ThreadState:
    def __init__(self) -> None:
        self.log = Log()
        self.connections: tuple[Connection, ...] = ()
        self.asks_for_names = False
        self.paused = False
        self.in_reentrant_checkpoint = False
        self.switches = switches  # Recomputation puts a copy here, as of its forward pass.
        with lock:
            # The log of a thread that has ended stays until it is drained.
            _logs[:] = [
                (owner, log) for owner, log in _logs if owner() or log.pending is not NOTHING
            ]
            _logs.append((weakref.ref(self), self.log))


class _Here(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


here = _Here()


def all_logs() -> list[Log]:
    return [log for _, log in _logs]


class Hold:
    """A change to torch that lasts while anything holds it. `change` returns its own undoing."""

    def __init__(self, change: Callable[[], Callable[[], None]]) -> None:
        self._change = change
        self._undo: Callable[[], None] | None = None
        self._holders: set[object] = set()

    def acquire(self, holder: object) -> None:
        with lock:
            self._holders.add(holder)
            if self._undo is None:
                self._undo = self._change()

    def release(self, holder: object) -> None:
        with lock:
            self._holders.discard(holder)
            if self._undo is not None and not self._holders:
                undo, self._undo = self._undo, None
                undo()


def override(changes: list[tuple[type, str, object]]) -> Callable[[], None]:
    """Set class attributes, and return the function that puts the old ones back."""
    absent = object()
    before = [(cls, name, vars(cls).get(name, absent)) for cls, name, _ in changes]
    for cls, name, value in changes:
        setattr(cls, name, value)

    def undo() -> None:
        for cls, name, value in before:
            if value is absent:
                delattr(cls, name)
            else:
                setattr(cls, name, value)

    return undo
