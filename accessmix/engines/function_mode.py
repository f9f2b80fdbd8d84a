"""The `TorchFunctionMode` through which the functions that a module calls are seen.

It slows down every operation. So it is on torch's stack only while a module with a function
site runs its own code, and is taken off for the calls of that module's children.

Dynamo shows a function mode fewer functions than eager code does: not `F.pad`, for one.
A site would then be missing in compiled code, or its calls would have other numbers. So the rest
are added to Dynamo's list while anything watches functions. Dynamo 2.14 also hides `x[i] = y`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from accessmix import torch_private
from accessmix.core.state import WatchLike, here, lock
from accessmix.engines.patch import AttributePatch, Override, Patch, wrap

T = TypeVar("T")


class _Mode(TorchFunctionMode):
    @torch_private.no_graph_from_here
    def __torch_function__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        watch = here.state.watch
        if watch is None:
            return func(*args, **(kwargs or {}))
        return watch.on_call(func, args, kwargs or {})


_MODE = _Mode()


@torch_private.no_graph_of_its_own
def run_with(
    watch: WatchLike | None, function: Callable[..., T], args: tuple[object, ...], kwargs: Any
) -> T:
    """Call `function`, and have `watch` told of the torch functions that it calls, or nobody."""
    outer, (depth_before, depth) = here.state.watch, _depths(watch)
    try:
        changing_state(_switch, watch, depth)
        return function(*args, **kwargs)
    finally:
        changing_state(_switch, outer, depth_before)


@torch_private.no_graph_from_here
def _depths(watch: WatchLike | None) -> tuple[int, int]:
    """How many modes are on torch's stack, and how many there are to be with `watch`."""
    is_ours = [isinstance(mode, _Mode) for mode in torch_private.function_modes()]
    depth = len(is_ours)
    if watch is not None:
        return depth, depth if any(is_ours) else depth + 1
    # Under a mode of the model's own, ours has to stay where it is, and lets all calls pass.
    return depth, depth - 1 if any(is_ours[-1:]) else depth


@torch_private.no_graph_from_here
def changing_state(function: Callable[..., T], *args: object) -> T:
    """Call `function`. In traced code it may then change objects, even inside a checkpoint."""
    if is_dynamo_compiling():
        return torch_private.with_side_effects(function, *args)
    return function(*args)


def _switch(watch: WatchLike | None, depth: int) -> None:
    here.state.watch = watch
    modes = torch_private.function_modes()
    if len(modes) < depth:
        torch_private.push_function_mode(_MODE)
    elif len(modes) > depth and isinstance(modes[-1], _Mode):
        torch_private.pop_function_mode()


@functools.cache
def _seen_in_eager_code() -> frozenset[object]:
    functions: set[object] = {F.sigmoid, F.tanh}  # Each of these calls the method of the same name.
    for name, value in (*vars(torch).items(), *vars(F).items(), *torch_private.nn_builtins()):
        is_operator = inspect.isbuiltin(value) and hasattr(torch.ops.aten, value.__name__)
        is_overridable = (
            inspect.isfunction(value) and "handle_torch_function" in value.__code__.co_names
        )
        if (is_operator or is_overridable) and not name.startswith(("_", "is_", "sym_")):
            functions.add(value)
    return frozenset(functions)


def _item_assignment() -> list[Override]:
    method = torch_private.traced_item_assignment()
    return [] if method is None else [wrap(*method, torch_private.assign_item_through_modes)]


_assignments = AttributePatch(_item_assignment)


class _AllFunctions(Patch):
    _added: frozenset[object] = frozenset()

    def install(self) -> None:
        # Importing Dynamo takes seconds, and a program that hasn't done so compiles nothing yet.
        if not self._added and torch_private.dynamo_is_loaded():
            shown = torch_private.functions_shown_to_modes()
            self._added = _seen_in_eager_code() - shown
            shown.update(self._added)
            _assignments.acquire(self)

    def uninstall(self) -> None:
        _assignments.release(self)
        if self._added:
            torch_private.functions_shown_to_modes().difference_update(self._added)
            self._added = frozenset()

    def catch_up(self) -> None:
        """Install the patch now, if Dynamo has been imported since it was first installed."""
        if not self._added and torch_private.dynamo_is_loaded():
            with lock:
                if self._is_installed:
                    self.install()


patch = _AllFunctions()


@torch_private.run_while_tracing
def hold_during_trace() -> None:
    holder = object()
    patch.acquire(holder)
    patch.catch_up()
    torch_private.call_after_trace(lambda: patch.release(holder))
