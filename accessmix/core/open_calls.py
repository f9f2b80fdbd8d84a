"""The calls of chosen modules that are under way when a site fires."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from accessmix.core.module_call import ModuleCall
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Route, SiteRecord

Describe = Callable[[dict[str, object]], Any]
"""A function from a call's arguments, by name, to what is worth keeping of them."""


class Call(SiteRecord):
    """The start or the end of one call of a module."""

    arguments: Any = None
    """What was kept of the call's arguments. It is None for the end of a call."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the tensors that the call returned in a tuple, once it has ended."""


class NoteCalls(CallTap[Call]):
    def __init__(self, describe: Describe, in_trace: OpenCalls | None = None) -> None:
        """Write records to the log, or with `in_trace` hand them to the rest of the same graph."""
        self.describe, self.in_trace = describe, in_trace

    def enter(self, route: Route, call: ModuleCall) -> None:
        record = Call(route, "")
        record.arguments = self.describe(call.inputs())
        self._write(record)

    def leave(self, route: Route, output: object) -> None:
        record = Call(route, "")
        if type(output) is tuple:
            record.shapes = tuple([tuple(t.shape) for t in output if isinstance(t, Tensor)])
        self._write(record)

    def fail(self, route: Route, error: BaseException) -> None:
        self._write(Call(route, ""))

    def _write(self, record: Call) -> None:
        if self.in_trace is None:
            here.state.log.write(record)
        else:
            self.in_trace.on_record(record)


class OpenCalls:
    def __init__(self) -> None:
        self.calls: tuple[Call, ...] = ()
        """The calls that are under way, outermost first."""

    def on_record(self, record: Call) -> None:
        if record.arguments is not None:
            self.calls = (*self.calls, record)
        elif self.calls:
            self.calls[-1].shapes = record.shapes
            self.calls = self.calls[:-1]
