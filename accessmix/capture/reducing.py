"""`reduce=`, for `capture` and `dump`: one function, or one for each selector."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from accessmix.capture.counting import CountsCalls
from accessmix.core.fields import Field, take_apart
from accessmix.core.keep import KeepOptions, call_without_change, keep, to_reduce
from accessmix.core.matching import Match, make_routes
from accessmix.core.sites.selectors import Selector, Sites, parse_required
from accessmix.core.sites.tree import Tree
from accessmix.core.sites.wildcards import Pattern
from accessmix.core.state import here
from accessmix.core.taps import Observer, Route, Tap, TensorRecord
from accessmix.errors import AccessError, listed
from accessmix.nodes import function_of

Function = Callable[[Tensor], Tensor | Sequence[Tensor] | Mapping[str, Tensor]]
Reduce = Function | Mapping[Any, Function | None]


class Rule(NamedTuple):
    """One item of a `reduce` that is a dict. None stands for keeping the tensor whole."""

    selectors: list[Selector]
    function: Function | None

    @property
    def text(self) -> str:
        return listed(selector.text for selector in self.selectors)


class _RuledRoute(Route):
    """A route to which `Reducer.prepare` has added its rules, for the reason given at `Route`."""

    rules: tuple[tuple[Pattern, int], ...]
    """The keys that a rule covers at this route, and that rule's position. The first one counts."""


class FieldRecord(TensorRecord):
    """The tensor at a site, or one of those that a `reduce` made of it."""

    field: Field | None = None
    layout: tuple[Field, ...] = ()
    """All the fields of this firing. Their records are written in this order."""

    @property
    def name(self) -> str:
        return self.site if self.field is None else self.field.name_at(self.site)

    @property
    def is_last(self) -> bool:
        return not self.layout or self.field == self.layout[-1]

    @property
    def owner(self) -> Hashable:
        return (self.route, self.key, self.field)


def _function(written: object) -> Function | None:
    if written is None:
        return None
    if isinstance(written, (str, Mapping)):
        return function_of(written, "reduce")
    if not callable(written):
        raise AccessError(
            "reduce must be a function of a tensor, or a dict from selectors to such functions, "
            f"not {written!r}."
        )
    return written


class Reducer:
    def __init__(self, model: nn.Module, reduce: Reduce | None) -> None:
        self._model = model
        self.function: Function | None = None
        self.rules: list[Rule] = []
        if isinstance(reduce, Mapping) and "_target_" not in reduce:
            self.rules = [Rule(parse_required(s), _function(f)) for s, f in reduce.items()]
        else:
            self.function = _function(reduce)

    def selectors(self, sites: Sites) -> list[Selector]:
        """The selectors of `sites`. If none is given, the rules say which sites are wanted."""
        if self.rules and sites == ():
            return [selector for rule in self.rules for selector in rule.selectors]
        return parse_required(sites)

    def prepare(self, routes: list[Route]) -> None:
        if not self.rules:
            return
        tree = Tree(self._model)
        rules: dict[Hashable, dict[Pattern, int]] = {}
        for position, rule in enumerate(self.rules):
            for selector, reached in make_routes(tree, Tap(), rule.selectors, required=False)[1]:
                for route in reached:
                    rules.setdefault(_place(route), {}).setdefault(selector.pattern, position)
        for route in routes:
            cast(_RuledRoute, route).rules = tuple(rules.get(_place(route), {}).items())

    def check_rules(self, matches: list[Match], have_run: bool) -> None:
        """Refuse a rule that applies to no site, which would be kept whole without a word."""
        if not self.rules:
            return
        routes = [cast(_RuledRoute, route) for match in matches for route in match.routes]
        if have_run:
            used = {self._position(route, key) for route in routes for key in route.fired}
        else:
            used = {position for route in routes for _, position in route.rules}
        for position, rule in enumerate(self.rules):
            if position not in used:
                make_routes(Tree(self._model), Tap(), rule.selectors)  # This explains a typo.
                raise AccessError(
                    f"The reduce for {rule.text} applies to no site. Select its site too, and "
                    "spell it the same way. A site takes the first function whose selector "
                    "matches it, so put the narrower selector first."
                )

    def _position(self, route: Route, key: str) -> int | None:
        for pattern, position in cast(_RuledRoute, route).rules:
            if route.kind.covers(pattern, key):
                return position
        return None

    def function_at(self, route: Route, key: str) -> Function | None:
        if not self.rules:
            return self.function
        position = self._position(route, key)
        return None if position is None else self.rules[position].function

    def records(
        self, route: Route, key: str, tensor: Tensor, options: KeepOptions
    ) -> list[FieldRecord]:
        """Reduce `tensor`, and keep each tensor of the result in a record."""
        function = self.function_at(route, key)
        result: object = tensor
        if function is not None:
            result = call_without_change(function, to_reduce(tensor, options), route, key)
            # The result is always copied, because a slice would keep the whole storage alive.
            options = KeepOptions(options.detach, options.convert_to_cpu, copy=True)
        if isinstance(result, Tensor):
            return [_kept(route, key, result, options)]
        fields = take_apart(result)
        if fields is None:
            raise AccessError(
                f"At {route.site(key)!r}, reduce returned a {type(result).__name__}. It must "
                "return one tensor, a tuple of tensors, or a dict from text to tensors."
            )
        records = []
        for field, value in fields:
            record = _kept(route, key, value, options)
            record.field, record.layout = field, tuple([each for each, _ in fields])
            records.append(record)
        return records


def _kept(route: Route, key: str, tensor: Tensor, options: KeepOptions) -> FieldRecord:
    record = FieldRecord(route, key)
    if options.convert_to_cpu and tensor.is_meta:
        raise AccessError(
            f"Can't copy {route.site(key)!r} to the CPU: it is on the meta device, and has no "
            "values. Load the model's weights, and give it real inputs."
        )
    keep(record, tensor, options)
    return record


def _place(route: Route) -> Hashable:
    return (id(route.module), route.kind)


class Layouts:
    """The fields of each site, which must be the same in every call so that they stay aligned."""

    def __init__(self) -> None:
        self.by_site: dict[str, tuple[Field, ...]] = {}

    def check(self, record: FieldRecord) -> None:
        first = self.by_site.setdefault(record.site, record.layout)
        if first != record.layout and set(first) != set(record.layout):
            raise AccessError(
                f"At {record.site!r}, reduce returned {_described(first)} and then "
                f"{_described(record.layout)}. Return the same fields in every call."
            )


def _described(layout: tuple[Field, ...]) -> str:
    if not layout:
        return "one tensor"
    return f"a {layout[0].container} with {listed(field.key for field in layout)}"


class KeepReduced(CountsCalls, Observer[FieldRecord]):
    """`KeepValue`, with all that `reduce` and `calls` can be."""

    def __init__(self, options: KeepOptions, reducer: Reducer) -> None:
        self.options = options
        self.reducer = reducer
        self.keeps_graph = not options.detach

    def prepare(self, routes: list[Route]) -> None:
        super().prepare(routes)
        self.reducer.prepare(routes)

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        for record in self.reducer.records(route, key, tensor, self.options):
            here.state.log.write(record)
