"""Dynamo shows a function mode fewer functions than eager code does: not `F.pad`, for one.

A site would then be missing in compiled code, or its calls would have other numbers. So the rest
are added to Dynamo's list while anything watches functions. Dynamo 2.14 also hides `x[i] = y`.
"""

from __future__ import annotations

import functools
import inspect

import torch
import torch.nn.functional as F

from accessmix import torch_private
from accessmix.core.state import lock
from accessmix.engines.patch import AttributePatch, Override, Patch, wrap


@functools.cache
def _seen_in_eager_code() -> frozenset[object]:
    found: set[object] = {F.sigmoid, F.tanh}  # Each of these calls the method of the same name.
    for name, value in (*vars(torch).items(), *vars(F).items(), *torch_private.nn_builtins()):
        is_operator = inspect.isbuiltin(value) and hasattr(torch.ops.aten, value.__name__)
        is_overridable = (
            inspect.isfunction(value) and "handle_torch_function" in value.__code__.co_names
        )
        if (is_operator or is_overridable) and not name.startswith(("_", "is_", "sym_")):
            found.add(value)
    return frozenset(found)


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
        """Dynamo may have been imported since the patch was installed."""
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
