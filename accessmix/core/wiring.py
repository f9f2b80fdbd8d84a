"""From selectors and taps to routes on modules, and back off them."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from accessmix.core import fused, port, recomputation, sharding, torch_private
from accessmix.core.circumstances import circumstances
from accessmix.core.selectors import REGISTERED, Selector, covers
from accessmix.core.state import Cell, Clock, ThreadState, here, lock
from accessmix.core.taps import EDIT_GRADIENT, Route, Tap
from accessmix.core.tree import Tree, never_called
from accessmix.errors import AccessError, nearest

Request = tuple[Selector, list[Route]]

_opened = itertools.count()


def make_routes(
    tree: Tree, tap: Tap, selectors: Iterable[Selector]
) -> tuple[list[Route], list[Request]]:
    """One route for each module and kind, however many selectors or paths lead there."""
    by_kind: dict[str, dict[int, Route]] = {}
    requests = []
    for selector in selectors:
        kind, pattern = selector.kind, selector.pattern
        routes, patterns = by_kind.setdefault(kind, {}), (pattern,)
        if kind != REGISTERED and not torch_private.CAN_INTERCEPT_CALLS:
            raise torch_private.missing(f"nn.Module.{torch_private.CALL}", repr(selector.text))
        reached = []
        for key, (path, module) in tree.select(selector).items():
            route = routes.get(key)
            if route is None:
                route = routes[key] = Route(tap, module, path, kind, patterns)
                if route.sees_inputs:
                    route.parameters = _parameters(module)
            elif pattern not in route.patterns:
                route.patterns += patterns
            reached.append(route)
        requests.append((selector, reached))
    return [route for routes in by_kind.values() for route in routes.values()], requests


def _parameters(module: nn.Module) -> tuple[tuple[str, ...], tuple[str, ...]]:
    forward = module.forward
    if inspect.ismethod(forward):
        return _method_parameters(forward.__func__)
    # Replaced on the instance, often by a wrapper that only takes *args.
    own = _signature(forward, 0)
    return own if own[1] else _method_parameters(type(module).forward)


def _signature(function: Callable[..., Any], skip: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):
        parameters = []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY), tuple(p.name for p in named)


_method_parameters = functools.lru_cache(maxsize=1024)(functools.partial(_signature, skip=1))


class Wiring:
    """The routes of one scope. Recomputation connects them again after the scope has closed."""

    def __init__(self, model: nn.Module) -> None:
        self.tree = Tree(model)
        self.clocks: list[Clock] = []
        self.asks_for_names = False
        self._routes: list[Route] = []
        self._cells: dict[ThreadState, list[Cell]] = {}  # So that another thread can disconnect.
        self._keeps_graph = False

    def add(self, tap: Tap, selectors: list[Selector]) -> list[Request]:
        serial = next(_opened)
        tap.order = (tap.rank, -serial if tap.rank == EDIT_GRADIENT else serial)
        tap.log = here.state.log
        tap.circumstances = circumstances()
        routes, requests = make_routes(self.tree, tap, selectors)
        if tap.keeps_graph and "FullyShardedDataParallel" in self.tree.met:
            raise AccessError(
                f"A loss on {selectors[0].text!r} would get wrong gradients under the first "
                "FullyShardedDataParallel. Use fully_shard, or capture with detach=True."
            )
        if tap.must_replay and not recomputation.CAN_REPLAY:
            raise torch_private.missing(
                "the frame class of torch.utils.checkpoint", "An edit with gradients enabled"
            )
        self.clocks += tap.prepare(routes)
        self._routes += routes
        self.asks_for_names |= any(selector.kind == REGISTERED for selector in selectors)
        self._keeps_graph |= tap.keeps_graph
        return requests

    def wait_for_wrappers(self) -> None:
        """Have DDP and FSDP report their passes even though no graph is kept."""
        self._keeps_graph = True

    def connect(self, state: ThreadState) -> None:
        with lock:
            state.connections += (self,)
            state.asks_for_names |= self.asks_for_names
            holder = (self, state)
            recomputation.hold.acquire(holder)
            if self._keeps_graph:
                sharding.acquire(holder)
            if self.tree.has_fused_layers:
                fused.hold.acquire(holder)
            port.add_routes(self._routes, self._cells.setdefault(state, []))

    def disconnect(self, state: ThreadState) -> None:
        try:
            self._disconnect(state)
        except BaseException:  # An interrupt. Each step can be taken twice.
            self._disconnect(state)
            raise

    def _disconnect(self, state: ThreadState) -> None:
        with lock:
            port.remove_routes(self._routes, self._cells.get(state, []))
            self._cells.pop(state, None)
            state.connections = tuple(c for c in state.connections if c is not self)
            state.asks_for_names = any(c.asks_for_names for c in state.connections)
            holder = (self, state)
            recomputation.hold.release(holder)
            sharding.release(holder)
            fused.hold.release(holder)


def has_yielded(request: Request) -> bool:
    selector, routes = request
    return any(covers(r.kind, selector.pattern, key) for r in routes for key in r.fired)


def yielded_nothing(tree: Tree, request: Request, advice: str) -> AccessError:
    """Explain why a selector that matched a module never fired."""
    selector, routes = request
    offered = {route.site(key) for route in routes for key in (*route.offered, *route.fired)}
    reasons = [never_called(tree, route.path, route.module) for route in routes]
    if selector.kind != REGISTERED and all(reasons):
        cause = f"{reasons[0]}."
    elif offered and selector.kind == REGISTERED:
        cause = f"no such name was registered.{nearest(selector.text, offered)}"
    elif offered:
        cause = f"the module ran, but had no tensor there.{nearest(selector.text, offered)}"
    elif isinstance(routes[0].module, torch.fx.GraphModule):
        cause = "the module was not called, or it is an fx.GraphModule inside compiled code."
    else:
        action = "registered nothing" if selector.kind == REGISTERED else "was not called"
        cause = (
            f"the module {action}. Call the model inside the scope, on the thread that opened it, "
            "outside am.paused(), and as module(x), not module.forward(x)."
        )
    return AccessError(f"{selector.text!r} yielded nothing: {cause}{advice}")
