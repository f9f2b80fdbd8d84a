"""`resume`: find where a dump was cut short, and make sure that the same work goes on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accessmix.dump_files.folder import last_part, list_folder, read_parts
from accessmix.dump_files.manifest import Manifest, Progress, read_manifest
from accessmix.dump_files.part_writer import rank_and_ranks
from accessmix.errors import AccessError, warn
from accessmix.observe.dump import fingerprints
from accessmix.observe.dump.tokens import BatchKeys

_START_AGAIN = "or dump to another folder. append=True adds to it without this check"
_CHANGED = {
    "weights": "other weights",
    "adapters": "other adapters turned on",
    "edits": "other edits open",
    "reduce": "another reduce, or other values in what that reads",
    "mask function": "another function as its mask",
}


def part_to_resume(folder: Path, settings: dict[str, Any]) -> Manifest | None:
    """This rank's last part, or None if it has none. Raises if that had other settings."""
    if not folder.is_dir():
        return None
    rank, ranks = rank_and_ranks()
    listing = list_folder(folder)
    held = last_part(read_parts(folder, listing, rank), rank)
    if held is not None:
        _check_settings(folder, held, settings, ranks)
    else:
        # The ranks of this run may have started already, each with settings of its own.
        for part in listing.manifests:
            other = read_manifest(folder, part) if part.ranks != ranks else None
            if other is not None and not other.is_false_start:
                _check_settings(folder, other, settings, ranks)
    if held and held.settings and held.settings.get("forward") != settings["forward"]:
        # A crash is often mended there, and much of what it does has no bearing on the values.
        warn(
            f"The dump in {str(folder)!r} was begun with another forward. It is resumed all the "
            "same: make sure that this one gives the same activations."
        )
    return held


def _check_settings(folder: Path, held: Manifest, settings: dict[str, Any], ranks: int) -> None:
    if held.settings is None:
        raise AccessError(
            f"Can't resume {str(folder)!r}: {held.part.name} doesn't say which batches it holds, "
            "as only a part that dump_batches wrote in format 2 does. Pass the missing batches "
            "with append=True."
        )
    before, now = {**held.settings, "ranks": held.part.ranks}, {**settings, "ranks": ranks}
    changes = [
        _CHANGED.get(key, f"{key}={before.get(key)!r} and not {value!r}")
        for key, value in now.items()
        if key != "forward" and before.get(key) != value
    ]
    if changes:
        raise AccessError(
            f"Can't resume {str(folder)!r}: it was begun with {'; '.join(changes)}. Resume with "
            f"the settings that it had, {_START_AGAIN}."
        )


def after(progress: Progress, batch: object) -> Progress:
    return Progress(progress.batches + 1, fingerprints.of_batch(batch, progress.checksum))


def skip_batches(folder: Path, batches: Iterator[Any], held: Progress, keys: BatchKeys) -> None:
    """Take from `batches` those that the folder holds. Raises if they are not the same."""
    seen = Progress()
    for batch in itertools.islice(batches, held.batches):
        seen = after(seen, batch)
        if seen.batches == 1:
            # The first batch decides which kept keys have a row for each token. If it can't be
            # read, it is another batch, and the checksum says so.
            with contextlib.suppress(AccessError):
                keys.kept(batch, keys.real_tokens(batch))
    if seen.batches < held.batches:
        raise AccessError(
            f"Can't resume {str(folder)!r}: it holds {held.batches} batches, but the loader gave "
            f"only {seen.batches}. Pass the whole loader, from its first batch on, {_START_AGAIN}."
        )
    if seen != held:
        raise AccessError(
            f"Can't resume {str(folder)!r}: the loader's first {held.batches} batches are not "
            "those that it holds, so some examples would be dumped twice and others never. Give "
            f"the loader the same data, batch size and seed as before, {_START_AGAIN}."
        )
