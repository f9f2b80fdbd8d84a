"""The two kinds of `forward` that a `CallHook` puts on a module."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType, MethodType

from torch import nn
from torch.compiler import is_dynamo_compiling

from accessmix.core.compat import torch_private
from accessmix.core.compat.torch_private import CALL_WITH_HOOKS
from accessmix.core.functions.watch import run_watched
from accessmix.core.route_table import RouteTables, TracedRouteTables

HOOK_ATTRIBUTE = "_accessmix_hook"

Forward = Callable[..., object]

_forwards: dict[type, Forward] = {}
"""Only for classes that a Python module holds anyway. One made for a layer may hold that layer."""


class ClassCache(dict[type[nn.Module], tuple[Forward, bool, bool]]):
    """For each class: the `forward` that its instances get, whether its own is a plain method, and
    whether it has a `__deepcopy__`. A class may be patched, so each opening of a scope has one.
    """

    def __missing__(self, cls: type[nn.Module]) -> tuple[Forward, bool, bool]:
        for base in cls.__mro__:
            if (defined := vars(base).get("forward")) is not None:
                break
        is_method = not isinstance(defined, (staticmethod, classmethod))
        forward = _forwards.get(cls)
        if forward is None or forward.__wrapped__ is not defined:  # type: ignore[attr-defined]
            forward = _forward_of_class(cls, is_method)
            if is_method and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
                _forwards[cls] = forward
        self[cls] = (forward, is_method, hasattr(cls, "__deepcopy__"))
        return self[cls]


def _forward_of_class(cls: type[nn.Module], is_method: bool) -> Forward:
    """A method that calls whatever `forward` the class has by then, and has its signature."""

    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if not is_dynamo_compiling() and sys._getframe(1).f_code.co_name != CALL_WITH_HOOKS:
            _note_direct_call(self)
        if not is_method:
            return type(self).forward(*args, **kwargs)
        if len(args) == 1 and not kwargs:
            return type(self).forward(self, args[0])
        return type(self).forward(self, *args, **kwargs)

    if str(getattr(cls.forward, "__module__", "")).startswith("torch.nn."):
        forward.__code__ = _in_torchs_folder(forward.__code__)
    return functools.update_wrapper(
        torch_private.no_graph_of_its_own(forward), cls.forward, updated=()
    )


@functools.cache
def _in_torchs_folder(code: CodeType) -> CodeType:
    """`torch.compile` starts no graph in one of torch's own layers, so it wraps such a layer in a
    function. It knows them by the file of their `forward`, and would find nothing to compile.
    """
    return code.replace(co_filename=os.path.join(os.path.dirname(nn.__file__), "<accessmix>"))


def watching_forward(
    module: nn.Module, tables: RouteTables | TracedRouteTables, forward: Forward
) -> Forward:
    """For a module with function sites: it runs `forward` under a `Watch`."""

    def watching(*args: object, **kwargs: object) -> object:
        routes = tables.table.functions
        if routes:
            return run_watched(module, routes, forward, args, kwargs)
        return forward(*args, **kwargs)

    return watching


def in_the_place_of(inner: Forward, watching: Forward, own: MethodType | None) -> Forward:
    """`watching`, made to look like the `forward` that it wraps, which may be the hook's `own`."""
    if own is None or inner is not own or own.__code__ is not _in_torchs_folder(_FORWARD_CODE):
        return functools.update_wrapper(watching, inner, updated=())
    module = own.__self__
    method = _as_torchs_method(watching)
    return MethodType(functools.update_wrapper(method, inspect.unwrap(own), updated=()), module)


def _as_torchs_method(watching: Forward) -> Forward:
    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        return watching(*args, **kwargs)

    forward.__code__ = _in_torchs_folder(forward.__code__)
    return torch_private.no_graph_of_its_own(forward)


# Code objects are equal whatever file they name, so this stands for that in torch's folder too.
_FORWARD_CODE = _forward_of_class(nn.Module, is_method=True).__code__
_METHOD_CODES = (_FORWARD_CODE, _as_torchs_method(print).__code__)
# The mark is on the code that all these functions share. Traced code couldn't set it.
_WATCHING_CODE = torch_private.no_graph_of_its_own(
    watching_forward(nn.Module(), TracedRouteTables(), print)
).__code__


def is_watching(forward: object) -> bool:
    """Whether it is a function that wraps another `forward`, which is its `__wrapped__`."""
    return getattr(forward, "__code__", None) is _WATCHING_CODE


def is_from_hook(forward: object) -> bool:
    code = getattr(getattr(forward, "__func__", None), "__code__", None)
    return code in _METHOD_CODES or is_watching(forward)


@torch_private.no_graph_from_here
def _note_direct_call(module: nn.Module) -> None:
    """Unless it is part of `module(x)`, this is a `module.forward(x)`, which no tap sees."""
    hook = module.__dict__.get(HOOK_ATTRIBUTE)
    if hook is None:
        return
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code is hook.call.__code__ and frame.f_locals["self"] is hook:
            return
        frame = frame.f_back
    table = hook.tables.table
    for route in table.inputs + table.outputs:
        route.was_bypassed = True
