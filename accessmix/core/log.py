"""What taps find in a forward pass, and the log that delivers it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Sequence
from typing import TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.engines.cpu_copy import Arrival
from accessmix.engines.tensors import is_differentiable
from accessmix.errors import AccessError


class Record:
    """Something that happened in a forward pass, such as one firing of a site."""

    @property
    def site(self) -> str:
        raise NotImplementedError

    def deliver(self, log: object, is_repeat: bool) -> None:
        """Go to whoever asked for this record. `log` calls this once, in eager code.

        It `is_repeat` if a checkpoint's recomputation made it.
        """
        raise NotImplementedError


class KeptTensor(Record):
    """A record that holds a tensor, which later changes by the model can't silently reach."""

    tensor: Tensor
    keeps_graph = False
    version: int | None = None
    """The tensor's version at the site, if it is the model's own tensor and not a copy."""
    arrival: Arrival | None = None
    """The handle of a copy to the CPU. `tensor` then has its shape and dtype, `read` its values."""
    position = 0
    """The log's position when the record was delivered."""

    @property
    def owner(self) -> Hashable:
        """What tells this record's site, and its receiver, from all others."""
        raise NotImplementedError

    def read(self, site: str) -> Tensor:
        if self.arrival is not None:
            return self.arrival.wait(self.tensor)
        if self.version is not None and self.version != torch_private.version(self.tensor):
            raise AccessError(
                f"The tensor at {site!r} was changed in place after it was recorded with "
                "copy=False. Leave copy on to keep the value that it had at the site."
            )
        return self.tensor

    def reroute(self, tensor: Tensor) -> None:
        """Take the same value with another way into the graph: as an output of a wrapper."""
        if self.version is not None:
            unchanged = self.version == torch_private.version(self.tensor)
            self.version = torch_private.version(tensor) if unchanged else -1
        self.tensor = tensor


K = TypeVar("K", bound=KeptTensor)


class _Pending:
    """A link of the chain in which compiled code leaves its records, newest first.

    Dynamo guards on the type of what a new link points to. So all links have one class, whatever
    their records are, and the chain ends in a link and not in None.
    """

    previous: _Pending

    def __init__(self, record: Record | None) -> None:
        self.record = record
        """The link's record, or None once that has been delivered."""


END_OF_CHAIN = _Pending(None)


class Stop(BaseException):
    """The signal to end a pass early. Not an `Exception`, so a model's handlers let it through."""

    def __init__(self, wrapper_depth: int) -> None:
        self.wrapper_depth = wrapper_depth


_logs = itertools.count()
_POSITIONS_PER_LOG = 2**48


class Recomputation:
    """The tensors that a checkpoint records when it runs again. No scope receives them.

    An edit that reads a capture runs again too, and has to read what it read the first time.
    """

    def __init__(self, start: int, unreachable_from: int | None) -> None:
        self.start = start
        """The position of the forward pass's log when the checkpoint began."""
        self.unreachable_from = unreachable_from
        """Where the outermost reentrant checkpoint began, if this runs in one's backward pass."""
        self._records: dict[Hashable, list[KeptTensor]] = {}

    def add(self, record: KeptTensor) -> None:
        self._records.setdefault(record.owner, []).append(record)

    def began_before(self, position: int) -> bool:
        """Whether the forward pass's thread came to `position` after the checkpoint had begun."""
        return self.start <= position < (self.start // _POSITIONS_PER_LOG + 1) * _POSITIONS_PER_LOG

    def visible(self, records: Sequence[K]) -> list[K]:
        """The `records` from before the checkpoint, and then the ones made again so far."""
        earlier = [record for record in records if not self.began_before(record.position)]
        again = self._records.get(records[0].owner, [])
        return [*earlier, *(record for record in again if isinstance(record, type(records[0])))]

    def check_reachable(self, record: KeptTensor) -> None:
        """Refuse a tensor of an enclosing reentrant checkpoint, which backward would reenter."""
        if self.unreachable_from is None:
            return
        if record.keeps_graph and self.unreachable_from <= record.position < self.start:
            raise AccessError(
                f"{record.site!r} is read inside a reentrant checkpoint, but was captured in "
                "another one around it. Pass use_reentrant=False, or capture with detach=True."
            )


class Log:
    """Delivers one thread's records in the order in which they were made."""

    def __init__(self, recomputation: Recomputation | None = None) -> None:
        # A recomputation's log is no subclass, for which Dynamo would compile another graph.
        self.recomputation = recomputation
        self.is_recomputation = recomputation is not None
        self.pending = END_OF_CHAIN
        self.position = recomputation.start if recomputation else next(_logs) * _POSITIONS_PER_LOG
        """The count of delivered tensors. Each thread has a range of its own."""
        self.wrapper_calls: dict[Hashable, list[KeptTensor]] = {}
        """For each open call of a data-parallel wrapper or a reentrant checkpoint, the records made
        in it that keep a graph. Those wrappers have to treat them as outputs of their own."""
        self.stops: list[Stop] = []
        self._draining = threading.RLock()

    def write(self, record: Record) -> None:
        if is_dynamo_compiling():
            # Traced code can't call the receiver. It never reads this chain, so Dynamo needs no
            # guard on it. A list would be guarded on its length, and compiled again for each call.
            link = _Pending(record)
            link.previous, self.pending = self.pending, link
            return
        if self.pending is not END_OF_CHAIN:
            self.drain()
        if isinstance(record, KeptTensor):
            record.position = self.position
            self.position += 1
            if self.wrapper_calls or self.is_recomputation:
                self._note(record)
        record.deliver(self, self.is_recomputation)

    def drain(self) -> None:
        """Deliver the records that compiled code has left."""
        if self.pending is END_OF_CHAIN:
            return
        with self._draining:
            link, self.pending = self.pending, END_OF_CHAIN
            newest_first = []
            # A graph that was running during the last drain links to records delivered since.
            while link.record is not None:
                newest_first.append(link.record)
                link.record, link.previous, link = None, END_OF_CHAIN, link.previous
            for record in reversed(newest_first):
                self.write(record)

    def mark(self) -> int:
        """Take a position, for an event that has to be told from those before and after it."""
        self.position += 1
        return self.position - 1

    def _note(self, record: KeptTensor) -> None:
        if self.recomputation is not None:
            self.recomputation.add(record)
        if record.keeps_graph and is_differentiable(record.tensor):
            for records in list(self.wrapper_calls.values()):
                records.append(record)

    def visible(self, records: Sequence[K]) -> Sequence[K]:
        """The records of one site that code which runs now should see."""
        if self.recomputation is None or not records:
            return records
        self.drain()
        return self.recomputation.visible(records)

    def begin_wrapper_call(self, wrapper: Hashable) -> None:
        self.drain()
        self.wrapper_calls[wrapper] = []

    def end_wrapper_call(self, wrapper: Hashable) -> list[KeptTensor]:
        try:
            self.drain()
        finally:
            records = self.wrapper_calls.pop(wrapper, [])
        return records

    def stop_if_due(self) -> None:
        for stop in self.stops:
            # A wrapper that was entered since the scope opened has to finish its call first.
            if len(self.wrapper_calls) <= stop.wrapper_depth:
                raise stop
