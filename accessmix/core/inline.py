"""Routes that a module connects inside its own `forward`, while Dynamo traces it.

Everything here is undone before the graph ends, so it only ever happens in the trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from accessmix.core import fused, torch_private
from accessmix.core.port import PORT, Port
from accessmix.core.selectors import REGISTERED, Selector
from accessmix.core.state import Cell, here
from accessmix.core.taps import Route, Tap
from accessmix.core.tree import NAMES, Tree
from accessmix.core.wiring import Request, make_routes

# Routes as constants: (raw path, path, kind, patterns, parameters) of each, the indices of each
# selector's routes, and the raw path and attribute that switch off each fused layer.
Plan = tuple[tuple[Any, ...], tuple[tuple[int, ...], ...], tuple[Any, ...]]


def plan(model: nn.Module, selectors: list[Selector]) -> Plan:
    tree = Tree(model)
    routes, requests = make_routes(tree, Tap(), selectors)
    raw = {id(m): tuple(path.split(".")) if path else () for path, m in model.named_modules()}
    index = {route: i for i, route in enumerate(routes)}
    return (
        tuple((raw[id(r.module)], r.path, r.kind, r.patterns, r.parameters) for r in routes),
        tuple(tuple(index[route] for route in reached) for _, reached in requests),
        tuple(
            (raw[id(module)], name)
            for module in model.modules()
            for cls, name in fused.SWITCHES.items()
            if isinstance(module, cls) and not module.training and name in vars(module)
        ),
    )


class _View:
    def __init__(self) -> None:
        self.cell = Cell(())


def routes_of(
    model: nn.Module, planned: Plan, tap: Tap, selectors: list[Selector]
) -> tuple[list[Route], list[Request]]:
    routes = []
    for raw_path, path, kind, patterns, parameters in planned[0]:
        route = Route(tap, _follow(model, raw_path), path, kind, patterns)
        route.parameters = parameters
        routes.append(route)
    return routes, [(s, [routes[i] for i in planned[1][n]]) for n, s in enumerate(selectors)]


def run_with(model: nn.Module, planned: Plan, routes: list[Route], run: Callable[[], Any]) -> Any:
    """Call `run` with `routes` connected after all others, as is right for observers."""
    asked = here.state.asks_for_names
    switches = [(_follow(model, raw_path).__dict__, name) for raw_path, name in planned[2]]
    before = [attributes[name] for attributes, name in switches]
    undo = torch_private.with_side_effects(_connect, routes)
    torch_private.with_side_effects(_set, switches, [False] * len(switches))
    # Dynamo can't resume inside `try`, so a graph break sends the whole call to eager code.
    try:
        return run()
    finally:
        torch_private.with_side_effects(_set, switches, before)
        torch_private.with_side_effects(_disconnect, undo, asked)


def _follow(model: nn.Module, raw_path: tuple[str, ...]) -> nn.Module:
    module: Any = model
    for name in raw_path:
        module = torch_private.children(module)[name]
    found: nn.Module = module
    return found


def _set(switches: list[tuple[dict[str, Any], str]], values: list[Any]) -> None:
    for index, (attributes, name) in enumerate(switches):
        attributes[name] = values[index]


def _connect(routes: list[Route]) -> list[tuple[Any, ...]]:
    undo = []
    for route in routes:
        attributes = route.module.__dict__
        port = attributes.get(PORT)
        new: dict[str, Any] = {}
        if port is None:
            port = Port(route.module, _View())
            new = {PORT: port, torch_private.CALL: port.call}
            if "forward" not in attributes:
                new["forward"] = route.module.forward
        if route.kind == REGISTERED:
            here.state.asks_for_names = True
            if NAMES not in attributes:
                new[NAMES] = port.view
        for name, value in new.items():
            attributes[name] = value
        undo.append((route.module, port, port.view.cell.value, list(new)))
        port.view.cell.value = (*port.view.cell.value, route)
    return undo


def _disconnect(undo: list[tuple[Any, ...]], asked: bool) -> None:
    for module, port, routes, added in reversed(undo):
        port.view.cell.value = routes
        for name in added:
            if name == torch_private.CALL and port.compiled is not None:
                module.__dict__[name] = port.compiled
            else:
                del module.__dict__[name]
    here.state.asks_for_names = asked
