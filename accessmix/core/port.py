"""A port is all that scopes put on a module: a few instance attributes, gone when the last closes.

It takes the place of forward hooks, which compiled code ignores if they come after its first call,
and which `deepcopy` copies.
"""

from __future__ import annotations

import copy
import itertools
from types import MethodType
from typing import Any

from torch import nn

from accessmix.core import dispatch, torch_private
from accessmix.core.selectors import OUTPUT, REGISTERED
from accessmix.core.state import Cell, PerThread
from accessmix.core.taps import Route
from accessmix.core.torch_private import CALL, CALL_WITH_HOOKS, OLD_DYNAMO, REPLICATE
from accessmix.core.tree import NAMES
from accessmix.errors import AccessError

PORT = "_accessmix_port"
_ATTRIBUTES = (CALL, REPLICATE, "__getstate__", "compile", NAMES, PORT) + ("__call__",) * OLD_DYNAMO

_idle_views: list[PerThread] = []  # Used again, as making one is a third of the cost of a port.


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
        for route in routes:
            if route.sees_inputs:
                return dispatch.call_with_inputs(routes, route, run, args, kwargs)
        return dispatch.fire(routes, OUTPUT, run(*args, **kwargs), "")


class SharedPort(Port):
    """The port of eager code, where several scopes and threads may want the same module."""

    forward: Any = None
    users = 0  # The routes on it, of all threads.

    def attach(self) -> None:
        attributes = self.module.__dict__
        attributes[PORT] = self
        attributes[CALL] = self.call
        attributes[REPLICATE] = _refuse_replica
        attributes["__getstate__"] = self._state_without_port
        attributes["compile"] = self._compile
        if OLD_DYNAMO:
            attributes["__call__"] = MethodType(_call_as_usual, self.module)
        if "forward" not in attributes:
            # Dynamo skips `__call__` where it can, but guards that `forward` is the class's.
            attributes["forward"] = self.forward = self.module.forward

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name in _ATTRIBUTES:
            attributes.pop(name, None)
        if attributes.get("forward", self) is self.forward:  # Unless it was replaced meanwhile.
            del attributes["forward"]

    def detach(self) -> None:
        attributes = self.module.__dict__
        self._strip(attributes)
        if self.compiled is not None:
            attributes[CALL] = self.compiled
        _idle_views.append(self.view)

    def _state_without_port(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if isinstance(state, dict):
            state = dict(state)
            self._strip(state)
        return state

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        attributes = self.module.__dict__
        attributes[CALL] = self.compiled
        try:
            type(self.module).compile(self.module, *args, **kwargs)
        finally:
            self.compiled, attributes[CALL] = attributes[CALL], self.call

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedPort:
        # Reached through a module's own `__deepcopy__`. The copy gets a port with no routes.
        return SharedPort(copy.deepcopy(self.module, memo), PerThread(()))


def _call_as_usual(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).__call__(module, *args, **kwargs)


def _refuse_replica() -> None:
    raise AccessError(
        "nn.DataParallel can't copy a module while a scope is open on it: its replicas run on "
        "other threads. Use DistributedDataParallel."
    )


def add_routes(routes: list[Route], cells: list[Cell]) -> None:
    """Connect routes for this thread, with the lock held. `cells` gets each one's place."""
    for route in routes:
        attributes = route.module.__dict__
        port = attributes.get(PORT)
        if port is None:
            port = SharedPort(route.module, _idle_views.pop() if _idle_views else PerThread(()))
            port.attach()
        if route.kind == REGISTERED:
            attributes[NAMES] = port.view
        cell = port.view.cell
        cells.append(cell)
        present = cell.value
        added = tuple(sorted((*present, route), key=_order)) if present else (route,)
        cell.value, port.users = added, port.users + 1


def remove_routes(routes: list[Route], cells: list[Cell]) -> None:
    """On any thread. Safe after an `add_routes` or a `remove_routes` that was interrupted."""
    for route, cell in zip(routes, itertools.chain(cells, [Cell(())]), strict=False):
        port = route.module.__dict__.get(PORT)
        if port is None:
            continue
        present = cell.value
        if route in present:
            left = () if len(present) == 1 else tuple(r for r in present if r is not route)
            cell.value, port.users = left, port.users - 1
        if not port.users:
            port.detach()
