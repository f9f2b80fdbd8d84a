"""Takes records from the model's thread, and writes them to one part's files in the background.

A crash at any moment leaves a dump that loads.

Three threads work on successive shards at once: one gathers records and computes their checksums,
one writes, and one syncs and updates the manifest.

A KeyboardInterrupt can reach the model's thread between any two steps. So that thread takes no
lock, and each of its messages is a single `append` that states totals, not changes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from accessmix.dump.files.folder import Opening, as_path, check_metadata, next_part
from accessmix.dump.files.manifest import CLOSED, FAILED, OPEN, Progress, encode_manifest
from accessmix.dump.files.shard import Encoded, SiteTensor, encode_shard
from accessmix.dump.files.values import check_plain
from accessmix.errors import AccessError, check_flag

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
    """Writes one part's files. It holds this rank's lock on the folder until `release`."""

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
        """Write a shard, and return its open file for another thread to pass to `add_shard`."""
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
    """Replace a file so that readers see the old contents or the new, whenever the writer dies.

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


MAX_IN_FLIGHT = 128 * 2**20  # With the allocator's slack, memory grows by less than 256 MiB.
SHARD_BYTES = 32 * 2**20
SHARD_SECONDS = 5.0  # A slow run that is killed loses no more than this.
_RECORD_BYTES = 2048  # Counted for each tensor on top of its data, so that tiny ones are bounded.
_POLL_SECONDS = 0.1


class _Add(NamedTuple):
    position: int
    read: Callable[[], SiteTensor]
    total_bytes: int  # Of all records so far, this one included.


class _Commit(NamedTuple):
    records: int
    progress: Progress


@dataclass
class _Flush:
    state: str  # Any but OPEN ends the part.
    is_done: bool = False


@dataclass
class _Job:
    """One shard, or only a new manifest, on its way through the threads."""

    start: int  # The position of the first of `added`.
    added: list[_Add]
    committed: _Commit
    total_bytes: int
    flush: _Flush | None = None
    name: str = ""  # The shard's, if there is one.
    shard: Encoded | None = None
    file: BinaryIO | None = None

    @property
    def state(self) -> str:
        return OPEN if self.flush is None else self.flush.state


