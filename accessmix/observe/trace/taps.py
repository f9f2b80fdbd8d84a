"""The taps of a trace. They write no records: a trace is never compiled or recomputed."""

from __future__ import annotations

from torch import Tensor

from accessmix.core.module_call import ModuleCall
from accessmix.core.sites import function_keys
from accessmix.core.sites.function_keys import ARGUMENTS, SCORES, WEIGHTS
from accessmix.core.sites.function_names import ATTENTION
from accessmix.core.taps import CallTap, Observer, Route, SiteRecord
from accessmix.engines.tensors import shape_of
from accessmix.observe.trace.row import Row, columns


class FollowCalls(CallTap[SiteRecord]):
    pausable = False

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.stack: list[Row] = []
        self.failed: tuple[BaseException, Row] | None = None

    def enter(self, route: Route, call: ModuleCall) -> None:
        self.rows.append(Row(route.path, route.module, len(self.stack), 0, *columns(call.inputs())))
        self.stack.append(self.rows[-1])

    def leave(self, route: Route, output: object) -> None:
        row = self.stack.pop()
        row.outputs, row.output_dtypes, row.output_keys = columns(output)

    def fail(self, route: Route, error: BaseException) -> None:
        if self.stack and self.stack[-1].module is route.module:
            row = self.stack.pop()
            if (
                self.failed is None or self.failed[0] is not error
            ):  # The innermost call comes first.
                self.failed = (error, row)


class FollowNames(Observer[SiteRecord]):
    pausable = False

    def __init__(self, calls: FollowCalls) -> None:
        self.calls = calls

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        if not self.calls.stack:  # The traced method itself has registered it.
            return
        own = [row for row in self.calls.stack if row.module is route.module]
        # Outside its own call, as from a method that its parent called, the name needs its path.
        row, name = (own[-1], key) if own else (self.calls.stack[-1], route.site(key))
        if name not in row.registered:
            row.registered.append(name)


class FollowFunctions(Observer[SiteRecord]):
    """Gets the tensors of each function call one by one, and gathers them into the call's row."""

    pausable = False

    def __init__(self, calls: FollowCalls) -> None:
        self.calls = calls
        self._latest: dict[str, Row] = {}

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        site = function_keys.parsed(key)
        path, key, is_input = route.site(site.calls), ".".join(site.keys), site.part == ARGUMENTS
        row = self._latest.get(path)
        # The same number comes again in the module's next call.
        if row is None or (
            (row.outputs or key in row.input_keys) if is_input else key in row.output_keys
        ):
            row = Row(path, route.module, len(self.calls.stack), 0, [], [], [])
            row.function = site.function
            row.registered = [SCORES[1:], WEIGHTS[1:]] if site.function == ATTENTION else []
            self._latest[path] = row
            self.calls.rows.append(row)
        (row.inputs if is_input else row.outputs).append(shape_of(tensor))
        (row.input_dtypes if is_input else row.output_dtypes).append(tensor.dtype)
        (row.input_keys if is_input else row.output_keys).append(key)

    def drop_needless_numbers(self) -> None:
        """`@softmax` says as much as `@softmax.0`, if the module never makes a second such call."""
        repeated = {path.rpartition(".")[0] for path in self._latest if not path.endswith(".0")}
        for row in self.calls.rows:
            if row.function is not None and row.path.rpartition(".")[0] not in repeated:
                row.path = row.path.rpartition(".")[0]
