"""`load`: read a dump lazily."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import operator
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch import Tensor
from torch.utils.data import Dataset

from accessmix.capture.recording import Recording, describe
from accessmix.core.fields import Field
from accessmix.core.sites.selectors import Sites
from accessmix.dump.files.folder import (
    Listing,
    Manifests,
    as_path,
    list_folder,
    merge_metadata,
    read_parts,
)
from accessmix.dump.files.manifest import CLOSED, FAILED, OPEN, Manifest, Part, damaged
from accessmix.dump.files.shard import Entry, read_index, read_tensor, verify
from accessmix.dump.files.writer import being_written
from accessmix.dump.reading.row_batches import RowBatches, aligned_rows, default_buffer, rank_share
from accessmix.dump.reading.row_order import RowOrder
from accessmix.dump.reading.runs import RunReader
from accessmix.errors import AccessError, check_count, check_flag, listed

_MANIFESTS = "rank*.json"


class Rows(Dataset[Tensor]):
    """The rows of all calls of one site."""

    def __init__(self, entries: list[Entry], dims: int) -> None:
        self._entries = entries
        self._dims = dims
        self._ends = list(itertools.accumulate(math.prod(e.shape[:dims]) for e in entries))

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Tensor:
        index = range(len(self))[operator.index(index)]
        call = bisect.bisect_right(self._ends, index)
        start = self._ends[call - 1] if call else 0
        return read_tensor(self._entries[call], self._dims, index - start)


class Dump(Recording):
    """A dump that `load` has opened. It reads like a capture, and loads tensors on demand."""

    def __init__(
        self, entries: dict[str, list[Entry]], manifests: list[Manifest], is_of_one_rank: bool
    ) -> None:
        self._entries = entries
        self._field_by_name = {name: e[0].field for name, e in entries.items() if e[0].field}
        self._metadata = [m.metadata for m in manifests if not m.is_false_start]
        self._is_of_one_rank = is_of_one_rank

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given as `metadata`, by all the runs that wrote the dump."""
        advice = "Its ranks were given different ones: read each with load(folder, rank=)."
        return copy.deepcopy(merge_metadata(self._metadata, advice))

    def _fields(self) -> Mapping[str, Field]:
        return self._field_by_name

    def _sites(self) -> Mapping[str, Sequence[object]]:
        return self._entries

    def _turn(self, name: str, call: int) -> tuple[int, ...]:
        entry = cast(Entry, self._sites()[name][call])
        # A shard's name holds its rank, its part and its own number.
        shard = map(int, re.findall(r"\d+", entry.path.name))
        # A shard's tensors are sorted by dtype, but its checksums are in the order of writing. An
        # empty tensor has none, so it shares its offset with the record after it.
        return (*shard, entry.checksums_offset or entry.offset, entry.nbytes)

    def _read(self, site: str, call: int) -> Tensor:
        return read_tensor(self._entries[site][call])

    def _summary(self, site: str) -> str:
        return describe(self._entries[site][0].shape, self._entries[site][0].dtype)

    def dataset(self, site: str, dims: int = 1) -> Rows:
        """A torch `Dataset` of the site's rows, over all its calls.

        The first `dims` dimensions count rows: 1 for samples, 2 for the tokens of
        `[batch, time, width]`, 0 for whole calls.
        """
        site = self._resolve(site)
        dims = check_count(dims, "dims")
        if site not in self._entries:
            raise AccessError(
                f"reduce made several tensors of {site!r}. Choose one of "
                f"{listed(self._names_at(site))}, or use batches()."
            )
        for entry in self._entries[site]:
            if len(entry.shape) < dims:
                raise AccessError(
                    f"{site!r} has the shape {list(entry.shape)}. Lower dims from {dims}."
                )
        return Rows(self._entries[site], dims)

    def _reader_of(self, site: str) -> RunReader:
        """A reader of runs of a site's rows, which are counted through all of its calls."""
        return RunReader(self._entries[self._resolve(site)], dims=1)

    def batches(
        self,
        *sites: Sites,
        size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        dims: int = 1,
        buffer: int | None = None,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> RowBatches:
        """Batches of `size` rows, each a dict by site. Row i is the same row at every site.

        The result can be iterated again and again, and is a `DataLoader`'s dataset with
        `batch_size=None`. Workers and ranks share the rows out, so that each comes once.

        >>> folder, model = getfixture("tmp_path"), nn.Sequential(nn.Linear(4, 8))
        >>> acts = am.dump_batches(model, [torch.ones(3, 4)] * 2, folder, "0", progress=False)
        >>> [len(batch["0"]) for batch in acts.batches("0", size=4, shuffle=True)]
        [4, 2]

        Args:
            sites: Selectors. With none, all sites are taken.
            shuffle: Mix the rows, anew in each iteration. `seed` decides the orders, and the
                result's `set_epoch` chooses one.
            drop_last: Leave out the last batch if it is short.
            dims: How many dimensions count rows, as for `dataset`.
            buffer: How many rows are in memory to be mixed. By default, those that fill 64 MiB.
            rank, ranks: Which share to read, and of how many. By default those of
                `torch.distributed`, unless the dump holds only one rank's calls.
        """
        chosen = self._select(sites) if sites else list(self._names_by_site())
        if not chosen:
            raise AccessError("There are no rows to read: the dump holds no site.")
        entries = {name: self._entries[name] for site in chosen for name in self._names_at(site)}
        dims = check_count(dims, "dims")
        rows = aligned_rows(entries, dims)
        if buffer is None:
            buffer = default_buffer(self._entries, next(iter(entries)), dims)
        ranks_asked = ranks not in (None, 1)
        order = RowOrder(
            rows,
            check_count(size, "size", least=1),
            check_count(buffer, "buffer", least=1),
            check_count(seed, "seed"),
            check_flag(shuffle, "shuffle"),
            check_flag(drop_last, "drop_last"),
            *rank_share(rank, ranks, self._is_of_one_rank),
        )
        return RowBatches(
            entries, dims, order, is_whole=not self._is_of_one_rank and not ranks_asked
        )

    def verify(self) -> None:
        """Read all the data, and raise if any doesn't match its checksum."""
        entries = [entry for calls in self._entries.values() for entry in calls]
        for entry in entries:
            verify(entry)
        unchecked = sum(entry.checksums_offset is None for entry in entries)
        if unchecked:
            warnings.warn(
                f"{unchecked} of {len(entries)} records are in format 1, which has no checksums. "
                "They can be read, but damage to their values would go unseen.",
                stacklevel=2,
            )


def load(folder: str | os.PathLike[str], rank: int | None = None, *, partial: bool = False) -> Dump:
    """Open a dump. Calls come rank by rank, each in the order of writing; or give one `rank`.

    A missing or damaged file is an error. So is a dump whose writer didn't reach its end, unless
    `partial` asks for the passes that it has. Only headers are read; data is checked when it is.
    """
    path = _with_manifests(as_path(folder))
    return load_ranks(path, rank, check_flag(partial, "partial"), peers_are_done=True)


def _with_manifests(folder: Path) -> Path:
    """`folder`, or the one dump in it, as a callback writes a folder for each evaluation."""
    is_dump = any(folder.glob(_MANIFESTS))
    inside = [] if is_dump else sorted({each.parent for each in folder.glob(f"*/{_MANIFESTS}")})
    if len(inside) > 1:
        raise AccessError(
            f"There is no dump in {str(folder)!r} itself. Load one of those inside it: "
            f"{listed(each.name for each in inside)}."
        )
    return inside[0] if inside else folder


def load_ranks(folder: Path, rank: int | None, partial: bool, peers_are_done: bool) -> Dump:
    """Open one rank or all. With `peers_are_done`, other ranks' files are evidence on `rank`."""
    try:
        listing = list_folder(folder)
    except OSError as error:
        raise AccessError(f"There is no dump in {str(folder)!r}: {error}.") from None
    if not listing.manifests:
        raise AccessError(f"There is no dump in {str(folder)!r}: it has no manifest, rank*.json.")
    ranks = sorted({part.rank for part in listing.manifests})
    if rank is not None and rank not in ranks:
        raise AccessError(f"The dump in {str(folder)!r} has the ranks {ranks}, not {rank!r}.")
    manifests = read_parts(folder, listing, rank)
    readable = [manifest for manifest in manifests.values() if manifest is not None]
    if not readable:
        raise damaged(folder / next(iter(manifests)).manifest_name, "it is empty")

    entries: dict[str, list[Entry]] = {}
    sites: dict[Part, set[str]] = {manifest.part: set() for manifest in readable}
    for manifest in readable:
        for entry in entries_of(folder, manifest):
            entries.setdefault(entry.site, []).append(entry)
            sites[manifest.part].add(entry.site)
    doubts = list(_losses(manifests, sites))
    if rank is not None and peers_are_done:
        doubts += _parts_that_only_peers_have(listing, rank)
    if doubts and not partial:
        raise AccessError(
            f"The dump in {str(folder)!r} is not whole. {' '.join(doubts[:3])} To read what it "
            "has, pass partial=True."
        )
    return Dump(entries, readable, is_of_one_rank=rank is not None)


def entries_of(folder: Path, manifest: Manifest) -> list[Entry]:
    """The records of a part's whole passes."""
    path = folder / manifest.part.manifest_name
    entries: list[Entry] = []
    for number in range(manifest.shards):
        index = read_index(folder, manifest, number)
        if index.start is not None:
            del entries[index.start :]  # Their pass failed after they were written.
        entries += index.entries
    if not 0 <= manifest.records <= len(entries):
        raise AccessError(
            f"{str(path)!r} counts {manifest.records} records, but its shards hold "
            f"{len(entries)}. Restore the file, or dump again."
        )
    good_entries: list[Entry] = []
    start = 0
    del entries[manifest.records :]
    for failed in manifest.failed:
        if not start <= failed.start <= failed.stop:
            raise damaged(path, "its list of failed passes is out of order")
        good_entries += entries[start : failed.start]
        start = failed.stop
    return good_entries + entries[start:]


def _losses(manifests: Manifests, sites: Mapping[Part, set[str]]) -> Iterator[str]:
    """A sentence for each part that lacks passes."""
    for part, manifest in manifests.items():
        if manifest is None:
            yield f"{part.manifest_name!r} is empty, as after a power cut. Restore the file."
    real = [each for each in manifests.values() if each and not each.is_false_start]
    unfinished: list[Manifest] = []
    for _, parts in itertools.groupby(real, lambda each: each.part.rank):
        pending: list[Manifest] = []
        covered: set[str] = set()
        for each in parts:  # A resume, or an append to the same sites, makes good what came before.
            covered = sites[each.part] | (covered if each.resumes else set())
            pending = [before for before in pending if covered.isdisjoint(sites[before.part])]
            pending += [] if each.state == CLOSED else [each]
        unfinished += pending
    lasts = [each for each in {p.rank: m for p, m in manifests.items()}.values() if each]
    for last in [each for each in lasts if each.is_false_start]:
        # A run that failed on all its ranks before it had anything has left the dump as it was.
        peers = [each for each in lasts if each.part.ranks == last.part.ranks]
        was_killed = last.state == OPEN and any(m.part.rank == last.part.rank for m in real)
        if was_killed or not real or not all(each.is_false_start for each in peers):
            unfinished.append(last)
    # A program that loads a dump inside its own scope knows that more may come.
    for each in [each for each in unfinished if each.id not in being_written]:
        how = "failed" if each.state == FAILED else "is being written, or was killed"
        way = "append" if each.settings is None else "resume"
        yield f"{each.part.name} {how}: add the missing batches with {way}=True."


def _parts_that_only_peers_have(listing: Listing, rank: int) -> Iterator[str]:
    counts = Counter((part.ranks, part.rank) for part in listing.manifests)
    for (ranks, peer), count in counts.items():
        if rank < ranks and counts[ranks, rank] < count:
            yield (
                f"Rank {peer} of {ranks} has more parts than rank {rank}. Restore any that is "
                "missing."
            )
            return
