"""A dump's folder: which parts it holds, whether they are all there, and their metadata."""

from __future__ import annotations

import functools
import json
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accessmix.dump.files.manifest import Manifest, Part, Progress, damaged, read_manifest
from accessmix.errors import AccessError

_PART = re.compile(r"rank(?P<rank>\d+)of(?P<ranks>\d+)-part(?P<number>\d+)")
_SHARD_ENDING = re.compile(r"-\d{6,}\.safetensors")
_LOCK = re.compile(r"rank\d+\.lock")

Manifests = dict[Part, Manifest | None]  # None stands for an empty file.


class Listing(NamedTuple):
    """The names in a folder, by what they are."""

    manifests: list[Part]  # By rank, and then in the order of writing.
    shards: dict[Part, str]  # One shard of each part that has any.
    drafts: list[Part]  # Manifests that were being written.
    strays: dict[str, Part]  # Named almost like a manifest, as a copy would be.
    others: list[str]


class Opening(NamedTuple):
    """What a writer wants of a folder."""

    append: bool
    metadata: dict[str, Any]
    settings: dict[str, Any] | None = None
    resumed: Manifest | None = None  # The part that it goes on from.


def as_path(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise AccessError(f"folder must be a path, not {folder!r}. In YAML, put it in quotes.")
    return Path(folder).expanduser().absolute()


@functools.lru_cache(maxsize=2**16)
def _read_name(name: str) -> tuple[Part | None, str]:
    """The part that a file belongs to, and the rest of its name."""
    match = _PART.match(name)
    if match is None:
        return None, name
    part = Part(int(match["rank"]), int(match["number"]), int(match["ranks"]))
    return part, name.removeprefix(part.name)


def list_folder(folder: Path) -> Listing:
    listing = Listing([], {}, [], {}, [])
    for name in sorted(os.listdir(folder)):
        part, ending = _read_name(name)
        if part is None:
            if not _LOCK.fullmatch(name):
                listing.others.append(name)
        elif ending == ".json" and part.rank < part.ranks:
            listing.manifests.append(part)
        elif ending == ".tmp":
            listing.drafts.append(part)
        elif _SHARD_ENDING.fullmatch(ending):
            listing.shards.setdefault(part, name)
        elif name.endswith(".json"):
            listing.strays[name] = part
        else:
            listing.others.append(name)
    listing.manifests.sort()
    return listing


def last_part(manifests: Manifests, rank: int) -> Manifest | None:
    """The part from which a resume on `rank` goes on."""
    parts = [m for part, m in manifests.items() if part.rank == rank and m and m.can_be_resumed]
    return parts[-1] if parts else None


def next_part(folder: Path, rank: int, ranks: int, opening: Opening) -> Manifest:
    """The first manifest of the part that `rank` may add to `folder`."""
    listing = list_folder(folder)
    read = functools.cache(functools.partial(read_manifest, folder))
    for part in {each.rank: each for each in listing.manifests}.values():
        read(part)  # This refuses a dump of a newer format.

    def own_parts() -> Iterator[Manifest]:
        """This rank's parts, the latest first. An append reads few, however many there are."""
        return filter(None, (read(p) for p in reversed(listing.manifests) if p.rank == rank))

    resumed = opening.resumed
    if resumed and resumed != next((m for m in own_parts() if m.can_be_resumed), None):
        raise AccessError(
            f"Another dump has written to {str(folder)!r} since this one began to resume. Let it "
            "end, and resume again."
        )
    known = set(listing.manifests)
    if not opening.append and resumed is None:
        taken = [*listing.others, *listing.strays]
        for part in sorted({*known, *listing.shards}):
            # The other ranks of this run may have started already.
            is_a_peer = part.ranks == ranks and part.rank != rank
            manifest = read(part) if part in known else None
            if not is_a_peer and manifest is not None and manifest.records:
                taken.append(part.manifest_name)
            elif not is_a_peer and manifest is None and part in listing.shards:
                taken.append(listing.shards[part])
        if taken:
            raise AccessError(
                f"{str(folder)!r} is not empty: it holds {taken[0]!r}. Choose another folder, or "
                "pass append=True to add to it. dump_batches goes on where it was cut short with "
                "resume=True."
            )
    for key, value in opening.metadata.items():  # The earlier parts agree with each other.
        held = next((m.metadata for m in own_parts() if m.records and key in m.metadata), {})
        advice = "Give the value that it has, or choose another folder."
        merge_metadata([held, {key: value}], advice)
    last = max((p for p in (*known, *listing.shards) if p.rank == rank), default=None)
    previous = read(last) if last in known else None
    return Manifest(
        Part(rank, 0 if last is None else last.number + 1, ranks),
        id=os.urandom(8).hex(),
        follows=None if previous is None else previous.checksum,
        metadata=opening.metadata,
        settings=opening.settings,
        progress=Progress() if resumed is None else resumed.progress,
        resumes=resumed is not None,
    )


def read_parts(folder: Path, listing: Listing, rank: int | None) -> Manifests:
    """The manifests of one rank or of all. Raises if a part is missing or doesn't belong."""
    for name, part in listing.strays.items():
        if rank in (None, part.rank):
            raise AccessError(
                f"{str(folder / name)!r} looks like a copy of {part.manifest_name!r}, and only one "
                "can be right. Move it out of the folder."
            )
    manifests = {p: read_manifest(folder, p) for p in listing.manifests if rank in (None, p.rank)}
    for part, name in listing.shards.items():
        if rank in (None, part.rank) and part not in manifests:
            raise _not_whole(folder, f"{name!r} is there, but {part.manifest_name!r} is missing")
    _check_sequences(folder, manifests, listing.drafts)
    if rank is None:
        _check_ranks(folder, manifests)
    return manifests


def _check_sequences(folder: Path, manifests: Manifests, drafts: list[Part]) -> None:
    """Raise unless each rank numbers its parts from 0, and each part names the one before it."""
    # A writer of format 1 that died in its first manifest used up a number without making a part.
    unused = {(part.rank, part.number) for part in drafts}
    latest: dict[int, Part] = {}
    for part, manifest in manifests.items():
        before = latest.get(part.rank)
        latest[part.rank] = part
        if before is not None and before.number == part.number:
            raise AccessError(
                f"{str(folder)!r} holds both {before.name} and {part.name}, which come from "
                "different dumps. Move the files of one out of the folder."
            )
        for number in range(0 if before is None else before.number + 1, part.number):
            if (part.rank, number) not in unused:
                raise _not_whole(folder, f"part{number} of rank {part.rank} is missing")
        if manifest is None or manifest.follows is None:
            continue
        if before is None:
            raise _not_whole(folder, f"the part before {part.name} is missing")
        previous = manifests[before]
        if previous is not None and previous.checksum != manifest.follows:
            cause = f"it is not the manifest after which {part.name} was appended"
            raise damaged(folder / before.manifest_name, cause)


def _check_ranks(folder: Path, manifests: Manifests) -> None:
    """Raise unless all ranks have equally many parts "of N", as a run adds one to each.

    A run that failed at its start may have left parts without records on some ranks and nothing on
    others. So it is also enough that the counts agree without such parts. A part that resumes
    another is not counted, since ranks may have been killed before they all had made theirs.
    """
    for ranks in sorted({part.ranks for part in manifests}):
        parts = {p: m for p, m in manifests.items() if p.ranks == ranks and not (m and m.resumes)}
        counts = Counter(part.rank for part in parts)
        real = Counter(part.rank for part, m in parts.items() if not (m and m.is_false_start))
        if _agree(counts, ranks) or not real or _agree(real, ranks):
            continue
        fullest, most = real.most_common(1)[0]
        short = next(rank for rank in range(ranks) if real[rank] < most)
        raise _not_whole(
            folder,
            f"rank {short} of {ranks} is missing"
            if not counts[short]
            else f"rank {short} of {ranks} has {real[short]} of the {most} parts that rank "
            f"{fullest} has, so one is missing",
            f", or read a rank alone, as in load(folder, rank={fullest})",
        )


def _agree(counts: Counter[int], ranks: int) -> bool:
    return len(counts) == ranks and len(set(counts.values())) == 1


def _not_whole(folder: Path, cause: str, advice: str = "") -> AccessError:
    return AccessError(
        f"The dump in {str(folder)!r} is not whole: {cause}. Restore the files{advice}."
    )


def check_metadata(metadata: object) -> dict[str, Any]:
    """A copy of `metadata`, as it will be when it is read again."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) and not hasattr(metadata, "to_json_string"):
        raise AccessError(f"metadata must be a dict, such as {{'seed': 0}}, not {metadata!r}.")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(metadata, allow_nan=False, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise AccessError(
            f"metadata can't be stored as JSON: {error}. Give text, finite numbers, true, false, "
            "None, and lists and dicts of those."
        ) from None
    return copy


def _plain(value: object) -> object:
    """A value that JSON has no type for, as one that it has. A config's items get resolved."""
    if isinstance(value, MutableSequence):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "to_json_string"):  # Hugging Face's configs and training arguments.
        return json.loads(value.to_json_string())
    if isinstance(value, numbers.Real):  # NumPy's numbers.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def merge_metadata(each: Iterable[Mapping[str, Any]], advice: str) -> dict[str, Any]:
    """All keys of all parts. A key with two values would be untrue of some of the records."""
    merged: dict[str, Any] = {}
    for metadata in each:
        for key, value in metadata.items():
            if merged.setdefault(key, value) != value:
                raise AccessError(
                    f"The dump's metadata can't have both {merged[key]!r} and {value!r} for "
                    f"{key!r}. {advice}"
                )
    return merged
