"""The values of a capture: where they are kept, and the short ways in and out."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence, ValuesView

from torch import Tensor

from accessmix.capture.recording import Recording
from accessmix.core.keep import KeepOptions, KeepValue
from accessmix.core.log import END_OF_CHAIN, Log
from accessmix.core.state import ThreadState, here
from accessmix.core.taps import WHOLE, Route, TensorRecord
from accessmix.engines.execution_mode import ORDINARY
from accessmix.errors import AccessError
from accessmix.torch_private import eager_only


class RecordsBySite(dict[str, list[TensorRecord]]):
    """A record for each call of each site."""

    _cleared_at: int | None = None
    are_copies = False
    """If set, reading a record has nothing to check and nothing to wait for."""

    def forget(self) -> None:
        self._cleared_at = here.state.log.mark()
        self.clear()

    def visible(self) -> Mapping[str, Sequence[TensorRecord]]:
        """The records as code that runs now should see them."""
        log = here.state.log
        if log.recomputation is None:
            return self
        if self._cleared_at is not None and log.recomputation.began_before(self._cleared_at):
            raise AccessError(
                "A checkpoint reads this capture again in backward, but it was cleared since the "
                "forward pass. Call clear() after backward, or make a capture for each pass."
            )
        return _AsRecomputed(self, log)


class _AsRecomputed(Mapping[str, Sequence[TensorRecord]]):
    """A capture's records, as an edit that runs again in a checkpoint's backward sees them."""

    def __init__(self, records: RecordsBySite, log: Log) -> None:
        self._records = records
        self._log = log

    def __getitem__(self, site: str) -> Sequence[TensorRecord]:
        if visible := self._log.visible(self._records[site]):
            return visible
        raise KeyError(site)

    def __iter__(self) -> Iterator[str]:
        return (site for site in self._records if site in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class KeepCopy(KeepValue):
    """The tap of a capture that only copies, which is what nearly every captured tensor meets."""

    def __init__(self, options: KeepOptions, records: RecordsBySite) -> None:
        super().__init__(options)
        self._records = weakref.ref(records)  # The reason is that given at `Tap.deliver_to`.
        records.are_copies = True

    def take_output(self, state: ThreadState, route: Route, tensor: Tensor) -> bool:
        """In an ordinary pass, all from `fire` to `Capture._on_value` comes down to this."""
        log, records = state.log, self._records()
        if (
            records is None
            or state.paused
            or self.mode is not ORDINARY
            or route.patterns is not WHOLE
            or log.pending is not END_OF_CHAIN
            or log.wrapper_calls
            or log.is_recomputation
            or log.stops
        ):
            return False
        record, keeps_graph = TensorRecord(route, ""), self.keeps_graph
        record.tensor = (tensor if keeps_graph else tensor.detach()).clone()
        record.keeps_graph, record.position = keeps_graph, log.position
        log.position += 1
        route.fired = ("",)
        records.setdefault(route.path, []).append(record)
        return True


class Values(ValuesView[Tensor]):
    """A capture's `values()`, which reads all sites at once."""

    _mapping: Recording

    @eager_only
    def __iter__(self) -> Iterator[Tensor]:
        capture = self._mapping
        sites = capture._sites()
        if not isinstance(sites, RecordsBySite):
            return super().__iter__()
        if sites.are_copies and sum(map(len, sites.values())) == len(sites):
            return iter([calls[0].tensor for calls in sites.values()])
        return (
            calls[0].read(site) if len(calls) == 1 else capture[site]
            for site, calls in sites.copy().items()
        )
