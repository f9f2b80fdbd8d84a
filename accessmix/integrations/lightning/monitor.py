"""`am.monitor` as a Lightning callback."""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accessmix.core.sites.selectors import Sites
from accessmix.observe.common import require
from accessmix.observe.monitor.scope import Monitor, TrainerSteps, monitor

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = require("lightning.pytorch", "lightning", "MonitorCallback").Callback


class _ResultFile:
    """A temporary file in which a worker process leaves its monitor for the process that made it.

    From the workers of `ddp_spawn` and `ddp_fork`, Lightning brings back no state of callbacks.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), f"accessmix-monitor-{uuid.uuid4().hex}")
        self.reader_pid = os.getpid()
        weakref.finalize(self, _remove_in_reader, self.path, self.reader_pid)

    def write(self, result: Monitor) -> None:
        # Only this user can open a file from mkstemp, and the rename shows it whole or not at all.
        descriptor, unfinished = tempfile.mkstemp(dir=self.path.parent)
        with open(descriptor, "wb") as file:
            pickle.dump(result, file)
        os.replace(unfinished, self.path)

    def read(self) -> Monitor | None:
        if os.getpid() != self.reader_pid or not self.path.exists():
            return None
        result: Monitor = pickle.loads(self.path.read_bytes())
        return result


def _remove_in_reader(path: Path, reader_pid: int) -> None:
    if os.getpid() == reader_pid:
        path.unlink(missing_ok=True)


def _is_first_worker(trainer: Trainer) -> bool:
    """Whether this is the worker whose results Lightning returns to the caller of `fit`."""
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

    launcher = trainer.strategy.launcher
    return isinstance(launcher, _MultiProcessingLauncher) and trainer.local_rank == 0


def _steps_so_far(trainer: Trainer) -> int:
    """The steps so far, as `self.log` counts them. `global_step` counts each optimiser's."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class MonitorCallback(Callback):
    """Monitors the training batches, and logs each measured step to the trainer's loggers.

    `sites` and `options` are those of `am.monitor`; a step is one of the optimiser. Paths start at
    the LightningModule, or at its submodule `module`. After `fit`, read `.monitor`; under
    `ddp_spawn` it is that of the first worker.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self._monitor: Monitor | None = None
        self._steps: TrainerSteps | None = None
        self._module = module
        self._sites = sites
        self._options = options
        self._result_file = _ResultFile()
        self._result_file_of_original: _ResultFile | None = None

    @property
    def monitor(self) -> Monitor | None:
        """The monitor of the running or the last `fit`; None before the first."""
        from_worker = self._result_file.read()
        if from_worker is not None:
            self.monitor = from_worker
        return self._monitor

    @monitor.setter
    def monitor(self, value: Monitor | None) -> None:
        self._monitor = value
        if self._result_file.reader_pid == os.getpid():
            self._result_file = _ResultFile()  # Dropping the old one deletes its file.

    def __getstate__(self) -> dict[str, Any]:
        current = self.monitor
        return {**vars(self), "_monitor": current, "_steps": None, "_result_file_of_original": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._monitor = state.get("_monitor")
        # A spawned worker gets a copy, and reports to the original. Any other copy may start
        # workers of its own, so it needs a file of its own.
        self._result_file_of_original = state.get("_result_file")
        self._result_file = _ResultFile()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        started = monitor(pl_module.get_submodule(self._module), *self._sites, **self._options)
        self._steps = TrainerSteps(started, _steps_so_far(trainer))
        self._step: int | None = None
        self.monitor = started

    def on_train_batch_start(self, trainer: Trainer, *_: object, **__: object) -> None:
        assert self._steps is not None
        step = _steps_so_far(trainer)
        self._steps.begin_batch(begins_step=step != self._step)
        self._step = step

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        assert self._monitor is not None
        assert self._steps is not None
        if self._steps.end_batch() and not trainer.fit_loop._should_accumulate():
            metrics = {f"monitor/{name}": value for name, value in self._monitor.latest().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._monitor is not None
        self._monitor.close()
        if _is_first_worker(trainer):
            # A forked worker has the original callback itself, and a spawned one has a copy.
            for file in (self._result_file, self._result_file_of_original):
                if file is not None and file.reader_pid != os.getpid():
                    file.write(self._monitor)
                    break

    def on_exception(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._steps is not None:
            self._steps.close(after_error=True)
