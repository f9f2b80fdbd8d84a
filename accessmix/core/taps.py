"""A tap is what happens at a site. A route leads to it from one module."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.core import torch_private
from accessmix.core.compile import lasting_copy
from accessmix.core.selectors import CALL, INPUT, OUTPUT, Pattern, site_name
from accessmix.core.state import Clock, Log, Record, Sink, here
from accessmix.errors import AccessError

# The order of taps at one site. Backward meets them in reverse, so that gradients too are observed
# after they are edited.
EDIT, OBSERVE_GRADIENT, EDIT_GRADIENT, OBSERVE = range(4)

Reduce = Callable[[Tensor], Tensor]


class Inbox(Protocol):
    def deliver(self, site: str, record: Record) -> None: ...


class Tap:
    """Runs in forward passes, in their recomputation, and in Dynamo's trace of either.

    So a tap only computes on tensors and writes records. All else is done by its inbox, which gets
    each record once, in eager code. The inbox is held weakly: autograd's graph keeps taps alive,
    and the garbage collector can't see a cycle that runs through it.
    """

    rank = OBSERVE
    always_due = True
    pausable = True
    keeps_graph = False
    must_replay = False

    # Set when the scope opens.
    order = (OBSERVE, 0)
    log: Log
    circumstances: tuple[Any, ...]
    inbox: weakref.ref[Any] | None = None

    def report_to(self, inbox: Inbox) -> Tap:
        self.inbox = weakref.ref(inbox)
        return self

    def prepare(self, routes: list[Route]) -> list[Clock]:
        """Set up the routes. Returns the clocks that the tap will advance."""
        return []

    def is_due(self, route: Route, key: str) -> bool:
        """Unless `always_due`, asked once for each call that reaches the route."""
        raise NotImplementedError

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        """Returns the tensor that the model goes on with, or None for the same one."""
        raise NotImplementedError

    def enter(self, route: Route, inputs: dict[str, Any]) -> None:
        """A module's call begins. For routes of the kind CALL."""

    def leave(self, route: Route, output: Any) -> None:
        """A module's call has ended. For routes of the kind CALL."""

    def fail(self, route: Route, error: Exception) -> None:
        """A module's call has raised. For routes of the kind CALL."""


class Route:
    """The sites of one kind that one tap wants from one module."""

    parameters: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # Positional ones, all.
    turns: dict[str, Clock]
    tickets: Clock
    offered: frozenset[str] = frozenset()  # Keys that came by unasked, for the error message.

    def __init__(
        self, tap: Tap, module: nn.Module, path: str, kind: str, patterns: tuple[Pattern, ...]
    ) -> None:
        self.tap = tap
        self.module = module
        self.path = path
        self.kind = kind
        self.sees_inputs = kind in (INPUT, CALL)
        self.patterns = patterns
        self.fired: dict[str, bool] = {}  # A set would be one more object for the collector.

    def site(self, key: str) -> str:
        return site_name(self.path, self.kind, key)

    def describe(self, record: Record) -> str:
        return self.site(record.key)

    def receive(self, record: Record, log: Log) -> None:
        tap = self.tap
        if log is tap.log:  # Any other log is a recomputation's.
            key = record.key
            self.fired[key] = True
            if tap.inbox is not None and (inbox := tap.inbox()) is not None:
                is_plain = not key and self.kind == OUTPUT
                inbox.deliver(self.path if is_plain else self.site(key), record)


def keep(sink: Sink, key: str, tensor: Tensor, detach: bool, to_cpu: bool, copy: bool) -> Record:
    """A record of `tensor` that later changes can't silently reach."""
    # The record is made last: Dynamo would return its first tensor from the graph, too.
    kept = tensor.detach() if detach else tensor
    version = arrival = None
    if is_dynamo_compiling():
        kept = kept.to("cpu") if to_cpu and not kept.is_cpu else lasting_copy(kept)
    elif to_cpu and not kept.is_cpu:
        kept = kept.to("cpu", non_blocking=tensor.is_cuda)
        if tensor.is_cuda:
            arrival = torch.cuda.current_stream(tensor.device).record_event()
    elif copy or (version := torch_private.version(tensor)) is None:
        kept = kept.clone()  # Also where a change could not be detected.
    record = Record(sink, key, kept)
    if version is not None or arrival is not None:
        record.version, record.arrival = version, arrival
    if not detach:
        record.carried = True
    return record


def look_at(function: Callable[[Tensor], Any], tensor: Tensor, route: Route, key: str) -> Any:
    """Call an observer's function, which must not change the model's tensor."""
    version = torch_private.version(tensor)
    result = function(tensor.clone() if version is None else tensor)
    if torch_private.version(tensor) != version:
        raise AccessError(
            f"At {route.site(key)!r}, a reduce or a statistic changed the model's tensor in place. "
            "Use operations that return a new tensor; to change the model's, use am.edit."
        )
    return result


class Keep(Tap):
    """Records the value at a site."""

    def __init__(self, detach: bool, to_cpu: bool, copy: bool, reduce: Reduce | None) -> None:
        self.detach = detach
        self.to_cpu = to_cpu
        self.copy = copy
        self.reduce = reduce
        self.keeps_graph = not detach

    def reduced(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        if self.reduce is None:
            return tensor
        if self.detach:
            tensor = tensor.detach()
        elif self.copy and tensor.requires_grad:
            tensor = tensor.clone()  # `reduce` may save it for backward.
        reduced = look_at(self.reduce, tensor, route, key)
        if not isinstance(reduced, Tensor):
            raise AccessError(
                f"At {route.site(key)!r}, reduce returned a {type(reduced).__name__}. "
                "It must return one tensor."
            )
        return reduced

    def record(self, route: Route, key: str, tensor: Tensor) -> Record:
        # Always a copy: a slice would pin the whole storage.
        return keep(route, key, self.reduced(route, key, tensor), self.detach, self.to_cpu, True)

    def apply(self, route: Route, key: str, tensor: Tensor) -> None:
        if self.reduce is None:
            here.state.log.write(keep(route, key, tensor, self.detach, self.to_cpu, self.copy))
        else:
            here.state.log.write(self.record(route, key, tensor))


class Turn:
    """A link in a chain that says, call by call, whether a tap is due.

    Dynamo guards on `due` alone, where a counter would have it compile again for each count.
    """

    def __init__(self, due: bool, following: Turn | None = None) -> None:
        self.due = due
        # With none, the same for ever: two links, as Dynamo guards on one that is its own next.
        self.following = following or Turn(due, self)


def take_turn(clock: Clock) -> bool:
    turn: Turn = clock.now
    clock.set(turn.following)
    return turn.due
