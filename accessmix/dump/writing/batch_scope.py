"""The scope of `dump_batches`, which knows where each batch begins and ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from accessmix.capture.reducing import Reducer
from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.route_set import RouteSet
from accessmix.core.sites.selectors import Selector
from accessmix.core.stopping import Stopper
from accessmix.dump.files.folder import Opening
from accessmix.dump.files.manifest import Progress
from accessmix.dump.files.shard import SiteTensor
from accessmix.dump.files.writer import Writer
from accessmix.dump.writing.scope import Dumping
from accessmix.dump.writing.taps import CopyRecord
from accessmix.dump.writing.tokens import TokenRows


class BatchDumping(Dumping):
    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        selectors: list[Selector],
        reducer: Reducer,
        dtype: torch.dtype | None,
        opening: Opening,
        strict: bool,
        stop: bool,
        rows: TokenRows | None,
    ) -> None:
        super().__init__(model, folder, selectors, reducer, dtype, opening, strict)
        self._stops = stop
        self._stopper: Stopper | None = None
        self._has_run = False
        self._rows = rows
        self.progress = Progress() if opening.resumed is None else opening.resumed.progress

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        matches = super()._add_taps(routes)
        if self._rows is not None:
            self._rows.watch(routes, matches)
        self._stopper = Stopper(routes, matches) if self._stops else None
        return matches

    def run_batch(
        self, forward: Callable[[], object], kept: list[SiteTensor], progress: Progress
    ) -> None:
        """Keep all the passes that `forward` makes, or none. An exception has to end the scope."""
        assert self._writer is not None
        self._has_run = True
        self._passes.begin_batch()
        try:
            forward()
        except Stop as signal:
            if self._stopper is None or signal is not self._stopper.stop:
                raise
            signal.__traceback__ = None  # Its frames hold the activations.
        self._drain()
        if self._stopper is not None:
            self._stopper.start_again()
        self.progress = progress
        add = self._writer.add_tensor
        self._passes.end_batch([functools.partial(add, record=record) for record in kept])

    def _commit(self, records: int) -> None:
        assert self._writer is not None
        self._writer.commit(records, self.progress)

    def _on_value(self, record: CopyRecord) -> None:
        if self._rows is not None:
            self._rows.check_tokens(record)
        if self._stopper is None:
            super()._on_value(record)
        elif not self._stopper.is_done:  # A pass that can't be cut short runs on, and adds nothing.
            super()._on_value(record)
            self._stopper.on_record(record)

    def _changes_tensors(self) -> bool:
        return self._rows is not None or super()._changes_tensors()

    def _to_store(self, name: str, tensor: Tensor, record: CopyRecord) -> Tensor:
        # Padding goes first, as it may hold anything, even what the dtype can't.
        if self._rows is not None:
            tensor = self._rows.rows(name, tensor, record)
        return super()._to_store(name, tensor, record)

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        if not self._was_done():
            super()._check(routes, required)

    def _lacks_sites(self) -> bool:
        return not self._was_done() and super()._lacks_sites()

    def _was_done(self) -> bool:
        """Whether this is a resume that has found nothing left to do."""
        return bool(self.progress.batches) and not self._has_run

    def _finish(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        super()._finish()


class Rehearsal(BatchDumping):
    """It keeps in memory what it would write."""

    def _new_writer(self) -> Writer:
        self.records: list[SiteTensor] = []
        return cast(Writer, _InMemory(self.records))


class _InMemory:
    def __init__(self, records: list[SiteTensor]) -> None:
        self._records = records

    def add(self, position: int, nbytes: int, read: Callable[[], SiteTensor]) -> None:
        self.add_tensor(position, read())

    def add_tensor(self, position: int, record: SiteTensor) -> None:
        self._records[position:] = [record]

    def commit(self, records: int, progress: Progress) -> None:
        del self._records[records:]

    def flush(self, state: str) -> None:
        pass
