"""`resume`: find where a dump was cut short, and make sure that the same work goes on.

Nothing but its results tells whether a model is the same, so the last stored batch is run again.
"""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.sites import nested
from accessmix.dump.files.folder import last_part, list_folder, read_parts
from accessmix.dump.files.manifest import Manifest, Progress, read_manifest
from accessmix.dump.files.shard import Entry, SiteTensor, bytes_of, read_tensor
from accessmix.dump.files.values import is_plain
from accessmix.dump.files.writer import rank_and_ranks
from accessmix.dump.reading.load import entries_of
from accessmix.dump.writing.tokens import BatchKeys
from accessmix.errors import AccessError
from accessmix.torch_private import default_store

_START_AGAIN = "or dump to another folder. append=True adds to it without this check"
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), slice, range, torch.dtype)
_NOISE = 2e-5
"""How far another order of the sums may move a float32 result, as a fraction of its size."""

_resumes: Counter[Path] = Counter()
"""How often this process has been asked to resume each folder."""


def resume(
    folder: Path,
    settings: dict[str, Any],
    batches: Iterator[Any],
    keys: BatchKeys,
    records_of: Callable[[Any], list[SiteTensor]],
) -> Manifest | None:
    """Skip the batches that this rank has stored, and return the part to go on from, if any.

    A rank that holds no batch can check nothing, so it waits for the verdict of one that can. A
    collective won't do for that, as one rank may dump alone.
    """
    rank, ranks = rank_and_ranks()
    _resumes[folder] += 1
    key, verdict = f"accessmix/resume/{folder.name}/{_resumes[folder]}/", "other"
    try:
        manifest = _part_to_resume(folder, settings)
        if manifest is not None:
            _skip_batches(folder, batches, manifest.progress, keys, records_of)
        elif ranks > 1 and folder.is_dir():
            parts = (read_manifest(folder, part) for part in list_folder(folder).manifests)
            peer = next((each.part.rank for each in parts if each and each.records), None)
            if peer is not None and default_store().get(f"{key}{peer}") != b"same":
                raise AccessError(f"Can't resume {str(folder)!r}: rank {peer} has refused to.")
        verdict = "same"
        return manifest
    finally:
        if ranks > 1:
            default_store().set(f"{key}{rank}", verdict)


def _part_to_resume(folder: Path, settings: dict[str, Any]) -> Manifest | None:
    """This rank's last part, or None if it has none. Raises if that had other settings."""
    if not folder.is_dir():
        return None
    rank, ranks = rank_and_ranks()
    listing = list_folder(folder)
    manifest = last_part(read_parts(folder, listing, rank), rank)
    if manifest is not None:
        _check_settings(folder, manifest, settings, ranks)
    else:
        # The ranks of this run may have started already, each with settings of its own.
        for part in listing.manifests:
            other = read_manifest(folder, part) if part.ranks != ranks else None
            if other is not None and not other.is_false_start:
                _check_settings(folder, other, settings, ranks)
    return manifest


def _check_settings(folder: Path, held: Manifest, settings: dict[str, Any], ranks: int) -> None:
    if held.settings is None:
        raise AccessError(
            f"Can't resume {str(folder)!r}: {held.part.name} doesn't say which batches it holds, "
            "as only a part that dump_batches wrote in format 2 does. Pass the missing batches "
            "with append=True."
        )
    before, now = {**held.settings, "ranks": held.part.ranks}, {**settings, "ranks": ranks}
    changes = [f"{k}={before.get(k)!r} and not {v!r}" for k, v in now.items() if before.get(k) != v]
    if changes:
        raise AccessError(
            f"Can't resume {str(folder)!r}: it was begun with {'; '.join(changes)}. Resume with "
            f"the settings that it had, {_START_AGAIN}."
        )


