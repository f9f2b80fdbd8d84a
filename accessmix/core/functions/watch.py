"""`Watch` follows one call of a module's `forward`, and finds the function calls that are sites.

Whether a function is called by the module's own code is read off the stack. A module's descendants
have hooks, which turn the watching off, but the stack shows what no hook can: a module that was
passed as an argument, a direct `child.forward(x)`, the inside of a custom autograd function or of
`vmap`, and a compiled graph, whose operations were seen already when it was traced.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, is_inference_mode_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.utils import checkpoint

from accessmix import torch_private
from accessmix.core.dispatch import Routes
from accessmix.core.functions import attention
from accessmix.core.functions.attention import multi_head
from accessmix.core.functions.call import (
    CallSites,
    EditedView,
    Function,
    arguments_of,
    catch_up_views,
    finish_views,
)
from accessmix.core.sites import functions, nested
from accessmix.core.sites.functions import ATTENTION, MULTI_HEAD
from accessmix.engines import function_mode
from accessmix.engines.function_mode import changing_state, run_with

_ENTRY = function_mode.run_with.__code__
_METHODS = ("forward", "backward", "setup_context", torch_private.CALL_WITH_HOOKS)
_REGISTER = "register_accessible_tensor"

_in_a_model: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The modules that hold nothing and are known to have a path, by their ids."""

Caller = tuple[CodeType, Callable[[str], object]]
"""A function that is running, and a way to read its variables."""


def is_own_call(module: nn.Module) -> bool:
    if is_dynamo_compiling():
        return _is_own_in_trace()
    return _is_own(module, _callers(sys._getframe(1)))


def is_made_by_autograd(name: str, args: tuple[object, ...]) -> bool:
    """Whether this is torch's `x.view_as(x)` on an input that an autograd function returns.

    A checkpoint is such a function too. From torch 2.14 on, no frame on the stack shows the call.
    """
    if name != "view_as" or is_dynamo_compiling() or args[0] is not args[-1]:
        return False
    return not (torch_private.outside_autograd_function() or is_inference_mode_enabled())


@torch_private.run_while_tracing
def _is_own_in_trace() -> bool:
    callers = torch_private.traced_callers()
    return _is_own(callers[0][1]("module"), callers)


def _callers(frame: FrameType | None) -> Iterator[Caller]:
    while frame is not None:
        yield frame.f_code, lambda name, frame=frame: frame.f_locals.get(name)  # type: ignore[misc]
        frame = frame.f_back


def _is_own(module: object, callers: Iterable[Caller]) -> bool:
    for code, variable in callers:
        if code is _ENTRY:
            break
        if code.co_name == _REGISTER or code.co_filename.startswith(torch_private.GRAPH_RUNNERS):
            return False
        if code is Tensor.__iter__.__code__:  # Compiled code loops over a tensor without `unbind`.
            return False
        if code.co_name in _METHODS and code.co_filename != checkpoint.__file__:
            first = code.co_varnames[0] if code.co_argcount else ""
            owner = variable(first)
            if isinstance(owner, nn.Module):
                if owner is not module and not _is_only_a_function(owner):
                    return False
            # A local function may have been assigned to `module.forward`.
            elif first == "ctx" or not code.co_flags & inspect.CO_NESTED:
                return False
    return True


def note_modules_of(model: nn.Module) -> None:
    _in_a_model.update({id(module): module for module in model.modules() if _holds_nothing(module)})


def _is_only_a_function(module: nn.Module) -> bool:
    """Whether `module` has no path, as in `nn.Softmax(-1)(x)`, so that its work is its caller's."""
    is_graph = isinstance(module, fx.GraphModule)
    return _holds_nothing(module) and id(module) not in _in_a_model and not is_graph


def _holds_nothing(module: nn.Module) -> bool:
    if torch_private.children(module) or torch_private.own_buffers(module):
        return False
    return next(module.parameters(recurse=False), None) is None


@torch_private.no_graph_of_its_own
def run_watched(
    module: nn.Module, routes: Routes, forward: Callable[..., object], args: Any, kwargs: Any
) -> object:
    watch = _begin(module, routes, args, kwargs)
    output = run_with(watch, forward, args, kwargs)
    if watch.edited_views:
        changing_state(finish_views, watch.edited_views, output)
    changing_state(watch.note_what_was_called)
    return output


@torch_private.no_graph_from_here
def _begin(module: nn.Module, routes: Routes, args: Any, kwargs: Any) -> Watch:
    if is_dynamo_compiling():
        function_mode.hold_during_trace()
        return Watch(module, routes, packed_group=1)  # transformers packs no heads there.
    function_mode.patch.catch_up()
    return Watch(module, routes, _packed_group(module, args, kwargs))


