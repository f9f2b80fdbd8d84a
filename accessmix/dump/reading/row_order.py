"""Which rows go into which batch, for which rank and worker. It reads no file.

Reading rows one by one in a random order would take a seek for each. So the rows are cut into
chunks, the chunks are put in a random order, and a window of them at a time is read and mixed.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.dump.reading.runs import Run

CHUNKS_IN_A_WINDOW = 512


class Window(NamedTuple):
    """Rows that are read together, and then handed out in batches."""

    runs: list[Run]
    sizes: list[int]
    mixed: Tensor | None
    """The order in which to hand out the rows of `runs`, unless they stay in theirs."""


@dataclass(frozen=True)
class RowOrder:
    rows: int
    size: int
    buffer: int
    seed: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int

    def _count(self, rank: int) -> int:
        """The number of a rank's rows. The first ranks have one more if they don't divide."""
        return self.rows // self.ranks + (rank < self.rows % self.ranks)

    def batches(self, rank: int) -> int:
        """A rank's number of batches: the same on all, or training would hang, but none empty."""
        if self.drop_last:
            return self.rows // self.ranks // self.size
        return min(-(-self._count(0) // self.size), self._count(rank))

    def _start(self, batch: int) -> int:
        """Where one of this rank's batches begins, in the order that all ranks share."""
        count, later = self._count(self.rank), self.batches(self.rank) - batch
        first = self.rank * (self.rows // self.ranks) + min(self.rank, self.rows % self.ranks)
        # A row is left for each later batch, on a rank that has a row less than the others.
        return first + min(batch * self.size, count - later)

    def windows(self, epoch: int, turn: int, worker: int, workers: int) -> Iterator[Window]:
        """The windows of one worker of this rank, in one iteration.

        `turn` counts this reader's iterations. Readers can't agree on it, so it changes only the
        order within a reader's share. Each row then comes once, whatever the others count.
        """
        if self.ranks == workers == 1:
            epoch, turn = epoch + turn, 0
        batches = self.batches(self.rank)
        if not self.shuffle:
            # A DataLoader asks its workers in turn, so this keeps the rows in their order.
            for batch in range(worker, batches, workers):
                start, end = self._start(batch), self._start(batch + 1)
                yield Window([(start, end)], [end - start], None)
            return
        share = _share(range(batches), worker, workers)
        # The windows are equally large, as a small last one would be mixed from few chunks.
        count = -(-len(share) // max(self.buffer // self.size, 1))
        if not count:
            return
        length = max(min(self.buffer, self.rows // self.ranks) // CHUNKS_IN_A_WINDOW, 1)
        chunks = _Chunks(self.rows, length, self._generator(epoch, "chunks"))
        first = self._start(share.start)
        is_last = (
            share.stop == batches
        )  # That worker also has the rows that `drop_last` leaves out.
        rows = (
            self._start(0) + self._count(self.rank) if is_last else self._start(share.stop)
        ) - first
        again = _Chunks(rows, length, self._generator(epoch, (turn, first))) if turn else None
        for number in range(count):
            chosen = _share(share, number, count)
            starts = [self._start(batch) for batch in range(chosen.start, chosen.stop + 1)]
            sizes = [end - start for start, end in itertools.pairwise(starts)]
            generator = self._generator(epoch, (turn, starts[0], "rows") if turn else starts[0])
            mixed = torch.randperm(sum(sizes), generator=generator, device="cpu")
            places = [(starts[0] - first, starts[-1] - first)]
            places = places if again is None else again.runs(*places[0])
            runs = [run for low, high in places for run in chunks.runs(first + low, first + high)]
            yield Window(runs if again is None else sorted(runs), sizes, mixed)

    def _generator(self, epoch: int, purpose: object) -> torch.Generator:
        """A generator for one purpose. Seed and epoch aren't added, so 0 + 1 differs from 1 + 0."""
        seed = random.Random(f"{self.seed} {epoch} {purpose}").getrandbits(63)
        return torch.Generator().manual_seed(seed)


class _Chunks:
    """All rows, in chunks of `length` that stand in a random order."""

    def __init__(self, rows: int, length: int, generator: torch.Generator) -> None:
        self._rows = rows
        self._length = length
        self._order = torch.randperm(rows // length, generator=generator, device="cpu")
        # The rows that fill no chunk come last. Turning all rows by a random amount makes them
        # other rows in each epoch, and moves the borders of the chunks too.
        self._turn = int(torch.randint(rows, (), generator=generator, device="cpu"))

    def runs(self, start: int, end: int) -> list[Run]:
        """The rows at these positions, in the order of the files."""
        rows, length, first = self._rows, self._length, start // self._length
        chunks = [*self._order[first : -(-end // length)].tolist(), len(self._order)]
        runs = []
        for place, chunk in enumerate(chunks, first):
            low, high = max(start - place * length, 0), min(end - place * length, length)
            if low < high:
                row = (chunk * length + low + self._turn) % rows
                beyond = row + high - low - rows
                runs += [(row, rows), (0, beyond)] if beyond > 0 else [(row, row + high - low)]
        return _merged(sorted(runs))


def _share(whole: range, number: int, shares: int) -> range:
    return whole[len(whole) * number // shares : len(whole) * (number + 1) // shares]


def _merged(runs: list[Run]) -> list[Run]:
    merged = runs[:1]
    for start, end in runs[1:]:
        if start == merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged
