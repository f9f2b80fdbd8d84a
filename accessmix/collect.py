"""A capture that lasts one call, inside a module's `forward`, eager or traced. `WithCaptures`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.core import inline, torch_private
from accessmix.core.compile import lasting_copy
from accessmix.core.scope import Scope
from accessmix.core.selectors import Selector, Sites, covers, parse_required
from accessmix.core.state import Record, Stop
from accessmix.core.stopping import Stopper
from accessmix.core.taps import Keep, Reduce, Route
from accessmix.core.tree import Tree
from accessmix.core.wiring import Request, Wiring, make_routes, yielded_nothing
from accessmix.errors import AccessError, check_flag

F = TypeVar("F", bound=Callable[..., Any])
Found = dict[str, list[Tensor]]  # Site -> one tensor for each call.
Fired = list[tuple[Route, str, Tensor]]

_collectors: weakref.WeakValueDictionary[int, Collector] = weakref.WeakValueDictionary()


class _KeepInTrace(Keep):
    """Hands tensors to the same graph, not to the log."""

    def __init__(self, detach: bool, reduce: Reduce | None) -> None:
        super().__init__(detach, False, True, reduce)
        self.pausable = False
        self.fired: Fired = []

    def apply(self, route: Route, key: str, tensor: Tensor) -> None:
        kept = self.reduced(route, key, tensor)
        self.fired.append((route, key, (kept.detach() if self.detach else kept).clone()))


class _OneCall(Scope):
    def __init__(self, collector: Collector, stop: bool) -> None:
        super().__init__(collector.model, strict=False)
        self.collector = collector
        self.stop = stop
        self.records: list[Record] = []
        self.stopper: Stopper | None = None

    def _wire(self, wiring: Wiring) -> list[Request]:
        tap = Keep(self.collector.detach, False, True, self.collector.reduce)
        tap.pausable = False
        self.requests = wiring.add(tap.report_to(self), self.collector.selectors)
        if self.stop:
            self.stopper = Stopper(wiring, self.requests, pausable=False)
        return []

    def deliver(self, site: str, record: Record) -> None:
        self.records.append(record)
        if self.stopper is not None:
            self.stopper.deliver(site, record)

    def _finish(self) -> None:
        if self.stopper is not None:
            self.stopper.cancel()


class Collector:
    """Calls a model and returns the tensors at its sites.

    The model is `place[name]`. It is looked up, and its selectors are matched, at each call: users
    wrap and replace modules after the fact.
    """

    def __init__(
        self,
        place: Mapping[str, Any],
        name: str,
        selectors: list[Selector],
        detach: bool = False,
        reduce: Reduce | None = None,
    ) -> None:
        self.place = place
        self.name = name
        self.selectors = selectors
        self.detach = detach
        self.reduce = reduce
        self.__setstate__({})
        tree = Tree(self.model)
        for selector in selectors:
            tree.select(selector)

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.place[self.name]
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Traced code can pass only constants to a function that runs while it is traced.
        self.number = id(self)
        _collectors[self.number] = self

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], stop: bool = False
    ) -> tuple[Any, Fired, list[Found]]:
        """The output, all that fired in order, and what each selector found.

        With `stop`, only each site's first call is wanted, and there may be no output.
        """
        if is_dynamo_compiling():  # The compiler drops the layers that nothing needs.
            output, fired, requests = self._run_in_trace(args, kwargs)
        else:
            output, fired, requests = self._run(args, kwargs, stop)
        groups = self._group(fired, requests)
        if stop:
            groups = [{site: calls[:1] for site, calls in group.items()} for group in groups]
        return output, fired, groups

    def _run_in_trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Fired, list[Request]]:
        if torch_private.OLD_DYNAMO:
            _needs_newer_torch()
        tap = _KeepInTrace(self.detach, self.reduce)
        planned = _plan(self.number)
        routes, requests = inline.routes_of(self.model, planned, tap, self.selectors)
        output = inline.run_with(self.model, planned, routes, lambda: self.model(*args, **kwargs))
        return output, tap.fired, requests

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], stop: bool
    ) -> tuple[Any, Fired, list[Request]]:
        scope = self._new_scope(stop)
        output = None
        with scope:
            try:
                output = _call(self.model, args, kwargs)
            except Stop as signal:
                if scope.stopper is None or signal is not scope.stopper.stop:
                    raise
                signal.__traceback__ = None  # Its frames hold the activations.
        return output, _fired(scope), scope.requests

    @torch_private.eager_only
    def _new_scope(self, stop: bool) -> _OneCall:
        return _OneCall(self, stop)

    @torch_private.no_graph_from_here
    def _group(self, fired: Fired, requests: list[Request]) -> list[Found]:
        by_place: dict[tuple[str, str], list[int]] = {}
        for position, (route, _, _) in enumerate(fired):
            by_place.setdefault((route.path, route.kind), []).append(position)
        groups: list[Found] = []
        for selector, routes in requests:
            group: Found = {}
            for position in sorted([p for r in routes for p in by_place.get((r.path, r.kind), [])]):
                route, key, tensor = fired[position]
                if covers(route.kind, selector.pattern, key):
                    group.setdefault(route.site(key), []).append(tensor)
            if not group:
                if is_dynamo_compiling():
                    raise AccessError(_nothing_in_trace(self.number, len(groups)))
                raise yielded_nothing(Tree(self.model), (selector, routes), "")
            groups.append(group)
        return groups


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A frame at which Dynamo can start a graph, if the caller's own ran uncompiled."""
    return model(*args, **kwargs)


@torch_private.eager_only
def _fired(scope: _OneCall) -> Fired:
    records, scope.records = scope.records, []
    return [(r.sink, r.key, r.tensor) for r in records if isinstance(r.sink, Route)]


@torch_private.run_while_tracing
def _plan(number: int) -> inline.Plan:
    collector = _collectors[number]
    return inline.plan(collector.model, collector.selectors)


@torch_private.run_while_tracing
def _nothing_in_trace(number: int, index: int) -> str:
    collector = _collectors[number]
    tree = Tree(collector.model)
    _, requests = make_routes(tree, _KeepInTrace(True, None), [collector.selectors[index]])
    return str(yielded_nothing(tree, requests[0], " Or no tensor had that name or key."))


@torch_private.eager_only
def _needs_newer_torch() -> None:
    """Ends the trace: before torch 2.13 the scope has to open in eager code."""


def opens_a_scope(forward: F) -> F:
    """Where Dynamo can't trace a `Collector`, have it compile the model that this one calls."""
    return torch_private.no_graph_of_its_own(forward) if torch_private.OLD_DYNAMO else forward


for _method in (Collector.__call__, Collector._run):
    torch_private.no_graph_of_its_own(_method)


class WithCaptures(nn.Module):
    """A module that returns `(output, {site: tensor})`, for export, ONNX and tensordict.

    >>> model = am.WithCaptures(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), "0")
    >>> output, captured = model(torch.ones(4))
    >>> captured["0"].shape
    torch.Size([8])

    Each site has to fire once in a call. `detach` and `reduce` are as for `capture`.
    """

    def __init__(
        self, model: nn.Module, *sites: Sites, detach: bool = False, reduce: Reduce | None = None
    ) -> None:
        super().__init__()
        Tree(model)  # Refuses what is not a module.
        self.model = model
        self.training = model.training
        self._collector = Collector(
            torch_private.children(self),
            "model",
            parse_required(sites),
            check_flag(detach, "detach"),
            reduce,
        )

    @opens_a_scope
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        output, fired, _ = self._collector(args, kwargs)
        captured = {}
        for route, key, tensor in fired:
            site = route.site(key)
            if site in captured:
                raise AccessError(
                    f"{site!r} fired more than once, and WithCaptures returns one tensor for each "
                    "site. Use am.capture and its calls()."
                )
            captured[site] = lasting_copy(tensor) if is_dynamo_compiling() else tensor
        return output, captured
