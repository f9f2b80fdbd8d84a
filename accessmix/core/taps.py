"""A tap is what happens at a site. A route leads to a tap from one module.

A tap subclasses `Observer`, `Editor`, `CallTap` or `gradients.tap.GradientTap`. The methods that a
forward pass calls run again when a checkpoint recomputes it, and Dynamo traces them. So they only
compute on tensors, move cursors and write records. All else is done by the method that was given to
`deliver_to`, which gets each record once, in eager code.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from typing_extensions import Self

from accessmix.core.log import KeptTensor, Log, Record
from accessmix.core.module_call import ModuleCall
from accessmix.core.sites.kinds import SiteKind
from accessmix.core.sites.wildcards import Pattern
from accessmix.core.state import Cursor
from accessmix.engines.execution_mode import ExecutionMode

# The taps at one site run in this order. Backward meets them in reverse, so that gradients, like
# values, are observed after they are edited.
EDIT, OBSERVE_GRADIENT, EDIT_GRADIENT, OBSERVE = range(4)

WHOLE: tuple[Pattern, ...] = ((),)
"""The patterns of a route whose selector is a plain path."""

T = TypeVar("T")
R = TypeVar("R", bound="SiteRecord")


class Tap(Generic[R]):
    stage: ClassVar[int] = OBSERVE
    needs_call: ClassVar[bool] = True
    """Whether a tap on a module's output has to know the module's arguments too."""
    list_name: ClassVar[str | None] = None
    """The list of a `RouteTable` for its routes, if their kind doesn't decide that."""
    skips_calls = False
    """Whether `is_due` is asked, once for each call that reaches a route."""
    pausable = True
    """Whether `am.paused()` turns the tap off."""
    keeps_graph = False
    """Whether a loss may be computed from its records."""
    must_recompute = False
    """Whether gradients are wrong unless a checkpoint's recomputation runs it again."""

    # These are set when the tap's scope opens.
    order = (OBSERVE, 0)
    log: Log
    mode: ExecutionMode

    cursors: list[Cursor[Any]] = []  # noqa: RUF012 - `new_cursor` replaces this list.
    receiver: tuple[weakref.ref[object], Callable[[object, R], None]] | None = None
    """The object and the function of the method that was given to `deliver_to`."""

    def deliver_to(self, method: Callable[[R], None]) -> Self:
        """Have `method` called with each of the tap's records.

        Its object is held weakly. Autograd's graph keeps taps alive, records keep the graph alive,
        and the garbage collector can't free a cycle that runs through the graph.
        """
        if not isinstance(method, MethodType):
            raise TypeError(
                "deliver_to needs a bound method, so that it can hold its object weakly."
            )
        self.receiver = (weakref.ref(method.__self__), method.__func__)
        return self

    def prepare(self, routes: list[Route]) -> None:
        """Set the tap's routes up, before their first pass."""

    def new_cursor(self, start: T) -> Cursor[T]:
        """Make a cursor: state that changes from call to call, and that a checkpoint rewinds."""
        if not self.cursors:
            self.cursors = []
        cursor = Cursor(start)
        self.cursors.append(cursor)
        return cursor

    def is_due(self, route: Route, name: str) -> bool:
        """Whether to act on this call. `name`, as in `SiteKind.find`, is "" at input or output."""
        raise NotImplementedError


AnyTap = Tap[Any]


class Observer(Tap[R]):
    """A tap that looks at the value at a site."""

    needs_call = False

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        raise NotImplementedError


class Editor(Tap["SiteRecord"]):
    """A tap that replaces the value at a site. Each edit writes a plain `SiteRecord`."""

    stage = EDIT

    def edit(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        """Return a new tensor for the model to go on with."""
        raise NotImplementedError


class CallTap(Tap[R]):
    """A tap on a module's calls, which runs before the taps on inputs and after those on output."""

    list_name = "calls"

    def enter(self, route: Route, call: ModuleCall) -> None:
        pass

    def leave(self, route: Route, output: object) -> None:
        pass

    def fail(self, route: Route, error: BaseException) -> None:
        """Note that the module, or a tap on it, has raised. `leave` is then not called."""


class Descendant(Tap["SiteRecord"]):
    """A tap that hooks a module inside one with function sites, to keep their functions apart."""

    list_name = "as_descendant"
    needs_call = False


class Route:
    """The sites of one kind that one tap wants from one module."""

    # A tap's `prepare` sets these. They can't stand in a dict on the tap: Dynamo would guard on the
    # route's identity, and compile each block anew.
    call_cursors: dict[str, Cursor[Any]]
    call_numbers: dict[str, Cursor[tuple[int, int]]]
    number: Tensor
    may_shard: bool

    offered: frozenset[str] = frozenset()
    """The keys that came by and weren't asked for, for the error message."""
    called: tuple[str, ...] | None = None
    """The functions that a module with function sites has called, for the error message."""
    met_integers = False
    """Whether an edit of gradients met a tensor whose dtype can't have one."""
    cleanups: tuple[Callable[[], None], ...] = ()
    """What is left to do about the last firing. It runs at the next, or when the scope closes."""

    def __init__(
        self,
        tap: AnyTap,
        module: nn.Module,
        path: str,
        kind: SiteKind,
        patterns: tuple[Pattern, ...],
    ) -> None:
        self.tap = tap
        self.module = module
        self.path = path
        self.kind = kind
        self.patterns = patterns
        self.list_name = tap.list_name or kind.list_name
        self.fired: dict[str, None] = {}
        """The keys that have fired, in order."""

    def site(self, key: str) -> str:
        return self.kind.site(self.path, key)

    def was_reached(self) -> bool:
        """Whether the module ran, even if no site fired."""
        return any((self.fired, self.offered, self.met_integers)) or self.called is not None

    def clean_up(self) -> None:
        cleanups, self.cleanups = self.cleanups, ()
        for cleanup in cleanups:
            cleanup()


def forget_passes(routes: list[Route]) -> None:
    """Reset the routes to an observer of inputs, outputs or names, whose scope opens again."""
    for route in routes:
        route.fired = {}
        if route.offered:
            route.offered = frozenset()


class SiteRecord(Record):
    """One firing of a site. Subclass it to add what a tap has found there."""

    call_number: tuple[int, int] | None = None
    """The `generate`, from 1, and the number in it, of a call that `calls=` has chosen."""

    def __init__(self, route: Route, key: str) -> None:
        self.route = route
        self.key = key

    @property
    def site(self) -> str:
        return self.route.kind.site(self.route.path, self.key)

    def deliver(self, log: object, is_repeat: bool) -> None:
        route = self.route
        if not is_repeat or log is route.tap.log:  # A scope that opened in one wants its repeats.
            route.fired[self.key] = None
            if (receiver := route.tap.receiver) and (scope := receiver[0]()) is not None:
                receiver[1](scope, self)


class TensorRecord(SiteRecord, KeptTensor):
    """The tensor at a site."""

    calls: tuple[Any, ...] = ()
    """The watched calls that the site fired in, if its scope watches any; see `open_calls`."""

    @property
    def owner(self) -> Hashable:
        return (self.route, self.key)
