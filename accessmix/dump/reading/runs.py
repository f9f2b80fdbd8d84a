"""Reads many runs of rows into one buffer, and checks them about as fast as memory is read."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from accessmix.dump.files.shard import (
    BLOCK_BYTES,
    SUM_BYTES,
    Entry,
    bytes_of,
    mismatch,
    opened,
    read_blocks,
    read_into,
    vector_sums,
)

Run = tuple[int, int]
"""The first of some consecutive rows, and the one after their last."""


class RunReader:
    """The rows of all calls of one site, whose first `dims` dimensions count rows.

    All rows must have one shape and dtype. Only one thread may read at a time.
    """

    def __init__(self, entries: list[Entry], dims: int) -> None:
        self._entries = entries
        self._starts = [0, *itertools.accumulate(math.prod(e.shape[:dims]) for e in entries)]
        self.dtype, self.row_shape = entries[0].dtype, entries[0].shape[dims:]
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self._vectors = math.prod(self.row_shape[:-1])
        """How many vectors, each with a sum, make one row."""
        has_sums = all(entry.sums_offset is not None for entry in entries if entry.nbytes)
        self._uses_sums = has_sums and bool(self.row_shape)
        self._checked: dict[int, bytearray] = {}
        """For each call without sums, which of its blocks have matched their CRC."""

    def read(self, runs: Iterable[Run], into: Tensor) -> None:
        """Fill `into`, which has a row of bytes for each row of `runs`."""
        if not into.numel():
            return
        data, pieces = bytes_of(into), list(self._pieces(runs))
        sums = torch.empty(
            len(into) * self._vectors * self._uses_sums, dtype=torch.int64, device="cpu"
        )
        sums_data, size, sum_size = bytes_of(sums), self.row_bytes, self._vectors * SUM_BYTES
        done = 0
        for path, in_file in itertools.groupby(pieces, lambda piece: self._entries[piece[0]].path):
            with opened(path) as file:
                for call, first, count in in_file:
                    entry, end = self._entries[call], done + count
                    read_into(file, entry.offset + first * size, data[done * size : end * size])
                    if self._uses_sums and entry.sums_offset is not None:
                        place = sums_data[done * sum_size : end * sum_size]
                        read_into(file, entry.sums_offset + first * sum_size, place)
                    elif entry.checksums_offset is not None:
                        self._check_blocks(file, call, first * size, (first + count) * size)
                    done = end
        if self._uses_sums:
            self._check_sums(into, sums, pieces)

    def _pieces(self, runs: Iterable[Run]) -> Iterator[tuple[int, int, int]]:
        """Cuts runs where calls end. Gives the call, the first row in it, and the count."""
        starts = self._starts
        for first, end in runs:
            while first < end:
                call = bisect.bisect_right(starts, first) - 1
                stop = min(end, starts[call + 1])
                yield call, first - starts[call], stop - first
                first = stop

    def _check_sums(self, data: Tensor, stored: Tensor, pieces: list[tuple[int, int, int]]) -> None:
        counts = torch.tensor([count * self._vectors for _, _, count in pieces], device="cpu")
        seeds = torch.tensor([self._entries[call].seed for call, _, _ in pieces], device="cpu")
        sums = vector_sums(data, len(stored), seeds.repeat_interleave(counts))
        if not torch.equal(sums, stored):
            first_wrong = (sums != stored).nonzero()[0]
            piece = int(torch.searchsorted(counts.cumsum(0), first_wrong, right=True))
            raise mismatch(self._entries[pieces[piece][0]])

    def _check_blocks(self, file: io.FileIO, call: int, start: int, end: int) -> None:
        """Check the blocks of a run, each only once: a CRC is slow, and short runs share blocks."""
        entry = self._entries[call]
        if call not in self._checked:
            self._checked[call] = bytearray(math.ceil(entry.nbytes / BLOCK_BYTES))
        checked = self._checked[call]
        for block in range(start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1):
            if not checked[block]:
                read_blocks(file, entry, block, block + 1)
                checked[block] = True


_LEAST_RECYCLED_BYTES = 2**20  # The allocator reuses smaller blocks by itself.
_MOST_SPARE_BLOCKS = 3


class RowMemory:
    """Gives out tensors of bytes, and reuses the memory of each once nothing refers to it.

    Having the system map and zero new pages takes longer than filling them.
    """

    def __init__(self, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._spare: deque[mmap.mmap] = deque(maxlen=_MOST_SPARE_BLOCKS)

    def rows(self, count: int) -> Tensor:
        size = count * self._row_bytes
        if size < _LEAST_RECYCLED_BYTES:
            return torch.empty(count, self._row_bytes, dtype=torch.uint8, device="cpu")
        block = self._spare.pop() if self._spare else None
        if block is None or len(block) < size:
            block = _new_block(size)
        # The tensor's storage holds this view, so it outlives every tensor that shares the memory.
        view = memoryview(block)[:size]
        weakref.finalize(view, self._spare.append, block).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8).view(count, self._row_bytes)


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # A forked process gets its own copy.
    with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