def after(progress: Progress, batch: object) -> Progress:
    """`progress` after one more batch. Dumps hold this checksum: never change how it is made."""
    # They are sorted, since a dict's order may come from a set's, which differs between processes.
    parts = [f"{leaf.key} {_checksum(leaf.tensor)}" for leaf in nested.leaves(batch)]
    others = []
    node: Any
    for node in nested.nodes(batch):
        if isinstance(node, (list, tuple)):
            others.append(repr([item for item in node if isinstance(item, _CONSTANTS)]))
        elif isinstance(node, _CONSTANTS):
            others.append(repr(node))
        # This is for NumPy's arrays and PIL's images. An array of objects holds only addresses.
        elif hasattr(type(node), "tobytes") and getattr(node, "dtype", None) != "O":
            others.append(str(zlib.crc32(node.tobytes())))
        elif not isinstance(node, (Tensor, Mapping)) and hasattr(node, "__dict__"):
            parts += [f"{x.key} {_checksum(x.tensor)}" for x in nested.leaves(vars(node))]
    text = repr((sorted(parts), sorted(others))).encode(errors="backslashreplace")
    return Progress(progress.batches + 1, zlib.crc32(text, progress.checksum))


def _checksum(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor) or not is_plain(tensor):
        return 0
    checksum = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.is_meta:
        return checksum
    values = tensor.detach().reshape(-1).resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(bytes_of(values), checksum)


def _skip_batches(
    folder: Path,
    batches: Iterator[Any],
    goal: Progress,
    keys: BatchKeys,
    records_of: Callable[[Any], list[SiteTensor]],
) -> None:
    """Take from `batches` those that the folder holds. Raises if they or their values differ."""
    seen = Progress()
    last: list[Any] = []
    first: list[Any] = []
    for batch in itertools.islice(batches, goal.batches):
        seen = after(seen, batch)
        real = None
        # If it can't be read, it is another batch, and the checksum says so.
        with contextlib.suppress(AccessError):
            real = keys.real_tokens(batch)
        if seen.batches == 1 and real is not None and goal.batches > 1:
            first.append(batch)
        # A batch that is all padding has no values to compare.
        last = [batch] if real is None or real.any() else [*last, batch]
    if seen.batches < goal.batches:
        raise AccessError(
            f"Can't resume {str(folder)!r}: it holds {goal.batches} batches, but the loader gave "
            f"only {seen.batches}. Pass the whole loader, from its first batch on, {_START_AGAIN}."
        )
    if seen != goal:
        raise AccessError(
            f"Can't resume {str(folder)!r}: the loader's first {goal.batches} batches are not "
            "those that it holds, so some examples would be dumped twice and others never. Give "
            f"the loader the same data, batch size and seed as before, {_START_AGAIN}."
        )
    for batch in first:  # It shows where the tokens lie, which a later batch may leave open.
        records_of(batch)
    rerun = [record for batch in last for record in records_of(batch)]
    if goal.batches and (cause := _difference(_stored(folder), rerun)):
        raise AccessError(
            f"Can't resume {str(folder)!r}: its last batch was run again, and {cause}. Resume with "
            "the model, reduce and mask that it had, or dump to another folder. If the results are "
            f"random, pass the batches after the first {goal.batches} with append=True."
        )


def _stored(folder: Path) -> list[Entry]:
    manifests = read_parts(folder, list_folder(folder), rank_and_ranks()[0]).values()
    return [entry for each in manifests if each is not None for entry in entries_of(folder, each)]


def _difference(stored: list[Entry], rerun: list[SiteTensor]) -> str | None:
    # Within a site, the calls keep their order.
    before = sorted(stored[-len(rerun) :], key=lambda entry: entry.site)
    now = sorted(rerun, key=lambda record: record.site)
    if [entry.site for entry in before] != [record.site for record in now]:
        return "other sites fired, or not as often"
    for entry, record in zip(before, now, strict=True):
        if not _agree(read_tensor(entry), record.tensor):
            return f"{entry.site!r} is not what the dump holds"
    return None


def _agree(stored: Tensor, new: Tensor) -> bool:
    if (stored.shape, stored.dtype) != (new.shape, new.dtype):
        return False
    if not (stored.is_floating_point() or stored.is_complex()) or not stored.numel():
        return torch.equal(stored, new)
    step, wide = torch.finfo(stored.dtype).eps, torch.cdouble if new.is_complex() else torch.double
    stored, new = stored.to(wide), new.to(wide)
    noise = _NOISE * float(stored.abs().nan_to_num(0, 0, 0).square().mean().sqrt())
    is_close = torch.isclose(new, stored, _NOISE, noise, equal_nan=True)
    # Noise may tip a few values over to their neighbours in a coarse dtype.
    is_neighbour = torch.isclose(new, stored, step, noise, equal_nan=True)
    return bool((is_close | is_neighbour).all() and (~is_close).sum() <= 1 + new.numel() // 50)
