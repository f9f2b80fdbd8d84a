"""`CallHook` is all that scopes put on a module: a few instance attributes that take over its call.

Forward hooks would not do. Compiled code ignores those that come after its first call, and
`deepcopy` and pickle would copy them. These attributes are gone when the last scope closes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, MethodType, SimpleNamespace
from typing import Any, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core import dispatch
from accessmix.core.dispatch import Routes, RouteTable, RouteTables, TracedRouteTables, call_forward
from accessmix.core.functions.watch import run_watched
from accessmix.core.module_call import signature_of
from accessmix.core.sites.tree import ROUTES_ATTRIBUTE, only_holds_modules
from accessmix.core.state import here
from accessmix.core.taps import EDIT, EDIT_GRADIENT, Route
from accessmix.engines.bytecode import IN_TORCH
from accessmix.engines.function_mode import run_with
from accessmix.engines.graphs import raise_when_run
from accessmix.engines.module_classes import engine_hooks
from accessmix.errors import AccessError
from accessmix.torch_private import (
    CALL_OVERRIDE,
    CALL_WITH_HOOKS,
    OLD_DYNAMO,
    REPLICATE,
    only_calls,
)

HOOK_ATTRIBUTE = "_accessmix_hook"

Forward = Callable[..., object]

_forwards: dict[type, Forward] = {}
"""Our `forward` for each class that a Python module holds. One made for a layer may hold that."""


class ClassCache(dict[type[nn.Module], tuple[Forward, bool, bool]]):
    """What a hook has to know of each class. A class may be patched, so each scope reads it anew.

    That is the `forward` that its instances get, whether its own is a plain method, and whether
    the usual attributes will do.
    """

    def __missing__(self, cls: type[nn.Module]) -> tuple[Forward, bool, bool]:
        for base in cls.__mro__:
            if (method := vars(base).get("forward")) is not None:
                break
        is_method = not isinstance(method, (staticmethod, classmethod))
        forward = _forwards.get(cls)
        if forward is None or forward.__wrapped__ is not method:  # type: ignore[attr-defined]
            forward = _forward_of_class(cls, is_method)
            if is_method and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
                _forwards[cls] = forward
        self[cls] = (forward, is_method, not (hasattr(cls, "__deepcopy__") or OLD_DYNAMO))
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
    """Have Dynamo start no graph in `function`'s inner functions. A trace can't mark them."""
    for code in function.__code__.co_consts:
        if isinstance(code, CodeType):
            torch_private.no_graph_of_its_own(SimpleNamespace(__code__=code))  # type: ignore[type-var]


@functools.cache
def _in_torchs_folder(code: CodeType) -> CodeType:
    """A copy of `code` that claims to be from torch's folder.

    `torch.compile` starts no graph in one of torch's own layers, so it wraps such a layer in a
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
    """Whether `forward` is from `watching_forward`, so that its `__wrapped__` is another one."""
    return getattr(forward, "__code__", None) is _WATCHING_CODE


def is_from_hook(forward: object) -> bool:
    code = getattr(getattr(forward, "__func__", None), "__code__", None)
    return code in _METHOD_CODES or is_watching(forward)


_ATTRIBUTES = (
    *(HOOK_ATTRIBUTE, CALL_OVERRIDE, REPLICATE, "__reduce_ex__", "compile"),
    *(ROUTES_ATTRIBUTE, "__deepcopy__", *["__call__"] * OLD_DYNAMO),  # Only some modules get these.
)

Tables = dict[Route, tuple["CallHook", RouteTable]]
"""The table that each of a scope's routes is in, and the hook that has this table."""

# Making a hook is half the cost of opening a scope, so a module's hook is kept, by the module's id,
# for as long as that lives.
_hooks: dict[int, CallHook] = {}


