"""The scope of `dump_batches`, which knows where each batch begins and ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.route_set import RouteSet
from accessmix.core.sites.selectors import Selector
from accessmix.core.stopping import Stopper
from accessmix.dump_files.folder import Opening
from accessmix.dump_files.manifest import Progress
from accessmix.dump_files.shard import SiteTensor
from accessmix.observe.dump.halves import Halves
from accessmix.observe.dump.scope import Dumping
from accessmix.observe.dump.taps import CopyRecord
from accessmix.observe.dump.tokens import real_rows
from accessmix.reducing import Reducer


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
        halves: Halves,
    ) -> None:
        super().__init__(model, folder, selectors, reducer, dtype, opening, strict)
        self._stops = stop
        self._stopper: Stopper | None = None
        self._real_tokens: Tensor | None = None
        self._has_run = False
        self._halves = halves
        self.progress = Progress() if opening.resumed is None else opening.resumed.progress

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        matches = super()._add_taps(routes)
        self._stopper = Stopper(routes, matches) if self._stops else None
        return matches

    def run_batch(
        self,
        forward: Callable[[], object],
        real_tokens: Tensor | None,
        kept: list[SiteTensor],
        progress: Progress,
    ) -> None:
        """Keep all the passes that `forward` makes, or none. An exception has to end the scope."""
        assert self._writer is not None
        self._real_tokens, self._has_run = real_tokens, True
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
        self._halves.check_site(record.route, record.key)
        if self._stopper is None:
            super()._on_value(record)
        elif not self._stopper.is_done:  # A pass that can't be cut short runs on, and adds nothing.
            super()._on_value(record)
            self._stopper.on_record(record)

    def _changes_tensors(self) -> bool:
        return self._real_tokens is not None or super()._changes_tensors()

    def _to_store(self, name: str, tensor: Tensor) -> Tensor:
        # Padding goes first, as it may hold anything, even what the dtype can't.
        if self._real_tokens is not None:
            tensor = real_rows(name, tensor, self._real_tokens)
        return super()._to_store(name, tensor)

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        if self._has_run or not self.progress.batches:  # A resume may find nothing left to do.
            super()._check(routes, required)

    def _finish(self) -> None:
        if self._stopper is not None:
            self._stopper.cancel()
        super()._finish()
