"""A scope holds taps on a model for a while, and leaves no trace when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

from torch import nn

from accessmix.core.state import Log, ThreadState, here
from accessmix.core.torch_private import eager_only
from accessmix.core.wiring import Request, Wiring, has_yielded, yielded_nothing
from accessmix.errors import AccessError

S = TypeVar("S", bound="Scope")


class Scope:
    """Use it in a `with` statement, or call `open()` and `close()`, in any order among scopes."""

    _advice = " Pass strict=False if that is expected."

    def __init__(self, model: nn.Module, strict: bool) -> None:
        self._model = model
        self._strict = strict
        self._open: tuple[Wiring, ThreadState, list[Request]] | None = None
        self._log: Log | None = None

    def _wire(self, wiring: Wiring) -> list[Request]:
        """Add the taps, and return the requests that must yield something."""
        raise NotImplementedError

    def _finish(self) -> None:
        """Runs once the taps are off, after an error too."""

    def _drain(self) -> None:
        if self._log is not None:
            self._log.drain()

    @eager_only
    def open(self: S) -> S:
        """Start to see the passes of this thread."""
        if self._open is not None:
            raise AccessError("This scope is open already. Close it, or make another.")
        state = here.state
        state.log.drain()
        wiring = Wiring(self._model)
        try:
            self._open = (wiring, state, self._wire(wiring))
            self._log = state.log
            wiring.connect(state)
        except BaseException:
            self._open = None
            wiring.disconnect(state)
            self._finish()
            raise
        return self

    @eager_only
    def close(self) -> None:
        """Take the taps off. What was recorded stays. Closing twice does nothing."""
        self._close(self._strict)

    def _close(self, strict: bool) -> None:
        if self._open is None:
            return
        wiring, state, requests = self._open
        try:
            wiring.disconnect(state)
            self._drain()
        finally:
            self._open = None
            self._finish()
        if strict:
            for request in requests:
                if not has_yielded(request):
                    raise yielded_nothing(wiring.tree, request, self._advice)

    @eager_only
    def __enter__(self: S) -> S:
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
    before, state.paused = state.paused, True
    try:
        yield
    finally:
        state.paused = before
