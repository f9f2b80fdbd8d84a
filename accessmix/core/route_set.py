"""`RouteSet`: the routes of one scope, and how they are put on modules and taken off again."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import nn

from accessmix import torch_private
from accessmix.core.call_hook import ClassCache, Tables, connect_routes, disconnect_routes
from accessmix.core.gradients.tap import GradientTap
from accessmix.core.matching import Match, descendant_routes, make_routes
from accessmix.core.sites.kinds import FUNCTION, REGISTERED
from accessmix.core.sites.selectors import Selector, output_of
from accessmix.core.sites.tree import Tree
from accessmix.core.state import SavedCursors, ThreadState, here, lock
from accessmix.core.taps import EDIT_GRADIENT, AnyTap, Route, forget_passes
from accessmix.engines import checkpoint, patches, pipelines, views
from accessmix.engines.execution_mode import current_mode
from accessmix.engines.patch import Patch
from accessmix.errors import AccessError

MODEL = [output_of("")]
"""The selectors for a `CallTap` on the model itself."""

_taps_added = itertools.count()


class _AddedTap(NamedTuple):
    tap: AnyTap
    routes: list[Route]
    matches: list[Match]


def _next_order(tap: AnyTap) -> tuple[int, int]:
    # Backward runs in reverse, and edits are to apply in the order in which they were opened.
    serial = next(_taps_added)
    return (tap.stage, -serial if tap.stage == EDIT_GRADIENT else serial)


class RouteSet:
    """The routes of one scope. A checkpoint keeps them, to recompute after the scope has closed."""

    forgetting: weakref.WeakMethod[Callable[[], AbstractContextManager[None]]] | None = None
    """A context in which a scope drops records itself, for `without_a_trace`. It is set by a scope
    that may be read during such a pass, and drops them afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tree = Tree(model)
        self._first_tree = self.tree
        self.asks_for_names = False
        self._added: list[_AddedTap] = []
        self._descendants: list[Route] = []
        self._patches: set[Patch] = {patches.CHECKPOINT, patches.LATE_IMPORTS}
        self._classes = ClassCache()
        self._thread = threading.get_ident()
        # A thread's tables can't be looked up from another, which may be the one to disconnect.
        self._tables: dict[ThreadState, Tables] = {}

    def routes(self) -> list[Route]:
        routes = []
        for added in self._added:
            routes += added.routes
        return routes

    def add(self, tap: AnyTap, selectors: list[Selector]) -> list[Match]:
        """Lead the sites of `selectors` to `tap`, once this set is connected."""
        tap.order = _next_order(tap)
        tap.log = here.state.log
        tap.mode = current_mode()
        routes, matches = make_routes(self.tree, tap, selectors)
        for special in self.tree.special_classes if tap.keeps_graph else ():
            if special.wrong_gradients:
                raise AccessError(
                    f"A loss on {selectors[0].text!r} would get wrong gradients "
                    f"{special.wrong_gradients}."
                )
        if tap.must_recompute and not checkpoint.CAN_RECOMPUTE:
            raise torch_private.missing(
                "the frame class of torch.utils.checkpoint", "An edit with gradients enabled"
            )
        tap.prepare(routes)
        self._added.append(_AddedTap(tap, routes, matches))
        kinds = {match.selector.kind for match in matches}
        if FUNCTION in kinds:
            self._descendants = descendant_routes(self.tree, self.routes())
            self._patches.add(patches.TRACED_FUNCTIONS)
        self.asks_for_names |= REGISTERED in kinds
        if tap.keeps_graph or isinstance(tap, GradientTap):
            self.follow_data_parallel_calls()
        if isinstance(tap, GradientTap):
            self._patches.add(patches.BACKWARD_START)
        return matches

    def start_again(self) -> bool:
        """Get ready to be connected once more. Returns False if a new set would be different.

        The taps must keep nothing from pass to pass, and the selectors must be free of `@`.
        """
        if self.tree is not self._first_tree or not self.tree.is_current():
            return False
        log, mode = here.state.log, current_mode()
        for tap, routes, _ in self._added:
            # These can't be set anew, as a checkpoint of an earlier pass may still use the tap.
            if tap.log is not log or tap.mode is not mode:
                return False
            tap.order = _next_order(tap)
            forget_passes(routes)
        if patches.DDP in self._patches:
            self.follow_data_parallel_calls()  # A further engine may have been imported since.
        self._classes = ClassCache()
        return True

    def follow_data_parallel_calls(self) -> None:
        """Have the data-parallel wrappers report when their calls begin and end."""
        with lock:  # Another thread may be going through the patches, to recompute.
            self._patches.update(patches.for_data_parallel())

    def save_cursors(self) -> SavedCursors:
        return [(cursor, cursor.get()) for added in self._added for cursor in added.tap.cursors]

    @contextlib.contextmanager
    def without_a_trace(self) -> Iterator[None]:
        """Leave the passes in this block uncounted and, in the end, unrecorded."""
        cursors = self.save_cursors()
        forgetting = None if self.forgetting is None else self.forgetting()
        try:
            with self._delivering_nothing() if forgetting is None else forgetting():
                yield
        finally:
            for cursor, position in cursors:
                cursor.set(position)

    @contextlib.contextmanager
    def _delivering_nothing(self) -> Iterator[None]:
        receivers = {added.tap: added.tap.receiver for added in self._added}
        try:
            for tap in receivers:
                tap.receiver = None
            yield
        finally:
            for tap, receiver in receivers.items():
                tap.receiver = receiver

    def connect(self, state: ThreadState) -> None:
        """Start to see the passes of the thread that calls this, whose state is `state`."""
        with lock:
            state.route_sets += (self,)
            state.asks_for_names |= self.asks_for_names
            if pipelines.MODULE in sys.modules:
                self._patches.add(patches.PIPELINES)
            self._acquire_patches(state)
            tables = self._tables.setdefault(state, {})
            for added in self._added:
                connect_routes(added.routes, tables, self._classes)
            if self._descendants:
                connect_routes(self._descendants, tables, self._classes)

    def _acquire_patches(self, state: ThreadState) -> None:
        for special in self.tree.special_classes:
            if special.has_fast_path:
                self._patches.add(patches.FAST_PATH)
        holder = (self, state)
        for patch in self._patches:
            patch.acquire(holder)

    def disconnect(self, state: ThreadState) -> None:
        """Stop seeing a thread's passes. It works from any thread, and after any interrupt."""
        with lock:
            disconnect_routes(self._tables.get(state, {}))
            self._tables.pop(state, None)
            holder = (self, state)
            for patch in self._patches:
                patch.release(holder)
            # This comes last, so that a disconnection that was interrupted is taken up again.
            others, asks_for_names = [], False
            for other in state.route_sets:
                if other is not self:
                    others.append(other)
                    asks_for_names |= other.asks_for_names
            state.asks_for_names, state.route_sets = asks_for_names, tuple(others)

    def end_passes(self) -> None:
        """Finish what the last passes left open. The scope is closing, so no more will come."""
        if patches.BACKWARD_START in self._patches:
            views.settle_all(self._thread)
        for added in self._added:
            if added.tap.needs_call:
                for route in added.routes:
                    route.clean_up()

    def match_again(self, state: ThreadState) -> None:
        """Match the selectors in the changed model. A site keeps its route and count of calls."""
        with lock:
            self.tree = Tree(self.model)
            tables = self._tables[state]
            for added in self._added:
                self._match_again(added, tables)
            disconnect_routes({route: tables.pop(route) for route in self._descendants})
            self._descendants = descendant_routes(self.tree, self.routes())
            connect_routes(self._descendants, tables, self._classes)
            self._acquire_patches(state)

    def _match_again(self, added: _AddedTap, tables: Tables) -> None:
        selectors = [match.selector for match in added.matches]
        new_routes, new_matches = make_routes(self.tree, added.tap, selectors, required=False)
        old = {(route.path, route.kind): route for route in added.routes}
        kept = {new: old.get((new.path, new.kind), new) for new in new_routes}
        stays = {route for new, route in kept.items() if route.module is new.module}
        for route in added.routes:
            if route not in stays:
                disconnect_routes({route: tables.pop(route)})
        for new, route in kept.items():
            if route is new:
                added.tap.prepare([route])
            if route not in tables:
                route.module = new.module
                connect_routes([route], tables, self._classes)
        added.routes[:] = kept.values()
        for match, new_match in zip(added.matches, new_matches, strict=True):
            match.routes[:] = dict.fromkeys([*match.routes, *(kept[r] for r in new_match.routes)])

    def missed_changes(self) -> list[str]:
        """The selected paths that hold another module now than the one that is tapped."""
        tree, missed = Tree(self.model), []
        for added in self._added:
            tapped = {id(route.module) for route in added.routes}
            for match in added.matches:
                modules = tree.select(match.selector, required=False)
                missed += [path for key, (path, _) in modules.items() if key not in tapped]
        return list(dict.fromkeys(missed))
