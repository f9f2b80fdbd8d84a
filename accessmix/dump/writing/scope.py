"""`dump`: write the tensors at sites to disk."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.capture.reducing import FieldRecord, Layouts, Reduce, Reducer
from accessmix.core.log import Stop
from accessmix.core.matching import Match
from accessmix.core.route_set import RouteSet
from accessmix.core.scope import Scope, switched
from accessmix.core.sites.selectors import Selector, Sites, with_config_sites
from accessmix.dump.files.folder import Opening, as_path, check_metadata
from accessmix.dump.files.manifest import CLOSED, FAILED
from accessmix.dump.files.shard import SiteTensor
from accessmix.dump.files.values import (
    cast_floats,
    check_dtype,
    check_plain,
    may_round,
    spare_integers,
)
from accessmix.dump.files.writer import Writer
from accessmix.dump.writing.taps import (
    CallEvent,
    CallRecord,
    CopyRecord,
    CopyToCpu,
    Passes,
    ReportCalls,
    enclosing_modules,
)
from accessmix.errors import AccessError, check_flag


class Dumping(Scope):
    """The scope that `dump` returns, which writes its sites to a folder while it is open."""

    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        selectors: list[Selector],
        reducer: Reducer,
        dtype: torch.dtype | None,
        opening: Opening,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._folder = folder
        self._selectors = selectors
        self._reducer = reducer
        self._layouts = Layouts()
        self._dtype = dtype
        self._new_part = opening
        self._writer: Writer | None = None
        self._passes = Passes(lambda records: None)
        self._final_state = CLOSED
        self._error_at_start: BaseException | None = None

    def _add_taps(self, routes: RouteSet) -> list[Match]:
        matches = routes.add(CopyToCpu(self._reducer).deliver_to(self._on_value), self._selectors)
        self._reducer.check_rules(matches, have_run=False)
        routes.add(ReportCalls().deliver_to(self._on_call), enclosing_modules(matches))
        self._final_state = CLOSED
        self._writer = self._new_writer()  # Last, so that a typo leaves no files.
        self._passes = Passes(self._commit)
        self._error_at_start = sys.exc_info()[1]
        atexit.register(self._abandon)  # This also keeps a scope alive that was opened and dropped.
        return matches

    def _new_writer(self) -> Writer:
        return Writer(self._folder, self._new_part)

    def _abandon(self) -> None:
        """Close the dump as failed, as Python is exiting and nobody has said that it is whole."""
        self._final_state = FAILED
        self._close(strict=False)

    def _commit(self, records: int) -> None:
        assert self._writer is not None
        self._writer.commit(records)

    def _on_call(self, record: CallRecord) -> None:
        if record.event is CallEvent.BEGIN:
            self._passes.begin(record.call())
        elif record.event is CallEvent.END:
            self._passes.end(record.call())
        else:
            self._passes.fail(record.call())

    def _on_value(self, record: CopyRecord) -> None:
        self._layouts.check(record.copies[0])
        writes = [self._write_of(copy, record) for copy in record.copies]
        self._passes.add(record.route.path, writes)

    def _write_of(self, copy: FieldRecord, record: CopyRecord) -> Callable[[int], None]:
        name, writer, integers = copy.name, self._writer, record.integers
        assert writer is not None
        check_plain(name, copy.tensor)
        if integers is not None and may_round(integers.tensor.dtype, copy.tensor.dtype):
            copy.tensor = spare_integers(name, integers.read(name), copy.read(name))
        if self._changes_tensors():
            copy.tensor = self._to_store(name, copy.read(name), record)
        # Otherwise, a copy that is still on its way to the CPU is awaited by the writer's thread.
        return functools.partial(
            writer.add,
            nbytes=copy.tensor.nbytes,
            read=lambda: SiteTensor(name, copy.read(name), copy.field),
        )

    def _changes_tensors(self) -> bool:
        return self._dtype is not None

    def _to_store(self, name: str, tensor: Tensor, record: CopyRecord) -> Tensor:
        return cast_floats(name, tensor, self._dtype)

    def _check(self, routes: RouteSet, required: list[Match]) -> None:
        super()._check(routes, required)
        self._reducer.check_rules(required, have_run=True)

    def flush(self) -> None:
        """Return once every finished pass is on the disk and can be loaded."""
        self._drain()
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """Take the taps off, and write what is left. Closing twice does nothing."""
        self._note_error(sys.exc_info()[1])  # It may be called from a `finally`.
        super().close()
        self._finish()  # An interrupt may have cut an earlier `close` short.

    def _finish(self) -> None:
        if self._writer is None:
            return
        is_flawed = self._passes.may_be_misaligned or (self._strict and self._lacks_sites())
        try:
            self._writer.flush(FAILED if is_flawed else self._final_state)
        except AccessError:
            self._forget_writer()
            raise
        self._forget_writer()

    def _lacks_sites(self) -> bool:
        return self._opening is not None and not all(m.has_fired() for m in self._opening.required)

    def _forget_writer(self) -> None:
        self._writer = None
        atexit.unregister(self._abandon)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._note_error(error)
        return super().__exit__(kind, error, traceback)

    def _note_error(self, error: BaseException | None) -> None:
        if error not in (None, self._error_at_start) and not isinstance(error, Stop):
            self._final_state = FAILED


def dump(
    model: nn.Module,
    folder: str | os.PathLike[str] | None,
    *sites: Sites,
    reduce: Reduce | None = None,
    dtype: torch.dtype | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    append: bool = False,
    strict: bool = True,
    enabled: bool = True,
    **more: Any,
) -> Dumping:
    """Write each call of `sites` to `folder`, in the background, while the scope is open.

    >>> folder = getfixture("tmp_path")
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with am.dump(model, folder, "*"):
    ...     _ = model(torch.ones(3, 4))
    >>> am.load(folder)["1"].shape
    torch.Size([3, 8])

    Args:
        reduce: A function of the tensor, or a dict from selectors to such functions. Only its
            result is written; but integers are never rounded by a cast to floats.
        dtype: Store floating-point tensors in this dtype. Others stay as they are.
        metadata: Anything that JSON can hold. It reads as the loaded dump's `.metadata`.
        append: Add to a folder that is not empty. Files that are there are never changed.
        strict: Raise, when the scope ends, for a selector that yielded nothing.
        enabled: If off, the scope does nothing, and needs no folder.
    """
    for option in more.keys() & {"mask", "keep", "stop", "resume"}:
        raise AccessError(f"{option} needs to know the batches. Use am.dump_batches for it.")
    reducer, sites = Reducer(model, reduce), with_config_sites(dump, sites, more)
    selectors = reducer.selectors(sites) if check_flag(enabled, "enabled") else []
    opening = Opening(check_flag(append, "append"), check_metadata(metadata))
    strict = check_flag(strict, "strict")
    path = as_path(folder) if enabled else Path()
    scope = Dumping(model, path, selectors, reducer, check_dtype(dtype), opening, strict)
    return switched(scope, enabled)
