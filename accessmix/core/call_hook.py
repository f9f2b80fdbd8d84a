"""`CallHook` is all that scopes put on a module: a few instance attributes that take over its call.

Forward hooks would not do. Compiled code ignores those that come after its first call, and
`deepcopy` and pickle would copy them. These attributes are gone when the last scope closes.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core import dispatch
from accessmix.core.forwards import (
    HOOK_ATTRIBUTE,
    ClassCache,
    in_the_place_of,
    is_from_hook,
    is_watching,
    watching_forward,
)
from accessmix.core.module_call import signature_of
from accessmix.core.route_table import Routes, RouteTable, RouteTables, TracedRouteTables
from accessmix.core.sites.tree import ROUTES_ATTRIBUTE, only_holds_modules
from accessmix.core.state import ThreadState, here
from accessmix.core.taps import Route
from accessmix.engines.execution_mode import ORDINARY, current_mode
from accessmix.engines.function_mode import run_with
from accessmix.engines.module_classes import engine_hooks
from accessmix.engines.operators import raise_when_run
from accessmix.errors import AccessError
from accessmix.torch_private import CALL_OVERRIDE, CALL_WITH_HOOKS, OLD_DYNAMO, REPLICATE
from accessmix.torch_private.plain_calls import only_calls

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
    """What `module` is between scopes. Another thread may still be on its way into `call`."""
    attributes: dict[str, object]
    first_table: RouteTable
    """That of `first_thread`."""

    def __init__(self, module: nn.Module, tables: RouteTables | TracedRouteTables) -> None:
        self.module = module
        self.tables = tables
        self.compiled_call = module.__dict__.get(CALL_OVERRIDE)  # `module.compile()` sets this.
        self.tables_in_use: tuple[RouteTable, ...] = ()
        self.lone_observer: Route | None = None
        """If set, eager code has put nothing here but this route to an observer of the output."""
        self.first_thread: ThreadState | None = None
        """The one that attached the hook. It is set before `lone_observer`, and read after it."""
        self.forward: MethodType | None = None
        self.is_method = True  # A class may have a static method as its `forward`.
        self.watching_forward: Callable[..., object] | None = None
        self.has_extras = False  # If set, `detach` looks for all of `_ATTRIBUTES`.

    @torch_private.no_graph_of_its_own
    def call(self, /, *args: object, **kwargs: object) -> object:
        """What `module(...)` runs."""
        state, run = here.state, self.compiled_call
        if state.watch is not None:  # The caller's own functions are watched, and not these.
            return run_with(None, self.call, args, kwargs)
        if not is_dynamo_compiling() and run is None and (route := self.lone_observer) is not None:
            # Nearly every captured tensor comes this way, which skips two calls that do nothing.
            module, forward = self.module, self.forward
            is_plain = self.first_thread is state and self.is_method and current_mode() is ORDINARY
            if is_plain and forward is not None and only_calls(module, forward):
                table = self.first_table
                was_in_call, table.in_call = table.in_call, True
                try:
                    if len(args) == 1 and not kwargs:  # A call with no unpacking runs faster.
                        output = type(module).forward(module, args[0])
                    else:
                        output = type(module).forward(module, *args, **kwargs)
                finally:
                    table.in_call = was_in_call
                if type(output) is Tensor and route.tap.take_output(state, route, output):
                    return output
                return dispatch.observe(state, ORDINARY, route, output)
        table = self.tables.table
        if run is None:
            run = getattr(self.module, CALL_WITH_HOOKS)
        edits = _edits_before_hooks(self.module, table) if table.edits else ()
        if (table.functions or edits) and not is_dynamo_compiling():
            self.watch_forward()  # The user may have replaced `forward` since the scope opened.
        return dispatch.call_module(table, run, args, kwargs, edits)

    def attributes_in_trace(self) -> dict[str, object]:
        """What traced code sets on a module. Nothing copies or compiles it there."""
        self.watching_forward = watching_forward(self.module, self.tables, self.module.forward)
        return {HOOK_ATTRIBUTE: self, CALL_OVERRIDE: self.call, "forward": self.watching_forward}

    def attach(self, module: nn.Module, table: RouteTable, classes: ClassCache) -> None:
        attributes = module.__dict__
        self.module, self.compiled_call = module, attributes.get(CALL_OVERRIDE)
        self.tables_in_use = (table,)
        attributes |= self.attributes
        forward, self.is_method, copies_itself = classes[type(module)]
        # Dynamo skips `__call__` where it can, unless the instance has a `forward` of its own.
        if "forward" not in attributes:
            self.forward = attributes["forward"] = MethodType(forward, module)
        else:
            self.watch_forward()
        if copies_itself:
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
            module.__dict__["forward"] = self.watching_forward

    def set_extra(self, name: str, value: object) -> None:
        """Set an attribute that only some modules need."""
        self.has_extras = True
        self.module.__dict__[name] = value

    def detach(self) -> None:
        """After an interrupt, it can be called again."""
        self.lone_observer = self.first_thread = None
        attributes = self.module.__dict__
        forward = attributes.get("forward", self)
        if forward is self.watching_forward:
            # Unless it is the plain function, what it wraps is this hook's own `forward`.
            wrapped = attributes["forward"].__wrapped__ if is_watching(forward) else self.forward
            forward = attributes["forward"] = wrapped
        if forward is self.forward:  # The user may have replaced it.
            del attributes["forward"]
        try:
            del attributes[HOOK_ATTRIBUTE], attributes[CALL_OVERRIDE], attributes[REPLICATE]
            del attributes["__reduce_ex__"], attributes["compile"]
        except KeyError:  # An interrupt has left only some of them.
            self.has_extras = True
        if self.has_extras:
            for name in _ATTRIBUTES:
                attributes.pop(name, None)
        if self.compiled_call is not None:
            attributes[CALL_OVERRIDE] = self.compiled_call
        self.module, self.forward, self.tables_in_use = self.weak_module, None, ()
        self.compiled_call = self.watching_forward = None

    def guard_deepcopy(self) -> None:
        """A class with its own `__deepcopy__`, as a parametrized one is, bypasses pickling."""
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
        attributes[CALL_OVERRIDE] = self.compiled_call
        try:
            type(self.module).compile(self.module, *args, **kwargs)
        finally:
            self.compiled_call, attributes[CALL_OVERRIDE] = attributes[CALL_OVERRIDE], self.call


@torch_private.no_graph_from_here
def _edits_before_hooks(module: nn.Module, table: RouteTable) -> Routes:
    """All edits of the output, if a forward hook may read that. Otherwise they can wait."""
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
    state = here.state
    for route in routes:
        module = route.module
        hook = _hooks.get(id(module)) or _new_hook(module)
        table = hook.tables.table
        tables[route] = (hook, table)
        if not hook.tables_in_use:
            hook.attach(module, table, classes)
            # This is the commonest case, and needs nothing more.
            if route.list_name == "outputs" and not route.tap.needs_call:
                hook.first_thread, hook.first_table = state, table
                table.outputs, hook.lone_observer = (route,), route
                continue
        hook.lone_observer = None
        if table not in hook.tables_in_use:
            hook.tables_in_use += (table,)
        table.add(route)
        if table.edits:
            table.engine_hooks, table.is_parallel = engine_hooks(module)
        if table.names:
            hook.set_extra(ROUTES_ATTRIBUTE, hook.tables)
        if table.functions:
            hook.watch_forward()
        if table.inputs or table.calls:
            table.signature = signature_of(module)


def disconnect_routes(tables: Tables) -> None:
    """Take routes out of their tables, and the hook off each module that has none left."""
    for route, (hook, table) in tables.items():
        if hook.lone_observer is route and hook.tables_in_use[0] is table:
            table.outputs = ()
            hook.detach()
            continue
        table.remove(route)
        if not table.is_empty():
            continue
        if len(hook.tables_in_use) == 1 and hook.tables_in_use[0] is table:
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
