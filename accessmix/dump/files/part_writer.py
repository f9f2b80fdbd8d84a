"""The files of one part, written so that a crash at any moment leaves a dump that loads."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO

import torch

from accessmix.dump.files.folder import Opening, next_part
from accessmix.dump.files.manifest import Progress, encode_manifest
from accessmix.dump.files.shard import Encoded
from accessmix.errors import AccessError

_PATIENCE_SECONDS = 10.0  # How long a reader may keep the manifest from being replaced.

being_written: set[str] = set()  # The ids of the parts that this process has open.


def rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def write_failure(folder: Path, error: BaseException) -> AccessError:
    return AccessError(
        f"Can't write the dump in {str(folder)!r}: {error}. Finished shards are intact; mend the "
        "cause and go on with append=True, or in dump_batches with resume=True."
    )


class PartWriter:
    """Holds this rank's lock on the folder from its creation until `release`."""

    def __init__(self, folder: Path, opening: Opening) -> None:
        from filelock import FileLock, Timeout

        rank, ranks = rank_and_ranks()
        self.folder = folder
        # The system lets go of this lock when its process dies.
        self._lock = FileLock(folder / f"rank{rank}.lock", timeout=0, thread_local=False)
        try:
            make_folder(folder)
            if not Path(self._lock.lock_file).exists():
                next_part(folder, rank, ranks, opening)  # Refuse before a lock file is left there.
            self._lock.acquire()
            self._manifest = next_part(folder, rank, ranks, opening)
            self.part, self.id = self._manifest.part, self._manifest.id
            self.progress_at_start = self._manifest.progress
            self._is_published = False
            self._publish()
        except BaseException as error:
            self._lock.release()
            if isinstance(error, Timeout):
                raise AccessError(
                    f"Another dump is writing to {str(folder)!r} as rank {rank}. Close it, or "
                    "choose another folder."
                ) from None
            if isinstance(error, OSError):
                raise write_failure(folder, error) from None
            raise
        being_written.add(self.id)

    def write_shard(self, name: str, shard: Encoded) -> BinaryIO:
        """Returns the file still open, so that another thread can pass it to `add_shard`."""
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(open(self.folder / name, "xb"))
            file.writelines(shard.pieces)
            file.flush()
            on_error.pop_all()
        return file

    def add_shard(self, file: BinaryIO) -> None:
        """Put a shard safely on the disk. Only then may the manifest count it."""
        sync_file(file)
        file.close()  # Some mounts report a failed write only here.
        sync_folder(self.folder)
        self._manifest = dataclasses.replace(self._manifest, shards=self._manifest.shards + 1)
        self._is_published = False

    def update(self, records: int, progress: Progress, state: str, is_awaited: bool) -> None:
        """Rewrite the manifest. Unless someone waits for it, a refusal is left for next time."""
        new = dataclasses.replace(self._manifest, records=records, progress=progress, state=state)
        if new != self._manifest:
            self._manifest = new
            self._is_published = False
        if is_awaited:
            self._publish()
        else:
            with contextlib.suppress(PermissionError):
                self._publish(patience=0)

    def _publish(self, patience: float = _PATIENCE_SECONDS) -> None:
        if not self._is_published:
            path = self.folder / self.part.manifest_name
            replace_file(path, encode_manifest(self._manifest), patience)
            self._is_published = True

    def release(self) -> None:
        being_written.discard(self.id)
        self._lock.release()


# Some network and FUSE mounts answer a sync with one of these. They offer nothing better.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_SECONDS_BETWEEN_TRIES = 0.02


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_file(file: BinaryIO) -> None:
    file.flush()
    _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` last. Syncing a file covers only its contents."""
    if sys.platform == "win32":  # Windows can't open a folder.
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # A parent folder may allow writing but not listing.
        return
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync_folder(path.parent)


def replace_file(path: Path, contents: bytes, patience: float) -> None:
    """Readers see the old contents or the new, whenever the writer dies.

    Windows refuses to replace a file that a reader has open, so this keeps trying for `patience`
    seconds before it raises the `PermissionError`.
    """
    draft = path.with_suffix(".tmp")
    with open(draft, "wb") as file:
        file.write(contents)
        sync_file(file)
    deadline = time.monotonic() + patience
    while True:
        try:
            os.replace(draft, path)
            break
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
    sync_folder(path.parent)
