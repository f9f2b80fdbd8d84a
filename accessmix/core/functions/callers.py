"""Whether a function is called by a module's own code, read off the stack.

A module's descendants have hooks, which turn the watching off. This finds what no hook can: a
module that was passed as an argument, a direct `child.forward(x)`, the inside of a custom autograd
function or of `vmap`, and a compiled graph, whose operations were seen already when it was traced.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType

from torch import Tensor, fx, is_inference_mode_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.utils import checkpoint

from accessmix import torch_private
from accessmix.engines import function_mode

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
    """torch calls `x.view_as(x)` on an input that an autograd function, or a checkpoint, returns.

    From torch 2.14 on, no frame on the stack shows that.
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
    """As in `nn.Softmax(-1)(x)`. Such a module has no path, so its work counts as its caller's."""
    is_graph = isinstance(module, fx.GraphModule)
    return _holds_nothing(module) and id(module) not in _in_a_model and not is_graph


def _holds_nothing(module: nn.Module) -> bool:
    if torch_private.children(module) or torch_private.own_buffers(module):
        return False
    return next(module.parameters(recurse=False), None) is None