class Writer:
    def __init__(self, folder: Path, opening: Opening) -> None:
        self._inbox: deque[_Add | _Commit | _Flush] = deque()
        # The inbox is read only when a shard is due. Waking a thread for each record would take
        # the interpreter's lock from the model.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake_at_bytes = 0
        self._to_write: queue.Queue[_Job] = queue.Queue()
        self._to_sync: queue.Queue[_Job] = queue.Queue(maxsize=1)  # Bounds what a crash loses.
        self._progress: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._given_bytes = self._written_bytes = 0
        self._has_ended = False
        self._error: BaseException | None = None
        self._files = PartWriter(folder, opening)
        try:
            for stage in (self._sync_jobs, self._write_jobs, self._encode_jobs):
                threading.Thread(target=stage, name="accessmix-dump", daemon=True).start()
        except BaseException:
            self._files.release()
            raise

    def add(self, position: int, nbytes: int, read: Callable[[], SiteTensor]) -> None:
        """Add the record that `read()` gives, and forget any from `position` on.

        Blocks while too much is in flight. A tensor above the limit goes alone.
        """
        self._raise_failure()
        size = nbytes + _RECORD_BYTES
        self._given_bytes += size
        self._inbox.append(_Add(position, read, self._given_bytes))
        if self._given_bytes >= self._wake_at_bytes:
            self._wake.put(None)
        # Leave room for the next tensor, which is copied before it gets here.
        room = max(MAX_IN_FLIGHT - size, 0)
        while self._given_bytes - self._written_bytes > room and self._error is None:
            self._await_progress()

    def add_tensor(self, position: int, record: SiteTensor) -> None:
        """`add`, for a tensor that is on the CPU already."""
        self.add(position, record.tensor.nbytes, lambda: record)

    def commit(self, records: int, progress: Progress | None = None) -> None:
        """Let readers see this many records, which are those of the batches in `progress`."""
        self._inbox.append(_Commit(records, progress or Progress()))

    def flush(self, state: str = OPEN) -> None:
        """Return once all that is committed is on the disk. A final `state` ends the part."""
        request = _Flush(state)
        self._inbox.append(request)
        self._wake.put(None)
        while not (request.is_done or self._has_ended):
            self._await_progress()
        self._raise_failure()

    def _await_progress(self) -> None:
        # The timeout matters only if two threads wait, and the other one took the signal.
        with contextlib.suppress(queue.Empty):
            self._progress.get(timeout=_POLL_SECONDS)

    def _raise_failure(self) -> None:
        if self._error is not None:
            raise write_failure(self._files.folder, self._error) from self._error

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Note an error and go on. Jobs still pass the threads, so that nobody waits for ever."""
        try:
            yield
        except BaseException as error:
            self._error = self._error or error

    def _gather(self, job: _Job) -> None:
        """Fill a job from the inbox until it is large enough, old enough or asked for."""
        self._wake_at_bytes = job.total_bytes + SHARD_BYTES
        deadline = time.monotonic() + SHARD_SECONDS
        while job.total_bytes < self._wake_at_bytes and job.flush is None:
            if not self._inbox:
                seconds = deadline - time.monotonic()
                if seconds <= 0:
                    return
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=seconds)
                continue
            message = self._inbox.popleft()
            if isinstance(message, _Add):
                job.start = min(job.start, message.position)
                job.added[message.position - job.start :] = [message]
                job.total_bytes = message.total_bytes
            elif isinstance(message, _Commit):
                job.committed = message
            else:
                job.flush = message

    def _encode_jobs(self) -> None:
        start = total_bytes = shards = 0
        committed = _Commit(0, self._files.progress_at_start)
        while True:
            job = _Job(start, [], committed, total_bytes)
            self._gather(job)
            start, committed = job.start + len(job.added), job.committed
            total_bytes = job.total_bytes
            if job.added:
                job.name = self._files.part.shard_name(shards)
                shards += 1
                with self._noting_failure():
                    job.shard = self._encode(job)
            job.added.clear()
            self._to_write.put(job)
            if job.state != OPEN:
                return

    def _encode(self, job: _Job) -> Encoded:
        records = [added.read() for added in job.added]
        return encode_shard(self._files.id, job.name, job.start, records)

    def _write_jobs(self) -> None:
        while True:
            job = self._to_write.get()
            if job.shard is not None and self._error is None:
                with self._noting_failure():
                    job.file = self._files.write_shard(job.name, job.shard)
            job.shard = None
            self._written_bytes = job.total_bytes
            self._progress.put(None)
            self._to_sync.put(job)
            if job.state != OPEN:
                return

    def _sync_jobs(self) -> None:
        while not self._has_ended:
            job = self._to_sync.get()
            with self._noting_failure(), job.file or contextlib.nullcontext():
                self._sync(job)
            if job.state != OPEN:
                with self._noting_failure():
                    self._files.release()
                self._has_ended = True
            if job.flush is not None:
                job.flush.is_done = True
            self._progress.put(None)

    def _sync(self, job: _Job) -> None:
        # After a failure, a job may count records of a shard that never reached the disk.
        if self._error is None:
            if job.file is not None:
                self._files.add_shard(job.file)
            self._files.update(*job.committed, job.state, is_awaited=job.flush is not None)


def save_records(
    folder: object, records: Iterable[SiteTensor], metadata: object, append: bool
) -> None:
    opening = Opening(check_flag(append, "append"), check_metadata(metadata))
    writer, state, count = Writer(as_path(folder), opening), FAILED, 0
    try:
        for site, tensor, field in records:
            check_plain(site, tensor)
            if tensor.is_meta:
                raise AccessError(
                    f"Can't save {site!r}: it is on the meta device, and has no values. Load the "
                    "model's weights, and give it real inputs."
                )
            writer.add_tensor(count, SiteTensor(site, tensor.detach().cpu(), field))
            count += 1
        writer.commit(count)  # Until here, a failure leaves no record that a reader would see.
        state = CLOSED
    finally:
        writer.flush(state)
