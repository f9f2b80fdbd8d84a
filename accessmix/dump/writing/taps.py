"""The dump's taps, and which of their records belong to whole passes, so that sites stay aligned.

A pass is an outermost call of a module that is, or contains, a selected one: usually the model, but
a submodule if the user calls that. Its records count only once its end has been seen.
"""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.capture.reducing import FieldRecord, Reducer
from accessmix.core import dispatch
from accessmix.core.keep import KeepOptions, keep
from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites.selectors import Selector, output_of, split_path
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Observer, Route, SiteRecord, TensorRecord
from accessmix.dump.files.values import may_round
from accessmix.engines.graphs import drain_when_run

_MODULE_CALL = dispatch.call_module.__code__


class Call(NamedTuple):
    """One call of a module.

    An interrupt can end a call without any event. Its frame then tells a later call that is inside
    it from one that comes after it. Compiled code has no frame, and reports no inner calls.
    """

    path: str
    frame: FrameType | None = None
    thread: int = 0

    def is_running(self) -> bool:
        if self.frame is None:
            return False
        is_here = self.thread == threading.get_ident()
        frame = sys._getframe() if is_here else sys._current_frames().get(self.thread)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None


def current_call(path: str) -> Call:
    """The innermost call of a module on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return Call(path, frame, threading.get_ident())


class Passes:
    """Gives each record its position. The next pass reuses the positions of one that failed."""

    def __init__(self, commit: Callable[[int], None]) -> None:
        self._commit = commit
        self._outermost: Call | None = None
        self._next = 0
        self._whole = 0  # The number of records in passes that have ended well.
        self._in_batch = False
        self._called: set[str] = set()
        """The paths of the passes that weren't part of a batch."""
        self._has_lost_a_piece = False

    @property
    def may_be_misaligned(self) -> bool:
        """Whether the user has called several submodules one by one, and one has failed."""
        return self._has_lost_a_piece and len(self._called) > 1

    def begin(self, call: Call) -> None:
        if self._outermost is not None:
            if self._outermost.is_running():
                return
            self._drop(self._outermost)
        self._next = self._whole
        self._outermost = call

    def end(self, call: Call) -> None:
        if call == self._outermost:
            self._keep(call.path)

    def fail(self, call: Call) -> None:
        if call == self._outermost:
            self._drop(call)

    def add(self, path: str, writes: Sequence[Callable[[int], None]]) -> None:
        """Have the records of one firing at `path` written: each write gets its position."""
        call = self._outermost
        if call is not None and call.frame is not None and not call.is_running():
            self._drop(call)
        if self._outermost is None:
            self._next = self._whole
        for write in writes:
            write(self._next)
            self._next += 1
        if self._outermost is None:  # Outside any reported call, the firing is a pass by itself.
            self._keep(path)

    def begin_batch(self) -> None:
        """Let the passes from here to `end_batch` count together or not at all."""
        self._in_batch = True

    def end_batch(self, writes: Sequence[Callable[[int], None]]) -> None:
        """Commit the batch, with the `writes` of the records that belong to it and to no pass."""
        for write in writes:
            write(self._whole)
            self._whole += 1
        self._commit(self._whole)
        self._in_batch = False

    def _keep(self, path: str) -> None:
        self._whole = self._next
        self._outermost = None
        if not self._in_batch:
            self._called.add(path)
            self._commit(self._whole)

    def _drop(self, call: Call) -> None:
        if call.path and not self._in_batch:
            self._has_lost_a_piece = True
            self._called.add(call.path)
        self._outermost = None


_ON_THE_CPU = KeepOptions(detach=True, convert_to_cpu=True)


class CopyRecord(SiteRecord):
    """One firing of a site: its tensor, or those that `reduce` made of it."""

    integers: TensorRecord | None = None
    """The site's own tensor, if it holds integers that `reduce` may have rounded."""
    shape: tuple[int, ...] | None = None
    """The shape of the site's own tensor, if `reduce` was applied to it."""

    def __init__(self, route: Route, key: str, copies: list[FieldRecord]) -> None:
        super().__init__(route, key)
        self.copies = copies


class CopyToCpu(Observer[CopyRecord]):
    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def prepare(self, routes: list[Route]) -> None:
        self._reducer.prepare(routes)

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        record = CopyRecord(route, key, self._reducer.records(route, key, tensor, _ON_THE_CPU))
        if self._reducer.function_at(route, key) is not None:
            record.shape = tuple(tensor.shape)
        if any([may_round(tensor.dtype, copy.tensor.dtype) for copy in record.copies]):
            record.integers = TensorRecord(route, key)
            keep(record.integers, tensor, _ON_THE_CPU)
        here.state.log.write(record)


class CallEvent(enum.Enum):
    BEGIN = enum.auto()
    END = enum.auto()
    FAILURE = enum.auto()


class CallRecord(SiteRecord):
    def __init__(self, route: Route, event: CallEvent) -> None:
        super().__init__(route, "")
        self.event = event
        self._call = None if is_dynamo_compiling() else current_call(route.path)

    def call(self) -> Call:
        return self._call or Call(self.route.path)


class ReportCalls(CallTap[CallRecord]):
    def __init__(self) -> None:
        # Compiled code reports only its outermost call. A graph holds whole calls, so this is 0
        # between graphs, and causes no recompilation.
        self._traced_depth = 0

    def enter(self, route: Route, call: ModuleCall) -> None:
        if is_dynamo_compiling():
            self._traced_depth += 1
            if self._traced_depth > 1:
                return
            drain_when_run()
        here.state.log.write(CallRecord(route, CallEvent.BEGIN))

    def leave(self, route: Route, output: object) -> None:
        self._end(route, CallEvent.END)

    def fail(self, route: Route, error: BaseException) -> None:
        # `capture(stop=True)` ends a pass early on purpose, so what it recorded is kept.
        self._end(route, CallEvent.END if isinstance(error, Stop) else CallEvent.FAILURE)

    def _end(self, route: Route, event: CallEvent) -> None:
        if is_dynamo_compiling():
            self._traced_depth = max(self._traced_depth - 1, 0)
            if self._traced_depth:
                return
        here.state.log.write(CallRecord(route, event))


def enclosing_modules(matches: list[Match]) -> list[Selector]:
    """The modules whose call can be a pass: the selected ones, and all above them."""
    paths = {"": None}
    for _, routes in matches:
        for route in routes:
            names = split_path(route.path)
            paths.update(dict.fromkeys(".".join(names[:end]) for end in range(len(names) + 1)))
    return [output_of(path) for path in paths]
