"""Parts and manifests: what one rank wrote in one opening of a dump, and the file that says so.

docs/dump_format.md describes the formats. Every later release has to read both.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accessmix.errors import AccessError

FORMAT = "accessmix-dump"
VERSION = 2

# The states of a part: its scope has not ended, has ended well, or was left by an exception.
OPEN, CLOSED, FAILED = "open", "closed", "failed"


class Part(NamedTuple):
    rank: int
    number: int
    ranks: int

    @property
    def name(self) -> str:
        return f"rank{self.rank}of{self.ranks}-part{self.number}"

    @property
    def manifest_name(self) -> str:
        return f"{self.name}.json"

    def shard_name(self, number: int) -> str:
        return f"{self.name}-{number:06d}.safetensors"


class Progress(NamedTuple):
    """How far `dump_batches` is through its loader, counting the parts that it resumed too."""

    batches: int = 0
    checksum: int = 0  # Of those batches, so that a resume can tell whether it gets the same.


@dataclass(frozen=True)
class Manifest:
    """What one part holds. Format 2 only counts its shards, so a rewrite has a fixed cost."""

    part: Part
    shards: int = 0
    records: int = 0
    state: str = OPEN
    id: str = ""  # Random, and repeated in each shard, so that files of two dumps can't be mixed.
    follows: int | None = None  # The checksum of this rank's manifest before this one.
    checksum: int | None = None  # Known once it is read from a file.
    version: int = VERSION
    metadata: dict[str, Any] = field(default_factory=dict)
    # Only a part that `dump_batches` wrote has these.
    settings: dict[str, Any] | None = None
    progress: Progress = field(default_factory=Progress)
    resumes: bool = False
    # Only format 1 has the size of each shard, and the records of passes that raised.
    sizes: tuple[int, ...] = ()
    failed: tuple[range, ...] = ()

    @property
    def is_false_start(self) -> bool:
        """Whether the part's run failed before it had anything to show."""
        return not self.records and self.state != CLOSED

    @property
    def can_be_resumed(self) -> bool:
        """Whether the part is a run to go on from, which an append that added nothing is not."""
        return bool(self.records) or (self.resumes and self.state == CLOSED)


def damaged(path: Path, cause: object) -> AccessError:
    return AccessError(f"Can't read {str(path)!r}: {cause}. Restore the file, or dump again.")


def _checksum(fields: Mapping[str, object]) -> int:
    """The checksum of a manifest's values and not their layout, so line endings may change."""
    others = {key: value for key, value in fields.items() if key != "checksum"}
    return zlib.crc32(json.dumps(others, sort_keys=True, separators=(",", ":")).encode())


def encode_manifest(manifest: Manifest) -> bytes:
    fields: dict[str, object] = {
        "format": FORMAT,
        "version": VERSION,
        "part": manifest.part.name,
        "id": manifest.id,
        "follows": manifest.follows,
        "state": manifest.state,
        "shards": manifest.shards,
        "records": manifest.records,
    }
    if manifest.metadata:
        fields["metadata"] = manifest.metadata
    if manifest.settings is not None:
        progress = manifest.progress._asdict()
        fields["loader"] = {"settings": manifest.settings, "resumes": manifest.resumes, **progress}
    return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode()


def read_manifest(folder: Path, part: Part) -> Manifest | None:
    """A part's manifest; None if it is empty or all zeros, as after a power cut with no sync."""
    path = folder / part.manifest_name
    try:
        contents = path.read_bytes()
        return _parse(path, part, contents) if contents.strip(b"\0") else None
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(path, f"it is not a valid manifest ({error!r})") from None


def _parse(path: Path, part: Part, contents: bytes) -> Manifest:
    fields = json.loads(contents)
    if fields["format"] != FORMAT:
        raise damaged(path, "it is not the manifest of a dump")
    if fields["version"] > VERSION:
        raise AccessError(
            f"{str(path)!r} has format version {fields['version']}, and this accessmix reads up to "
            f"{VERSION}. Upgrade accessmix."
        )
    records, checksum = int(fields["records"]), _checksum(fields)
    if fields["version"] == 1:
        _check_shard_names(path, part, [shard["file"] for shard in fields["shards"]])
        sizes = tuple(int(shard["bytes"]) for shard in fields["shards"])
        failed = tuple(range(start, stop) for start, stop in fields["failed"])
        # Format 1 doesn't say how its scope ended, but a killed writer may leave one more shard.
        state = OPEN if path.with_name(part.shard_name(len(sizes))).exists() else CLOSED
        return Manifest(
            part,
            len(sizes),
            records,
            state,
            checksum=checksum,
            version=1,
            sizes=sizes,
            failed=failed,
        )
    if fields.get("checksum") != checksum:
        raise AccessError(
            f"{str(path)!r} has format version {VERSION}, but doesn't match its checksum. Restore "
            "the file, or dump again."
        )
    if fields["part"] != part.name:
        raise _is_a_copy(path, f"it describes {fields['part']!r}")
    loader = fields.get("loader", {})
    return Manifest(
        part,
        int(fields["shards"]),
        records,
        fields["state"],
        fields["id"],
        fields["follows"],
        checksum,
        metadata=fields.get("metadata", {}),
        settings=loader.get("settings"),
        progress=Progress(loader.get("batches", 0), loader.get("checksum", 0)),
        resumes=loader.get("resumes", False),
    )


def _check_shard_names(path: Path, part: Part, names: list[str]) -> None:
    for number, name in enumerate(names):
        if Path(name).name != name:
            raise damaged(path, f"it points to {name!r}, outside its folder")
        if not name.startswith(f"{part.name}-"):
            raise _is_a_copy(path, f"it lists {name!r}")
        if name != part.shard_name(number):
            raise damaged(path, f"it lists {name!r} in place of {part.shard_name(number)!r}")


def _is_a_copy(path: Path, evidence: str) -> AccessError:
    return AccessError(
        f"{str(path)!r} is a copy of another part's manifest: {evidence}. Give it its own name "
        "back, or move it out of the folder."
    )
