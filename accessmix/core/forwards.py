"""The two kinds of `forward` that a `CallHook` puts on a module.

One is a method in the place of the class's own. The other wraps what the instance has already.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, MethodType, SimpleNamespace

from torch import nn

from accessmix import torch_private
from accessmix.core.dispatch import call_forward
from accessmix.core.functions.watch import run_watched
from accessmix.core.route_table import RouteTables, TracedRouteTables
from accessmix.engines.bytecode import IN_TORCH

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
        def own(*args: object, **kwargs: object) -> object:
            if is_method:
                return type(self).forward(self, *args, **kwargs)
            return type(self).forward(*args, **kwargs)

        hook = self.__dict__.get(HOOK_ATTRIBUTE)
        if hook is None:  # The model has kept this method from a scope that has closed.
            return own(*args, **kwargs)
        return call_forward(hook.tables.table, own, args, kwargs)

    _start_no_graph_inside(forward)
    if str(getattr(cls.forward, "__module__", "")).startswith("torch.nn."):
        forward.__code__ = _in_torchs_folder(forward.__code__)
    return functools.update_wrapper(
        torch_private.no_graph_of_its_own(forward), cls.forward, updated=()
    )


def _start_no_graph_inside(function: Forward) -> None:
    """Traced code couldn't mark the functions that `function` defines, so their code is marked."""
    for code in function.__code__.co_consts:
        if isinstance(code, CodeType):
            torch_private.no_graph_of_its_own(SimpleNamespace(__code__=code))  # type: ignore[type-var]


@functools.cache
def _in_torchs_folder(code: CodeType) -> CodeType:
    """`torch.compile` starts no graph in one of torch's own layers, so it wraps such a layer in a
    function. It knows them by the file of their `forward`, and would find nothing to compile.
    """
    return code.replace(co_filename=IN_TORCH)


def watching_forward(
    module: nn.Module, tables: RouteTables | TracedRouteTables, forward: Forward
) -> Forward:
    """A function around `forward`. If the module has function sites, it runs under a `Watch`."""

    def watched(*args: object, **kwargs: object) -> object:
        return run_watched(module, tables.table.functions, forward, args, kwargs)

    def watching(*args: object, **kwargs: object) -> object:
        table = tables.table
        return call_forward(table, watched if table.functions else forward, args, kwargs)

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
_WATCHING_CODE = watching_forward(nn.Module(), TracedRouteTables(), print).__code__
_start_no_graph_inside(watching_forward)


def is_watching(forward: object) -> bool:
    """Whether it is a function that wraps another `forward`, which is its `__wrapped__`."""
    return getattr(forward, "__code__", None) is _WATCHING_CODE


def is_from_hook(forward: object) -> bool:
    code = getattr(getattr(forward, "__func__", None), "__code__", None)
    return code in _METHOD_CODES or is_watching(forward)
