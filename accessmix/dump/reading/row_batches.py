"""`RowBatches`: what a dump's `batches` returns."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from accessmix.capture.recording import describe
from accessmix.dump.files.shard import Entry
from accessmix.dump.files.writer import rank_and_ranks
from accessmix.dump.reading.row_order import RowOrder, Window
from accessmix.dump.reading.runs import RowMemory, RunReader
from accessmix.errors import AccessError, check_count, warn

Entries = Mapping[str, list[Entry]]
Batch = dict[str, Tensor]

_BUFFER_BYTES_OF_ONE_SITE = 64 * 2**20
_BUFFER_BYTES_OF_ALL_SITES = 512 * 2**20

# The places in the tensor that all workers share. From `_TURNS` on, each counts its iterations.
_EPOCH, _IS_PREPARED, _TURNS = range(3)
_MOST_WORKERS = 1024


class RowBatches(IterableDataset[Batch]):
    """Batches of a dump's rows. Its length is the number of batches that this rank gets."""

    def __init__(self, entries: Entries, dims: int, order: RowOrder, is_whole: bool) -> None:
        """Batch `entries`. `is_whole` says that neither they nor `order` are a chosen share."""
        self._entries, self._dims, self._order, self._is_whole = entries, dims, order, is_whole
        # A DataLoader's workers have their own copies of this object, but share this tensor.
        with torch.inference_mode(False):
            self._shared = torch.zeros(_TURNS + _MOST_WORKERS, dtype=torch.int64, device="cpu")
            self._shared.share_memory_()
        self._shared[_EPOCH] = -1
        if order.batches(0) != order.batches(order.ranks - 1):
            warn(
                f"{order.rows} rows can't give each of {order.ranks} ranks equally many batches "
                f"of {order.size}, so training may hang. Pass drop_last=True."
            )

    def set_epoch(self, epoch: int) -> None:
        """Have the order of this epoch until the next call, as with a `DistributedSampler`."""
        self._shared[_EPOCH] = check_count(epoch, "epoch")
        self._own_order()

    def _own_order(self) -> RowOrder:
        """The order to read in: all rows if Accelerate is the caller, as it splits them itself."""
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if rank_and_ranks()[1] > 1 and "accelerate.data_loader" in callers:
            if not self._is_whole:
                raise AccessError(
                    "These batches are one rank's share, which Accelerate would split again. Read "
                    "them from am.load(folder), with no rank; or don't prepare their loader."
                )
            self._shared[_IS_PREPARED] = 1
        is_prepared = self._shared[_IS_PREPARED]
        return dataclasses.replace(self._order, rank=0, ranks=1) if is_prepared else self._order

    def __len__(self) -> int:
        order = self._own_order()
        return order.batches(order.rank)

    def __iter__(self) -> Iterator[Batch]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        epoch, turns = int(self._shared[_EPOCH]), self._shared[_TURNS + worker % _MOST_WORKERS]
        turn = int(turns) if epoch < 0 else 0
        turns += 1
        windows = self._own_order().windows(max(epoch, 0), turn, worker, workers)
        sites = {name: _Site(entries, self._dims) for name, entries in self._entries.items()}
        return _shuffled(sites, windows) if self._order.shuffle else _in_order(sites, windows)


class _Site:
    """One site's part in one iteration. Rows are moved as bytes, which works for every dtype."""

    def __init__(self, entries: list[Entry], dims: int) -> None:
        self._reader = RunReader(entries, dims)
        self._for_windows = RowMemory(self._reader.row_bytes)
        self._for_batches = RowMemory(self._reader.row_bytes)

    def read(self, window: Window) -> Tensor:
        rows = self._for_windows.rows(sum(window.sizes))
        self._reader.read(window.runs, rows)
        return rows

    def pick(self, rows: Tensor, chosen: Tensor) -> Tensor:
        batch = self._for_batches.rows(len(chosen))
        return self.typed(torch.index_select(rows, 0, chosen, out=batch))

    def typed(self, rows: Tensor) -> Tensor:
        shape, dtype = (len(rows), *self._reader.row_shape), self._reader.dtype
        if not rows.numel():
            return torch.empty(shape, dtype=dtype, device="cpu")
        return rows.view(dtype).view(shape).detach()  # Autograd is not to take it for a view.


