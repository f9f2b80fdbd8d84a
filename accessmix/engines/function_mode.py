"""The `TorchFunctionMode` through which the functions that a module calls are seen.

It slows down every operation. So it is on torch's stack only while a module with a function
site runs its own code, and is taken off for the calls of that module's children.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from accessmix import torch_private
from accessmix.core.state import Watching, here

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
    watch: Watching | None, function: Callable[..., T], args: tuple[object, ...], kwargs: Any
) -> T:
    """Call `function`, and have `watch` told of the torch functions that it calls, or nobody."""
    outer, (depth_before, depth) = here.state.watch, _depths(watch)
    try:
        changing_state(_switch, watch, depth)
        return function(*args, **kwargs)
    finally:
        changing_state(_switch, outer, depth_before)


@torch_private.no_graph_from_here
def _depths(watch: Watching | None) -> tuple[int, int]:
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


def _switch(watch: Watching | None, depth: int) -> None:
    here.state.watch = watch
    modes = torch_private.function_modes()
    if len(modes) < depth:
        torch_private.push_function_mode(_MODE)
    elif len(modes) > depth and isinstance(modes[-1], _Mode):
        torch_private.pop_function_mode()
