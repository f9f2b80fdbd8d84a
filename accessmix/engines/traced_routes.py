"""Routes that a module connects inside its own `forward`, while Dynamo traces it.

Dynamo can't trace the matching of selectors. So a `Plan` is made in eager code, from constants
alone, and the trace builds its routes from that. All of it is undone before the graph ends, so it
only ever happens in the trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import nn

from accessmix import torch_private
from accessmix.core import call_hook
from accessmix.core.call_hook import CallHook, watching_forward
from accessmix.core.dispatch import TracedRouteTables
from accessmix.core.matching import Match, descendant_routes, make_routes
from accessmix.core.module_call import Signature, signature_of
from accessmix.core.sites.kinds import FUNCTION, KINDS
from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import ROUTES_ATTRIBUTE, Tree
from accessmix.core.sites.wildcards import Pattern
from accessmix.core.state import here
from accessmix.core.taps import AnyTap, Descendant, Route, Tap
from accessmix.engines import fast_path

T = TypeVar("T")
Names = tuple[str, ...]
"""The attributes that lead from the model to a module, those of wrappers included."""

# Dynamo takes only plain tuples as constants.
PlannedRoute = tuple[Names, str, str, tuple[Pattern, ...], tuple[Names, Names, bool]]
"""The module, and a route's path, kind, patterns and signature."""
PlannedMatch = tuple[str, Pattern, tuple[int, ...]]
"""The kind and the pattern that a selector has in this model, and the positions of its routes."""
Plan = tuple[tuple[PlannedRoute, ...], int, tuple[PlannedMatch, ...], tuple[tuple[Names, str], ...]]
"""The routes, how many of them are the tap's, the matches, and the fast paths to switch off."""


def make_plan(model: nn.Module, selectors: list[Selector]) -> Plan:
    tree = Tree(model)
    routes, matches = make_routes(tree, Tap(), selectors)
    names = {id(module): split_path(path) for path, module in model.named_modules()}
    positions = {route: position for position, route in enumerate(routes)}
    return (
        tuple(
            (names[id(r.module)], r.path, r.kind.name, r.patterns, (*signature_of(r.module),))
            for r in (*routes, *descendant_routes(tree, routes))
        ),
        len(routes),
        tuple(
            (selector.kind.name, selector.pattern, tuple(positions[route] for route in reached))
            for selector, reached in matches
        ),
        tuple(
            (names[id(module)], switch)
            for module in model.modules()
            for cls, switch in fast_path.MODULE_SWITCHES.items()
            if isinstance(module, cls) and not module.training and switch in vars(module)
        ),
    )


class _Change(NamedTuple):
    attributes: dict[str, object]
    name: str
    existed: bool
    before: object


class TracedRoutes:
    """A tap's routes, built from a `Plan`. They come after all others, so it can't be an edit."""

    def __init__(
        self, model: nn.Module, plan: Plan, tap: AnyTap, selectors: list[Selector]
    ) -> None:
        planned_routes, count, planned_matches, switches = plan
        self._routes: list[Route] = []
        self._signatures = []
        for names, path, kind, patterns, signature in planned_routes:
            owner = tap if len(self._routes) < count else Descendant()
            self._routes.append(Route(owner, _module_at(model, names), path, KINDS[kind], patterns))
            self._signatures.append(Signature(*signature))
        self.matches = [
            Match(
                Selector(selectors[index].text, (), KINDS[kind], pattern),
                [self._routes[position] for position in positions],
            )
            for index, (kind, pattern, positions) in enumerate(planned_matches)
        ]
        self._switches = [(_module_at(model, names), switch) for names, switch in switches]
        self._changes: list[_Change] = []

    def run(self, function: Callable[[], T]) -> T:
        asked_for_names = here.state.asks_for_names
        torch_private.with_side_effects(self._connect)
        # Dynamo can't resume inside `try`, so a graph break sends the whole call to eager code.
        try:
            return function()
        finally:
            torch_private.with_side_effects(self._disconnect, asked_for_names)

    def _set(self, owner: object, name: str, value: object) -> None:
        attributes = owner.__dict__
        self._changes.append(_Change(attributes, name, name in attributes, attributes.get(name)))
        attributes[name] = value

    def _connect(self) -> None:
        for module, switch in self._switches:
            self._set(module, switch, False)
        for index, route in enumerate(self._routes):
            hook = call_hook.hook_of(route.module)
            if hook is None:
                hook = CallHook(route.module, TracedRouteTables())
                for name, value in hook.attributes_in_trace().items():
                    self._set(route.module, name, value)
            if not route.kind.fires_in_call:
                here.state.asks_for_names = True
                if ROUTES_ATTRIBUTE not in route.module.__dict__:
                    self._set(route.module, ROUTES_ATTRIBUTE, hook.tables)
            if route.kind is FUNCTION and hook.watching_forward is None:
                module = route.module
                watching = watching_forward(module, hook.tables, module.forward)
                self._set(module, "forward", watching)
                self._set(hook, "watching_forward", watching)
            table = hook.tables.table
            table.add(route, last=True)
            if table.inputs or table.calls:
                table.signature = self._signatures[index]

    def _disconnect(self, asked_for_names: bool) -> None:
        for route in reversed(self._routes):
            hook = call_hook.hook_of(route.module)
            assert hook is not None
            hook.tables.table.remove(route, last=True)
        for attributes, name, existed, before in reversed(self._changes):
            if existed:
                attributes[name] = before
            else:
                del attributes[name]
        here.state.asks_for_names = asked_for_names


def _module_at(model: nn.Module, names: Names) -> nn.Module:
    module = model
    for name in names:
        child = torch_private.children(module)[name]
        assert child is not None
        module = child
    return module
