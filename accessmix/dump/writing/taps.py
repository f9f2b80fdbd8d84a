"""The dump's taps: one that copies the sites, and one that tells where passes begin and end."""

from __future__ import annotations

import enum

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.capture.reducing import FieldRecord, Reducer
from accessmix.core.keep import KeepOptions, keep
from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites.selectors import Selector, output_of, split_path
from accessmix.core.state import here
from accessmix.core.taps import CallTap, Observer, Route, SiteRecord, TensorRecord
from accessmix.dump.files.values import may_round
from accessmix.dump.writing.passes import Call, current_call
from accessmix.engines.operators import drain_when_run

_ON_THE_CPU = KeepOptions(detach=True, convert_to_cpu=True)


class CopyRecord(SiteRecord):
    """One firing of a site: its tensor, or those that `reduce` made of it."""

    integers: TensorRecord | None = None
    """The site's own tensor, if it holds integers that `reduce` may have rounded."""
    shape: tuple[int, ...] | None = None
    """That of the site's own tensor, if `reduce` was applied to it."""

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
