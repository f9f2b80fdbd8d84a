"""The routes that each thread has on one module."""

from __future__ import annotations

import threading

from accessmix.core.module_call import UNKNOWN_SIGNATURE
from accessmix.core.taps import EDIT, Route

Routes = tuple[Route, ...]


class RouteTable:
    """One thread's routes on one module, each list in the order in which its taps run."""

    def __init__(self) -> None:
        self.calls: Routes = ()
        self.inputs: Routes = ()
        self.outputs: Routes = ()
        self.names: Routes = ()
        self.functions: Routes = ()
        self.as_descendant: Routes = ()
        self.needs_call = False
        """Whether any tap has to see the arguments of the module's calls."""
        self.signature = UNKNOWN_SIGNATURE
        self.edits: Routes = ()
        """Those of `outputs` that replace the value."""
        self.engine_hooks = 0
        """How many of the module's forward hooks belong to an engine, and read nothing."""
        self.is_parallel = False
        """Whether one of those completes the output, as under tensor parallelism."""
        self.in_call = False
        """Whether the module is being called. If not, its `forward` was called directly."""
        self.edits_in_forward: Routes = ()
        """The edits that the call under way leaves to `forward`, so that hooks see their result."""

    def note_call(self, in_call: bool, edits_in_forward: Routes) -> None:
        self.in_call, self.edits_in_forward = in_call, edits_in_forward

    def is_empty(self) -> bool:
        return not (
            self.outputs
            or self.inputs
            or self.names
            or self.calls
            or self.functions
            or self.as_descendant
        )

    def add(self, route: Route, last: bool = False) -> None:
        """Traced code passes `last` to skip the sorting, because reading `tap.order` adds a guard.

        It only adds observers, which run last anyway.
        """
        present = getattr(self, route.list_name)
        if last or not present:
            setattr(self, route.list_name, (*present, route))
        elif route not in present:
            in_order = sorted((*present, route), key=lambda each: each.tap.order)
            setattr(self, route.list_name, tuple(in_order))
        if not last:
            self._find_edits()
        if self.inputs or (route.tap.needs_call and route.list_name not in ("names", "functions")):
            self.needs_call = True

    def remove(self, route: Route, last: bool = False) -> None:
        present = getattr(self, route.list_name)
        if last or (len(present) == 1 and present[0] is route):
            setattr(self, route.list_name, present[:-1])
        else:
            setattr(self, route.list_name, tuple(each for each in present if each is not route))
        if not last:
            self._find_edits()
        if self.needs_call and not (self.calls or self.inputs):
            self.signature = UNKNOWN_SIGNATURE  # Dynamo would guard on one that is left over.
            self.needs_call = any([each.tap.needs_call for each in self.outputs])

    def _find_edits(self) -> None:
        self.edits = tuple(route for route in self.outputs if route.tap.stage == EDIT)


class RouteTables(threading.local):
    """`table` is that of the thread that reads it."""

    def __init__(self) -> None:
        self.table = RouteTable()

    def __deepcopy__(self, memo: dict[int, object]) -> RouteTables:
        return self  # The copy of the module is about to lose it.


class TracedRouteTables:
    """Dynamo can't make a `threading.local`, and what it traces happens on one thread anyway."""

    def __init__(self) -> None:
        self.table = RouteTable()
