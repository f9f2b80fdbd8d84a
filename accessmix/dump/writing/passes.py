"""Decides which records belong to whole passes, so that the sites of a dump stay aligned.

A pass is an outermost call of a module that is, or contains, a selected one: usually the model, but
a submodule if the user calls that. Its records count only once its end has been seen.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from accessmix.core import dispatch

_MODULE_CALL = dispatch.call_module.__code__


class Call(NamedTuple):
    """One call of a module.

    An interrupt can end a call without any event. Its frame then tells a later call that is inside
    it from one that comes after it. Compiled code has no frame, and reports no inner calls.
    """

    path: str
    frame: FrameType | None = None
    thread: int = 0

    def is_running(self) -> bool:
        if self.frame is None:
            return False
        is_here = self.thread == threading.get_ident()
        frame = sys._getframe() if is_here else sys._current_frames().get(self.thread)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None


def current_call(path: str) -> Call:
    """The innermost call of a module on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return Call(path, frame, threading.get_ident())


class Passes:
    """Gives each record its position. The next pass reuses the positions of one that failed."""

    def __init__(self, commit: Callable[[int], None]) -> None:
        self._commit = commit
        self._outermost: Call | None = None
        self._next = 0
        self._whole = 0  # The number of records in passes that have ended well.
        self._in_batch = False
        self._called: set[str] = set()
        """The paths of the passes that weren't part of a batch."""
        self._has_lost_a_piece = False

    @property
    def may_be_misaligned(self) -> bool:
        """Whether the user has called several submodules one by one, and one has failed."""
        return self._has_lost_a_piece and len(self._called) > 1

    def begin(self, call: Call) -> None:
        if self._outermost is not None:
            if self._outermost.is_running():
                return
            self._drop(self._outermost)
        self._next = self._whole
        self._outermost = call

    def end(self, call: Call) -> None:
        if call == self._outermost:
            self._keep(call.path)

    def fail(self, call: Call) -> None:
        if call == self._outermost:
            self._drop(call)

    def add(self, path: str, writes: Sequence[Callable[[int], None]]) -> None:
        """Have the records of one firing at `path` written: each write gets its position."""
        call = self._outermost
        if call is not None and call.frame is not None and not call.is_running():
            self._drop(call)
        if self._outermost is None:
            self._next = self._whole
        for write in writes:
            write(self._next)
            self._next += 1
        if self._outermost is None:  # Outside any reported call, the firing is a pass by itself.
            self._keep(path)

    def begin_batch(self) -> None:
        """Let the passes from here to `end_batch` count together or not at all."""
        self._in_batch = True

    def end_batch(self, writes: Sequence[Callable[[int], None]]) -> None:
        """`writes` are for the records that belong to the batch itself, and to no pass."""
        for write in writes:
            write(self._whole)
            self._whole += 1
        self._commit(self._whole)
        self._in_batch = False

    def _keep(self, path: str) -> None:
        self._whole = self._next
        self._outermost = None
        if not self._in_batch:
            self._called.add(path)
            self._commit(self._whole)

    def _drop(self, call: Call) -> None:
        if call.path and not self._in_batch:
            self._has_lost_a_piece = True
            self._called.add(call.path)
        self._outermost = None
