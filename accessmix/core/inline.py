"""Routes that a module connects inside its own `forward`, while Dynamo traces it.

Everything here is undone before the graph ends, so it only ever happens in the trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.backends import mha

from accessmix.core import torch_private
from accessmix.core.port import PORT, Port
from accessmix.core.selectors import REGISTERED, Selector
from accessmix.core.state import Cell, here
from accessmix.core.taps import Route, Tap
from accessmix.core.tree import NAMES, Tree
from accessmix.core.wiring import Request, make_routes

# Routes as constants: (raw path, path, kind, patterns, parameters) of each, the indices of each
# selector's routes, and whether there are fused layers.
Plan = tuple[tuple[Any, ...], tuple[tuple[int, ...], ...], bool]


def plan(model: nn.Module, selectors: list[Selector]) -> Plan:
    tree = Tree(model)
    routes, requests = make_routes(tree, Tap(), selectors)
    raw = {id(m): tuple(path.split(".")) if path else () for path, m in model.named_modules()}
    index = {route: i for i, route in enumerate(routes)}
    return (
        tuple((raw[id(r.module)], r.path, r.kind, r.patterns, r.parameters) for r in routes),
        tuple(tuple(index[route] for route in reached) for _, reached in requests),
        tree.has_fused_layers,
    )


class _View:
    def __init__(self) -> None:
        self.cell = Cell(())


def routes_of(
    model: nn.Module, planned: Plan, tap: Tap, selectors: list[Selector]
) -> tuple[list[Route], list[Request]]:
    routes = []
    for raw_path, path, kind, patterns, parameters in planned[0]:
        module: Any = model
        for name in raw_path:
            module = torch_private.children(module)[name]
        route = Route(tap, module, path, kind, patterns)
        route.parameters = parameters
        routes.append(route)
    return routes, [(s, [routes[i] for i in planned[1][n]]) for n, s in enumerate(selectors)]


def run_with(routes: list[Route], unfuse: bool, run: Callable[[], Any]) -> Any:
    """Call `run` with `routes` connected after all others, as is right for observers."""
    state = here.state
    asked = state.asks_for_names
    was_fused = unfuse and mha.get_fastpath_enabled()
    undo = torch_private.with_side_effects(_connect, routes, was_fused)
    # Dynamo can't resume inside `try`, so a graph break sends the whole call to eager code.
    try:
        return run()
    finally:
        torch_private.with_side_effects(_disconnect, undo, asked, was_fused)


def _connect(routes: list[Route], was_fused: bool) -> list[tuple[Any, ...]]:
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
    if was_fused:
        mha.set_fastpath_enabled(False)
    return undo


def _disconnect(undo: list[tuple[Any, ...]], asked: bool, was_fused: bool) -> None:
    for module, port, routes, added in reversed(undo):
        port.view.cell.value = routes
        for name in added:
            if name == torch_private.CALL and port.compiled is not None:
                module.__dict__[name] = port.compiled
            else:
                del module.__dict__[name]
    here.state.asks_for_names = asked
    if was_fused:
        mha.set_fastpath_enabled(True)
