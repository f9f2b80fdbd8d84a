"""Which calls a tap acts on, for `edit(calls=)` and `monitor(every=)`.

Dynamo would guard on a counter's value, and compile again for each count. So the calls are links in
a chain, and traced code only reads whether the next link is due.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from torch.compiler import is_dynamo_compiling

from accessmix.core.log import Record
from accessmix.core.state import Cursor, here
from accessmix.engines.operators import drain_when_run
from accessmix.errors import AccessError

LOOKAHEAD = 4096
"""Traced code can't add links, so this many are kept ready. It may use half in one graph."""


class CallLink:
    next: CallLink | None = None

    def __init__(self, number: int, is_due: bool) -> None:
        self.number = number
        self.is_due = is_due


class CallSchedule:
    """A chain of calls from number `first` on, of which `is_due` picks some.

    From call `repeats_from` on, the answers repeat every `period` calls. If that happens soon, the
    chain is a loop. Otherwise it grows as it is used.
    """

    def __init__(
        self, is_due: Callable[[int], bool], repeats_from: int, period: int = 1, first: int = 0
    ) -> None:
        self._is_due = is_due
        # Dynamo guards on a link that is its own next, so a loop has at least two.
        end = repeats_from + max(period, 2)
        self._grows = end - first > LOOKAHEAD
        links = [CallLink(n, is_due(n)) for n in range(first, min(end, first + LOOKAHEAD))]
        self.start = CallLink(first - 1, False)
        """Where a cursor stands before the first call."""
        for link, following in zip([self.start, *links], links, strict=False):
            link.next = following
        self._last = links[-1]
        if not self._grows:
            self._last.next = links[repeats_from - first]

    def advance(self, cursor: Cursor[CallLink]) -> bool:
        """Move on to the next call, and tell whether it is due."""
        link = cursor.get().next
        if link is None:
            raise AccessError(
                f"One compiled graph calls a site more than {LOOKAHEAD // 2} times, which is too "
                "many for calls= or every=. Compile the body of the loop instead."
            )
        cursor.set(link)
        if self._grows:
            if is_dynamo_compiling():
                drain_when_run()
            here.state.log.write(_LinkUsed(self, link))
        return link.is_due

    def next_due(self, after: int) -> int:
        return next(filter(self._is_due, itertools.count(after + 1)))

    def keep_ahead_of(self, link: CallLink) -> None:
        while self._last.number < link.number + LOOKAHEAD:
            number = self._last.number + 1
            self._last.next = self._last = CallLink(number, self._is_due(number))


class _LinkUsed(Record):
    def __init__(self, schedule: CallSchedule, link: CallLink) -> None:
        self.schedule = schedule
        self.link = link

    def deliver(self, log: object, is_repeat: bool) -> None:
        self.schedule.keep_ahead_of(self.link)
