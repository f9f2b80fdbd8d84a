"""From selectors to routes, and why a selector yielded nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from accessmix import torch_private
from accessmix.core.functions import watch
from accessmix.core.sites import functions
from accessmix.core.sites.functions import ATTENTION, SCORES, WEIGHTS
from accessmix.core.sites.kinds import DECLARED, FUNCTION, OUTPUT, REGISTERED
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.tree import Tree
from accessmix.core.sites.wildcards import glob
from accessmix.core.taps import WHOLE, AnyTap, Descendant, Route
from accessmix.errors import AccessError, listed, nearest

_HOW_TO_LIST = "am.tracer(model, functions=True)(x) lists each module's functions."


class Match(NamedTuple):
    """A selector, and the routes by which it can yield something."""

    selector: Selector
    routes: list[Route]

    def has_fired(self) -> bool:
        for route in self.routes:
            for key in route.fired:
                if self.selector.covers(key):
                    return True
        return False


def make_routes(
    tree: Tree, tap: AnyTap, selectors: Iterable[Selector], required: bool = True
) -> tuple[list[Route], list[Match]]:
    """One route for each module and kind, however many selectors or paths lead there."""
    by_kind: dict[str, dict[int, Route]] = {}
    more_patterns: dict[Route, dict[tuple[str, ...], None]] = {}
    matches = []
    for selector in selectors:
        if "@" in selector.text or "/" in selector.text or ":" in selector.text:
            selector = tree.resolve(selector)
        kind, patterns = selector.kind, (selector.pattern,) if selector.pattern else WHOLE
        if kind.fires_in_call and not torch_private.CAN_INTERCEPT_CALLS:
            name = f"nn.Module.{torch_private.CALL_OVERRIDE}"
            raise torch_private.missing(name, repr(selector.text))
        modules = tree.select(selector, required)
        reached = {
            key: Route(tap, module, path, kind, patterns) for key, (path, module) in modules.items()
        }
        if kind is REGISTERED:  # A module has registered names or declared ones, never both.
            name = selector.pattern[0]
            for key, position in tree.declared_positions(modules, name).items():
                path, module = modules[key]
                reached[key] = Route(tap, module, path, DECLARED, ((name, str(position)),))
        routes = by_kind.setdefault(kind.name, reached)
        if routes is not reached:  # An earlier selector may have led to the same modules.
            for key, new in reached.items():
                route = reached[key] = routes.setdefault(key, new)
                if route is not new:
                    known = more_patterns.setdefault(route, dict.fromkeys(route.patterns))
                    known[new.patterns[0]] = None
        matches.append(Match(selector, [*reached.values()]))
    for route, all_patterns in more_patterns.items():
        route.patterns = tuple(all_patterns)
    return [*itertools.chain.from_iterable(map(dict.values, by_kind.values()))], matches


def descendant_routes(tree: Tree, routes: Iterable[Route]) -> list[Route]:
    """A route for each module inside one of those whose functions `routes` lead from."""
    watched = {id(r.module): (r.path, r.module) for r in routes if r.kind is FUNCTION}
    if not watched:
        return []
    watch.note_modules_of(tree.root)
    tap = Descendant()
    return [Route(tap, module, path, OUTPUT, WHOLE) for path, module in tree.inside(watched)]


def yielded_nothing(tree: Tree, match: Match, advice: str) -> AccessError:
    """Explain why a selector that matched a module never fired."""
    selector, routes = match
    offered = {route.site(key) for route in routes for key in (*route.offered, *route.fired)}
    reasons = [tree.why_never_called(route.path, route.module) for route in routes]
    how_to_call = (
        "Call it inside the scope, on the thread that opened that, outside am.paused(), and not "
        "through a forward that was looked up before the scope opened."
    )
    if any(route.met_integers for route in routes):
        cause = "its dtype is not a floating-point one, so it has no gradient to edit."
    elif declaring := [route for route in routes if route.kind is DECLARED]:
        cause = f"the module was not called. {how_to_call}"
        if any(route.was_reached() for route in declaring):
            cause = "the module ran, but returned no tensor for that name."
            if "attentions" in selector.pattern[0]:
                cause += ' Load the model with attn_implementation="eager".'
    elif not selector.kind.fires_in_call:
        cause = f"the module registered nothing. {how_to_call}"
        if offered:
            cause = f"no such name was registered.{nearest(selector.text, offered)}"
    elif all(reasons):
        cause = f"{reasons[0]}."
    elif selector.kind is FUNCTION and any(route.called is not None for route in routes):
        cause = _why_no_function(selector, routes, offered)
    elif offered:
        cause = f"the module ran, but had no tensor there.{nearest(selector.text, offered)}"
    elif isinstance(routes[0].module, torch.fx.GraphModule):
        cause = "the module was not called, or it is an fx.GraphModule inside compiled code."
    else:
        cause = f"the module was not called. {how_to_call}"
    return AccessError(f"{selector.text!r} yielded nothing: {cause}{advice}")


def _why_no_function(selector: Selector, routes: list[Route], offered: set[str]) -> str:
    wanted = functions.parsed(selector.pattern[0])
    called = list(dict.fromkeys(name for route in routes for name in route.called or ()))
    if any(glob(wanted.function, name) for name in called):
        if wanted.part.startswith("/") and not any(
            wanted._replace(number="").reaches(ATTENTION, 0, part) for part in (SCORES, WEIGHTS)
        ):
            return "the only sites inside a function are '@attention/scores' and '/weights'."
        return (
            f"the module called {wanted.function!r}, but not that often, or had no tensor there. "
            f"Calls are counted from 0.{nearest(selector.text, offered)} {_HOW_TO_LIST}"
        )
    own = f"It called {listed(called, most=40)}." if called else "It called no function itself."
    cause = f"the module didn't call {wanted.function!r} in its own forward. {own}"
    if wanted.function != ATTENTION:
        return f"{cause}{nearest(wanted.function, called, most=1)} {_HOW_TO_LIST}"
    return f"{cause} {_how_to_see_attention(routes)}"


def _how_to_see_attention(routes: list[Route]) -> str:
    configs = [getattr(route.module, "config", None) for route in routes]
    kernels = {getattr(config, "_attn_implementation", None) for config in configs} - {None, "sdpa"}
    by_steps = "With attention that is written out step by step, the weights are '@softmax'."
    if kernels:
        return (
            f"This model's attention is {listed(map(str, kernels))}, and '@attention' is torch's "
            'scaled_dot_product_attention. Load the model with attn_implementation="sdpa", or '
            f'call model.set_attn_implementation("sdpa"). {by_steps}'
        )
    return (
        "'@attention' is torch's scaled_dot_product_attention; other kernels can't be seen into. "
        f"Have the model use that one, and select the module that calls it. {by_steps}"
    )
