"""From the workers of `ddp_spawn` and `ddp_fork`, Lightning brings back no state of callbacks."""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn

T = TypeVar("T")


def is_worker(trainer: Any) -> bool:
    """Whether the trainer runs on a copy of itself, in a process that `fit` has started."""
    launcher = type(trainer.strategy.launcher)
    return any(base.__name__ == "_MultiProcessingLauncher" for base in launcher.__mro__)


def unshare(modules: Iterable[nn.Module]) -> None:
    """Give a spawned worker its own copies. It gets tensors in memory that all workers share."""
    for tensor in [t for module in modules for t in (*module.parameters(), *module.buffers())]:
        if not nn.parameter.is_lazy(tensor) and tensor.is_cpu and tensor.is_shared():
            tensor.data = tensor.data.clone()


class _File:
    """A temporary file, which lasts as long as this object does in the process that made it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), f"accessmix-result-{uuid.uuid4().hex}")
        self.reader_pid = os.getpid()
        weakref.finalize(self, _remove_in_reader, self.path, self.reader_pid)

    def write(self, value: object) -> None:
        # Only this user can open a file from mkstemp, and the rename shows it whole or not at all.
        descriptor, unfinished = tempfile.mkstemp(dir=self.path.parent)
        with open(descriptor, "wb") as file:
            pickle.dump(value, file)
        os.replace(unfinished, self.path)


def _remove_in_reader(path: Path, reader_pid: int) -> None:
    if os.getpid() == reader_pid:
        path.unlink(missing_ok=True)


class Result(Generic[T]):
    """A callback's result, which the first worker hands to the process that has started it."""

    def __init__(self, value: T) -> None:
        self._value, self._set_in = value, os.getpid()
        self._file = _File()
        self._file_of_original: _File | None = None

    def get(self) -> T:
        is_newer = self._set_in == os.getpid() != self._file.reader_pid
        if not is_newer and self._file.path.exists():
            self.set(pickle.loads(self._file.path.read_bytes()))
        return self._value

    def set(self, value: T) -> None:
        self._value, self._set_in = value, os.getpid()
        if self._file.reader_pid == os.getpid():
            self._file = _File()  # Dropping the old one deletes its file.

    def hand_over(self, trainer: Any) -> None:
        if is_worker(trainer) and trainer.local_rank == 0:
            # A forked worker has the original itself, and a spawned one has a copy.
            files = (self._file, self._file_of_original)
            for file in [each for each in files if each and each.reader_pid != os.getpid()][:1]:
                file.write(self._value)

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.get(), "file": self._file}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned worker reports to the original. Any other copy may start workers of its own.
        Result.__init__(self, state["value"])
        self._file_of_original = state["file"]
