"""A port is all that scopes put on a module: a few instance attributes, gone when the last closes.

It takes the place of forward hooks, which compiled code ignores if they come after its first call,
and which `deepcopy` copies.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from accessmix.core import dispatch, torch_private
from accessmix.core.dispatch import Routes
from accessmix.core.selectors import REGISTERED
from accessmix.core.state import Cell, PerThread, ThreadState
from accessmix.core.taps import Route
from accessmix.core.torch_private import CALL, CALL_WITH_HOOKS, REPLICATE
from accessmix.core.tree import NAMES
from accessmix.errors import AccessError

PORT = "_accessmix_port"


def _order(route: Route) -> tuple[int, int]:
    return route.tap.order


class Port:
    """The routes that each thread has on one module."""

    def __init__(self, module: nn.Module, view: Any) -> None:
        self.module = module
        self.view = view
        self.compiled = module.__dict__.get(CALL)  # Set by `module.compile()`.

    @torch_private.no_graph_of_its_own
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self.compiled
        if run is None:
            run = getattr(self.module, CALL_WITH_HOOKS)
        routes = self.view.cell.value
        if not routes:
            return run(*args, **kwargs)
        return dispatch.call(routes, run, args, kwargs)


class SharedPort(Port):
    """The port of eager code, where several scopes and threads may want the same module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, PerThread(()))
        self.cells: dict[ThreadState, Cell] = {}  # So that another thread can close a scope.
        self.attributes: dict[str, Any] = {
            PORT: self,
            CALL: self.call,
            REPLICATE: _refuse_replica,
            "__getstate__": self._state_without_port,
            "compile": self._compile,
        }
        if "forward" not in module.__dict__:
            # Dynamo skips `__call__` where it can, but guards that `forward` is the class's.
            self.attributes["forward"] = module.forward

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name, value in self.attributes.items():
            if attributes.get(name) is value:
                del attributes[name]

    def _state_without_port(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if isinstance(state, dict):
            state = dict(state)
            self._strip(state)
        return state

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        attributes = self.module.__dict__
        type(self.module).compile(self.module, *args, **kwargs)
        if attributes[CALL] is not self.attributes[CALL]:
            self.compiled, attributes[CALL] = attributes[CALL], self.attributes[CALL]

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedPort:
        # Reached through a module's own `__deepcopy__`. The copy gets a port with no routes.
        return SharedPort(copy.deepcopy(self.module, memo))

    def remove(self) -> None:
        attributes = self.module.__dict__
        self._strip(attributes)
        self.attributes = {}  # They refer back to the port.
        if self.compiled is not None:
            attributes.setdefault(CALL, self.compiled)


def _refuse_replica() -> None:
    raise AccessError(
        "nn.DataParallel can't copy a module while a scope is open on it: its replicas run on "
        "other threads. Use DistributedDataParallel."
    )


def add_routes(module: nn.Module, routes: Routes, state: ThreadState) -> None:
    """Call it on the thread that `state` belongs to, with the lock held."""
    attributes = module.__dict__
    port = attributes.get(PORT)
    if port is None or not port.cells:
        port = SharedPort(module)
        attributes.update(port.attributes)
    cell = port.cells[state] = port.view.cell
    for route in routes:
        if route.kind == REGISTERED:
            port.attributes[NAMES] = attributes[NAMES] = port.view
    routes = cell.value + routes
    cell.value = routes if len(routes) == 1 else tuple(sorted(routes, key=_order))


def remove_routes(module: nn.Module, routes: Routes, state: ThreadState) -> None:
    """Safe after an `add_routes` that was interrupted or never ran."""
    port = module.__dict__.get(PORT)
    if port is None:
        return
    cell = port.cells.get(state)
    if cell is not None:
        cell.value = () if cell.value == routes else tuple(r for r in cell.value if r not in routes)
        if not cell.value:
            del port.cells[state]
    if not port.cells:
        port.remove()
