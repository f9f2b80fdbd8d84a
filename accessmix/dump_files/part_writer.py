"""The files of one part, written so that a crash at any moment leaves a dump that loads."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import BinaryIO

import torch

from accessmix.dump_files import disk
from accessmix.dump_files.folder import Opening, next_part
from accessmix.dump_files.manifest import Progress, encode_manifest
from accessmix.dump_files.shard import Encoded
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
            disk.make_folder(folder)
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
                ) from error
            if isinstance(error, OSError):
                raise write_failure(folder, error) from error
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
        disk.sync_file(file)
        file.close()  # Some mounts report a failed write only here.
        disk.sync_folder(self.folder)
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
            disk.replace_file(path, encode_manifest(self._manifest), patience)
            self._is_published = True

    def release(self) -> None:
        being_written.discard(self.id)
        self._lock.release()
