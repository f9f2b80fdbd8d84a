"""A scope holds taps on a model for a while, and leaves no trace when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple, TypeVar

from torch import nn
from typing_extensions import Self

from accessmix import torch_private
from accessmix.core import call_hook
from accessmix.core.log import Log
from accessmix.core.matching import Match, yielded_nothing
from accessmix.core.route_set import RouteSet
from accessmix.core.state import ThreadState, here
from accessmix.engines import checkpoint, patches
from accessmix.engines.local_shards import RefuseShards, layout_of, refuse_local_shards
from accessmix.errors import AccessError, listed
from accessmix.torch_private import eager_only

S = TypeVar("S", bound="Scope")


class _Opening(NamedTuple):
    routes: RouteSet
    state: ThreadState
    required: list[Match]


class Scope:
    """Taps on a model, held by `with` or from `open()` to `close()`, in any order among scopes."""

    _advice = " Pass strict=False if that is expected."
    _reuses_routes = False
    """Whether the next opening may use the routes of the last; see `RouteSet.start_again`."""
    _last_opening: _Opening | None = None
    _watches_shards = False
    _is_enabled = True

    def __init__(self, model: nn.Module, strict: bool) -> None:
        self._model = model
        self._strict = strict
        self._opening: _Opening | None = None
        self._log: Log | None = None

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        """Add the scope's taps to `routes`, and return the matches that must yield something."""
        raise NotImplementedError

    def _finish(self) -> None:
        """Clean up once the taps are off, after an error too. An interrupt may run it twice."""

    def _drain(self) -> None:
        if self._log is not None:
            self._log.drain()

    @eager_only
    def open(self) -> Self:
        """Start to see the passes of this thread."""
        if not self._is_enabled:
            return self
        if self._opening is not None:
            raise AccessError("This scope is open already. Close it, or make another.")
        state = here.state
        checkpoint.switch_back_unless_recomputing(state)
        state.log.drain()
        last, self._last_opening = self._last_opening, None
        if last is not None and not last.routes.start_again():
            last = None
        opening = last or _Opening(RouteSet(self._model), state, [])
        try:
            self._opening, self._log = opening, state.log
            if last is None:
                opening.required.extend(self._add_taps(opening.routes))
                layout = layout_of(self._model) if self._strict else None
                self._watches_shards = layout is not None
                if layout is not None:
                    selectors = [match.selector for match in opening.required]
                    opening.routes.add(RefuseShards(layout), selectors)
            opening.routes.connect(state)
            patches.NEW_CHILDREN.acquire(self._on_new_child)
            if self._reuses_routes:
                self._last_opening = opening
        except BaseException:
            self._close(strict=False)
            raise
        return self

    @eager_only
    def close(self) -> None:
        """Take the taps off. What was recorded stays. Closing twice does nothing."""
        self._close(self._strict)

    def _close(self, strict: bool) -> None:
        opening = self._opening
        if opening is None:
            return
        try:
            self._take_off(opening)
        except BaseException:  # After an interrupt, the model must not stay half tapped.
            self._take_off(opening)
            raise
        finally:
            try:
                self._drain()
            finally:
                self._finish()
                self._opening = None
        opening.routes.end_passes()
        if strict:
            self._check(opening.routes, opening.required)

    def _take_off(self, opening: _Opening) -> None:
        checkpoint.switch_back_unless_recomputing(opening.state)
        patches.NEW_CHILDREN.release(self._on_new_child)
        opening.routes.disconnect(opening.state)

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        for match in required:
            if not match.has_fired():
                raise yielded_nothing(routes.tree, match, self._advice)
        refuse_missed_changes(routes)
        if not self._watches_shards:
            refuse_local_shards(self._model, (r for match in required for r in match.routes))

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        opening = self._opening
        if opening is None:
            return
        if (hook := call_hook.hook_of(parent)) is not None:
            hook.guard_deepcopy()  # A parametrization has just given it another class.
        # A thread can't connect routes for another. That case is reported when the scope closes.
        is_connected = opening.state is here.state and opening.routes in here.state.route_sets
        if is_connected and id(parent) in opening.routes.tree.visited:
            torch_private.children(parent)[name] = child  # torch is about to do the same.
            opening.routes.match_again(opening.state)

    @eager_only
    def __enter__(self) -> Self:
        return self.open()

    @eager_only
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._close(self._strict and kind is None)
        return None


def switched(scope: S, enabled: bool) -> S:
    """`scope`, which does nothing when it is opened unless it is `enabled`."""
    scope._is_enabled = enabled
    return scope


def refuse_missed_changes(routes: RouteSet) -> None:
    """Raise if modules came to selected paths unseen, even where a selector yielded something."""
    if routes.tree.has_changed() and (missed := routes.missed_changes()):
        raise AccessError(
            f"The scope missed the modules that were put at {listed(missed)} while it was open, by "
            "another thread or without assignment. Change the model before you open the scope."
        )


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Let this thread's passes go by: no scope sees them and no registry stores them.

    `WithAuxLosses` and `WithCaptures` still return their values.

    >>> model = nn.Sequential(nn.Linear(2, 2))
    >>> with am.capture(model, "0") as run:
    ...     with am.paused():
    ...         _ = model(torch.ones(2))
    ...     _ = model(torch.ones(2))
    >>> len(run.calls("0"))
    1
    """
    state = here.state
    before = state.paused
    try:
        state.paused = True
        yield
    finally:
        state.paused = before