def _packed_group(module: nn.Module, args: Any, kwargs: Any) -> int:
    """How many heads may pass as the queries of one in this call; see `attention.unpack_heads`."""
    group = vars(module).get("num_key_value_groups")
    if not isinstance(group, int) or group < 2:
        return 1
    inputs = nested.tensors((kwargs.get("hidden_states"), args))
    return group if inputs and inputs[0].shape[1:-1] == (1,) else 1


class Watch:
    def __init__(self, module: nn.Module, routes: Routes, packed_group: int) -> None:
        self._module = module
        self._routes = routes
        self._packed_group = packed_group
        self._counts: dict[str, int] = {}
        """How often each function has been called so far."""
        self.edited_views: list[EditedView] = []

    def copy(self) -> Watch:
        """A copy of the counts, by which a checkpoint inside the module numbers its calls again."""
        twin = Watch(self._module, self._routes, self._packed_group)
        twin._counts = dict(self._counts)
        return twin

    def is_in_own_code(self) -> bool:
        return is_own_call(self._module)

    def note_what_was_called(self) -> None:
        """Note the called functions on the routes, for the error if a selector yields nothing."""
        for route in self._routes:
            if is_dynamo_compiling():  # Reading the old value would add a guard.
                route.called = tuple(self._counts)
            elif not route.fired or len(route.patterns) > 1:
                route.called = tuple(dict.fromkeys((*(route.called or ()), *self._counts)))

    def on_call(self, function: Function, args: Any, kwargs: Any) -> object:
        """Call `function`. torch has taken the mode off its stack for that long."""
        if is_dynamo_compiling():
            if torch_private.is_traced_checkpoint(function):
                # Dynamo shows a checkpoint to the mode as one call, with its function inside.
                return function(lambda *a, **k: run_with(self, args[0], a, k), *args[1:], **kwargs)
            if function is Tensor.unflatten:  # Dynamo fails on this method when a mode calls it.
                function = torch.unflatten
        name, in_place = functions.describe(getattr(function, "__name__", ""))
        if not name or not self.is_in_own_code() or is_made_by_autograd(name, args):
            return function(*args, **kwargs)
        if not self.edited_views:
            return self._call(name, in_place, function, args, kwargs)
        # A child may have written to a view since the last call, and may read after this one.
        changing_state(catch_up_views, self.edited_views, (args, kwargs))
        result = self._call(name, in_place, function, args, kwargs)
        changing_state(catch_up_views, self.edited_views, None)
        return result

    def _call(
        self, name: str, in_place: bool, function: Function, args: Any, kwargs: Any
    ) -> object:
        sites = self._next_call(name)
        run = function
        if name == MULTI_HEAD:
            inside = self._next_call(ATTENTION)
            if inside.by_part:
                run = lambda *a, **k: multi_head(inside, *a, **k)  # noqa: E731
        if not sites.by_part and run is function:
            return function(*args, **kwargs)
        # Taps may call modules and checkpoints, which must not take themselves to be watched.
        if name == ATTENTION:
            return run_with(None, self._attention, (sites, function, args, kwargs), {})
        call = arguments_of(function, args, kwargs)
        result = run_with(None, sites.call, (run, call, in_place), {})
        if sites.edited_views:
            changing_state(self._note_views, sites.edited_views)
        return result

    def _note_views(self, views: list[EditedView]) -> None:
        self.edited_views = [*self.edited_views, *views]

    def _next_call(self, name: str) -> CallSites:
        return CallSites(self._routes, name, changing_state(self._count, name))

    def _count(self, name: str) -> int:
        number = self._counts.get(name, 0)
        self._counts[name] = number + 1
        return number

    def _attention(self, sites: CallSites, kernel: Function, args: Any, kwargs: Any) -> object:
        call = arguments_of(kernel, args, kwargs)
        if self._packed_group == 1 or not self._has_packed_heads(call.inputs()):
            return sites.call(lambda *a, **k: attention.attend(sites, kernel, *a, **k), call)

        def packing(*args: Any, **kwargs: Any) -> Any:
            return attention.on_packed_heads(kernel, *args, **kwargs)

        inputs: dict[str, Any] = {**call.inputs(), "enable_gqa": True}
        inputs["query"] = attention.unpack_heads(inputs["query"])
        if inputs.get("attn_mask") is not None and inputs["attn_mask"].shape[1] > 1:
            inputs["attn_mask"] = attention.unpack_heads(inputs["attn_mask"])
        result: Tensor = sites.call(
            lambda **k: attention.attend(sites, packing, **k), arguments_of(kernel, (), inputs)
        )
        return result.reshape(*inputs["key"].shape[:2], self._packed_group, -1)

    def _has_packed_heads(self, inputs: dict[str, Any]) -> bool:
        query: Tensor = inputs["query"]
        key: Tensor = inputs["key"]
        return query.dim() == 4 and query.shape[1:3] == (key.shape[1], self._packed_group)