def _in_order(sites: dict[str, _Site], windows: Iterator[Window]) -> Iterator[Batch]:
    for window in windows:
        yield {name: site.typed(site.read(window)) for name, site in sites.items()}


def _shuffled(sites: dict[str, _Site], windows: Iterator[Window]) -> Iterator[Batch]:
    """Shuffled batches. A thread reads the next window while this one is handed out."""

    def read_next() -> tuple[Window, Batch] | None:
        window = next(windows, None)
        return window and (window, {name: site.read(window) for name, site in sites.items()})

    with ThreadPoolExecutor(1, thread_name_prefix="accessmix-batches") as thread:
        coming = thread.submit(read_next)
        while (arrived := coming.result()) is not None:
            window, rows = arrived  # This lets go of the window before, whose memory is used next.
            coming = thread.submit(read_next)
            assert window.mixed is not None
            for chosen in window.mixed.split(window.sizes):
                yield {name: site.pick(rows[name], chosen) for name, site in sites.items()}


def aligned_rows(entries: Entries, dims: int) -> int:
    """The number of rows that each site has. Raises unless they are the same rows."""
    first_name, first = next(iter(entries.items()))
    for name, calls in entries.items():
        _check_rows_are_alike(name, calls, dims)
        if cause := _why_not_aligned(first, calls, dims):
            raise AccessError(
                f"The rows of {first_name!r} and {name!r} are not aligned: {cause}. Read them "
                "apart; or dump them in one run with mask=, which gives each a row for each token."
            )
    return sum(math.prod(entry.shape[:dims]) for entry in first)


def _check_rows_are_alike(name: str, calls: list[Entry], dims: int) -> None:
    first = calls[0]
    for number, entry in enumerate(calls):
        if len(entry.shape) < dims:
            raise AccessError(
                f"{name!r} has the shape {list(entry.shape)}, which has no rows along {dims} "
                "of its dimensions. Leave it out, or lower dims."
            )
        if (entry.dtype, entry.shape[dims:]) != (first.dtype, first.shape[dims:]):
            advice = (
                "If the lengths of sequences differ, dump with mask=, or pass dims=2 for a row for "
                "each position."
                if entry.dtype == first.dtype
                else "Dump them in one dtype, with dtype=."
            )
            raise AccessError(
                f"The rows of {name!r} don't fit one batch: call 0 is "
                f"{describe(first.shape, first.dtype)}, and call {number} is "
                f"{describe(entry.shape, entry.dtype)}. {advice}"
            )


def _why_not_aligned(ours: list[Entry], theirs: list[Entry], dims: int) -> str | None:
    if len(ours) != len(theirs):
        return f"they fired {len(ours)} and {len(theirs)} times"
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if one.shape[:dims] != other.shape[:dims]:
            return f"in call {number} their shapes are {list(one.shape)} and {list(other.shape)}"
        if one.path is not other.path and one.part_name != other.part_name:
            return f"their call {number} was written by different runs or ranks"
    return None


def default_buffer(entries: Entries, name: str, dims: int) -> int:
    """How many rows to mix. It depends on all aligned sites, so any choice has the same order."""
    widths = [
        math.prod(calls[0].shape[dims:]) * calls[0].dtype.itemsize
        for calls in entries.values()
        if _why_not_aligned(entries[name], calls, dims) is None
    ]
    widths = [max(width, 64) for width in widths]  # Mixing takes some memory for each row too.
    most = min(_BUFFER_BYTES_OF_ONE_SITE // max(widths), _BUFFER_BYTES_OF_ALL_SITES // sum(widths))
    return max(most, 1)


def rank_share(rank: int | None, ranks: int | None, is_of_one_rank: bool) -> tuple[int, int]:
    """The rank and the ranks, settled in the training process, as a spawned worker has no group."""
    if ranks is None and rank is None:
        return (0, 1) if is_of_one_rank else rank_and_ranks()
    if ranks is None or (rank is None and ranks != 1):
        raise AccessError("Pass rank and ranks together, or ranks=1 to read all rows here.")
    rank, ranks = check_count(rank or 0, "rank"), check_count(ranks, "ranks", least=1)
    if rank >= ranks:
        raise AccessError(f"rank counts from 0, so it must be below ranks={ranks}, not {rank}.")
    return rank, ranks