class CallHook:
    weak_module: nn.Module
    """The proxy that `module` is between scopes, as another thread may still be entering `call`."""
    attributes: dict[str, object]

    def __init__(self, module: nn.Module, tables: RouteTables | TracedRouteTables) -> None:
        self.module = module
        self.tables = tables
        self.compiled_call = module.__dict__.get(CALL_OVERRIDE)  # `module.compile()` sets this.
        self.tables_in_use: tuple[RouteTable, ...] = ()
        self.forward: MethodType | None = None
        self.is_method = True  # A class may have a static method as its `forward`.
        self.watching_forward: Callable[..., object] | None = None
        self.has_extras = False  # If set, `detach` looks for all of `_ATTRIBUTES`.

    @torch_private.no_graph_of_its_own
    def call(self, /, *args: object, **kwargs: object) -> object:
        """Run one call of the module, with its taps. This is what `module(...)` runs."""
        if here.state.watch is not None:  # The caller's own functions are watched, and not these.
            return run_with(None, self.call, args, kwargs)
        module, table, run = self.module, self.tables.table, self.compiled_call
        edits = _edits_before_hooks(module, table) if table.edits else ()
        is_traced = is_dynamo_compiling()
        if not is_traced:
            if edits or table.functions:
                self.watch_forward()  # The user may have replaced `forward` since the scope opened.
            elif run is None and self.is_method and only_calls(module, self.forward):
                run = MethodType(type(module).forward, module)  # All between would only pass it on.
        if run is None:
            run = getattr(module, CALL_WITH_HOOKS)
        return dispatch.call_module(table, run, args, kwargs, is_traced, edits)

    def attributes_in_trace(self) -> dict[str, object]:
        """The attributes that traced code sets on a module. Nothing copies or compiles it there."""
        self.watching_forward = watching_forward(self.module, self.tables, self.module.forward)
        return {HOOK_ATTRIBUTE: self, CALL_OVERRIDE: self.call, "forward": self.watching_forward}

    def attach(self, module: nn.Module, table: RouteTable, classes: ClassCache) -> None:
        attributes = module.__dict__
        forward, self.is_method, is_usual = classes[type(module)]
        self.module, self.tables_in_use = module, (table,)
        if CALL_OVERRIDE in attributes:
            self.compiled_call, self.has_extras = attributes[CALL_OVERRIDE], True
        attributes |= self.attributes
        # Dynamo skips `__call__` where it can, unless the instance has a `forward` of its own.
        if "forward" not in attributes:
            self.forward = attributes["forward"] = MethodType(forward, module)
        else:
            self.watch_forward()
        if not is_usual:
            self.guard_deepcopy()
            if OLD_DYNAMO:
                self.set_extra("__call__", MethodType(_call_as_usual, module))

    @torch_private.no_graph_from_here
    def watch_forward(self) -> None:
        """Get between the module's hooks and whatever `forward` it has now."""
        module = self.module
        if module.forward is not self.watching_forward and not only_holds_modules(module):
            watching = watching_forward(module, self.tables, module.forward)
            self.watching_forward = in_the_place_of(module.forward, watching, self.forward)
            self.set_extra("forward", self.watching_forward)

    def follow(self, table: RouteTable) -> None:
        """Prepare what the routes in `table` need, other than those to observers of the output."""
        if table.edits:
            table.engine_hooks, table.is_parallel = engine_hooks(self.module)
        if table.names:
            self.set_extra(ROUTES_ATTRIBUTE, self.tables)
        if table.functions:
            self.watch_forward()
        if table.inputs or table.calls:
            table.signature = signature_of(self.module)

    def set_extra(self, name: str, value: object) -> None:
        """Set an attribute that only some modules need."""
        self.has_extras = True
        self.module.__dict__[name] = value

    def detach(self) -> None:
        """Take the hook off its module. After an interrupt, it can be called again."""
        attributes = self.module.__dict__
        try:
            del attributes[HOOK_ATTRIBUTE], attributes[CALL_OVERRIDE], attributes[REPLICATE]
            del attributes["__reduce_ex__"], attributes["compile"]
        except KeyError:  # An interrupt has left only some of them.
            self.has_extras = True
        if self.has_extras:
            self._detach_extras(attributes)
        if attributes.get("forward", self) is self.forward:  # The user may have replaced it.
            del attributes["forward"]
        self.module, self.forward, self.tables_in_use = self.weak_module, None, ()

    def _detach_extras(self, attributes: dict[str, Any]) -> None:
        if attributes.get("forward", self) is self.watching_forward:
            forward = attributes["forward"]
            # Unless it is the plain function, what it wraps is this hook's own `forward`.
            attributes["forward"] = forward.__wrapped__ if is_watching(forward) else self.forward
        for name in _ATTRIBUTES:
            attributes.pop(name, None)
        if self.compiled_call is not None:
            attributes[CALL_OVERRIDE] = self.compiled_call
        self.has_extras = False
        self.compiled_call = self.watching_forward = None

    def guard_deepcopy(self) -> None:
        """Keep the hook out of copies that bypass pickling, as a parametrized module's do."""
        if hasattr(type(self.module), "__deepcopy__"):
            self.set_extra("__deepcopy__", self._deepcopy_without_hook)

    def _reduce_without_hook(self, protocol: int) -> object:
        return _without_hook(type(self.module).__reduce_ex__(self.module, protocol))

    def _deepcopy_without_hook(self, memo: dict[int, object]) -> nn.Module:
        twin: nn.Module = type(self.module).__deepcopy__(self.module, memo)  # type: ignore[attr-defined]
        if is_watching(twin.__dict__.get("forward")):  # A function is shared, and not copied.
            twin.__dict__["forward"] = copy.deepcopy(twin.__dict__["forward"].__wrapped__, memo)
        _strip(twin.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> CallHook:
        return self  # The copy of the module is about to lose it.

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        attributes = self.module.__dict__
        self.set_extra(CALL_OVERRIDE, self.compiled_call)
        try:
            type(self.module).compile(self.module, *args, **kwargs)
        finally:
            self.compiled_call, attributes[CALL_OVERRIDE] = attributes[CALL_OVERRIDE], self.call


@torch_private.no_graph_from_here
def _edits_before_hooks(module: nn.Module, table: RouteTable) -> Routes:
    """The output's edits for `forward` to make: all if a forward hook may read it, else none."""
    has_readers = torch_private.count_forward_hooks(module) > table.engine_hooks
    if not table.is_parallel:
        return table.edits if has_readers or torch_private.has_global_forward_hooks() else ()
    if has_readers:
        raise_when_run(
            f"An edit of {table.edits[0].path!r} wouldn't reach that module's forward hooks, as "
            "its parallel style completes the output in a hook too. Edit the next module's input."
        )
    return ()


def hook_of(module: nn.Module) -> CallHook | None:
    hook: CallHook | None = module.__dict__.get(HOOK_ATTRIBUTE)
    return hook


def is_edited(module: nn.Module, at_inputs: bool = True) -> bool:
    """Whether this thread has an edit of values or gradients open at one of the module's sites."""
    hook = hook_of(module)
    if hook is None:
        return False
    table = hook.tables.table
    routes = (*table.outputs, *table.functions, *table.names, *(table.inputs if at_inputs else ()))
    return any([route.tap.stage in (EDIT, EDIT_GRADIENT) for route in routes])


def has_own_forward(module: nn.Module) -> bool:
    """Whether anything but a scope has put a `forward` on the instance."""
    hook, forward = hook_of(module), module.__dict__.get("forward")
    return forward is not None and (hook is None or hook.forward is None or hook.has_extras)


def _new_hook(module: nn.Module) -> CallHook:
    key = id(module)
    hook = CallHook(module, RouteTables())
    forget = _hooks.pop  # When Python exits, it may clear this file's names before the last module.
    proxy = weakref.proxy(module, lambda _: forget(key, None))
    hook.module = hook.weak_module = cast(nn.Module, proxy)
    hook.attributes = {
        HOOK_ATTRIBUTE: hook,
        CALL_OVERRIDE: hook.call,
        REPLICATE: _refuse_replica,
        "__reduce_ex__": hook._reduce_without_hook,
        "compile": hook._compile,
    }
    _hooks[key] = hook
    return hook


def connect_routes(routes: list[Route], tables: Tables, classes: ClassCache) -> None:
    """Add routes to this thread's tables. Each is noted first, in case of an interrupt."""
    for route in routes:
        module = route.module
        hook = _hooks.get(id(module)) or _new_hook(module)
        table = hook.tables.table
        tables[route] = (hook, table)
        if not hook.tables_in_use:
            hook.attach(module, table, classes)
        elif table not in hook.tables_in_use:
            hook.tables_in_use += (table,)
        if table.add(route):
            hook.follow(table)


def disconnect_routes(tables: Tables) -> None:
    """Take routes out of their tables, and the hook off each module that has none left."""
    for route, (hook, table) in tables.items():
        table.remove(route)
        if not table.is_empty():
            continue
        if hook.tables_in_use == (table,):
            hook.detach()
        else:
            hook.tables_in_use = tuple(other for other in hook.tables_in_use if other is not table)


def is_hook_attribute(name: str, value: object) -> bool:
    """Whether an entry of a module's `__dict__` is one that a hook may have put there."""
    return is_from_hook(value) if name == "forward" else name in _ATTRIBUTES


def _strip(attributes: dict[str, object]) -> None:
    """Take the hook's attributes out of a copy of a module's `__dict__`."""
    if is_watching(attributes.get("forward")):
        attributes["forward"] = attributes["forward"].__wrapped__  # type: ignore[attr-defined]
    for name in [name for name, value in attributes.items() if is_hook_attribute(name, value)]:
        del attributes[name]


def _without_hook(reduced: object) -> object:
    """The result of `__reduce_ex__`, whose state or arguments hold the module's `__dict__`."""
    if type(reduced) is tuple:
        return tuple(map(_without_hook, reduced))
    if isinstance(reduced, dict) and HOOK_ATTRIBUTE in reduced:
        reduced = dict(reduced)
        _strip(reduced)
    return reduced


def _call_as_usual(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return type(module).__call__(module, *args, **kwargs)


def _refuse_replica() -> None:
    raise AccessError(
        "nn.DataParallel can't copy a module while a scope is open on it: its replicas run on "
        "other threads. Use DistributedDataParallel."
    )
