"""Callbacks for Lightning that capture, dump and monitor."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accessmix.capture.recording import RecordingCopy
from accessmix.core.scope import Scope
from accessmix.core.sites.selectors import Sites
from accessmix.integrations.lightning.packages import Callback
from accessmix.integrations.lightning.workers import Result, is_worker
from accessmix.integrations.observers import (
    DumpArguments,
    ScopeArguments,
    capture_arguments,
    metrics_of,
)
from accessmix.observe.monitor.scope import Monitor, TrainerSteps, monitor

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class _Observer(Callback):
    arguments: ScopeArguments

    @property
    def state_key(self) -> str:
        """A key of its own, as Lightning may take two of these for the same stateful callback."""
        return f"{type(self).__name__}-{id(self)}"


class _OnEvaluations(_Observer):
    """Holds a scope open for each validation, test and prediction, but not the sanity check."""

    _scope: Scope | None = None

    def _new_scope(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> Scope:
        raise NotImplementedError

    def _keep(self, trainer: Trainer, scope: Any) -> None:
        raise NotImplementedError

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.arguments.check_sites(pl_module)

    def _open(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.arguments.is_enabled and not trainer.sanity_checking:
            self._scope = self._new_scope(trainer, pl_module, stage).open()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, pl_module, "validation")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, pl_module, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, pl_module, "predict")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.close()
            self._keep(trainer, scope)

    on_test_end = on_predict_end = on_validation_end

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.__exit__(type(exception), exception, exception.__traceback__)


class CaptureCallback(_OnEvaluations):
    """Captures each evaluation. `.capture` holds the last, with a call for each batch.

    `sites` and `options` are those of `am.capture`. Paths start at the LightningModule, or at its
    submodule `module`.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self.arguments = capture_arguments(sites, module, options)
        self._result: Result[Any] = Result(None)

    @property
    def capture(self) -> Any:
        """The last evaluation's capture; None before the first. Of several workers, the first's."""
        return self._result.get()

    def _new_scope(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> Scope:
        self._result.set(None)  # Two evaluations' tensors needn't fit into memory.
        scope: Scope = self.arguments.scope(pl_module)
        return scope

    def _keep(self, trainer: Trainer, scope: Any) -> None:
        self._result.set(RecordingCopy(scope) if is_worker(trainer) else scope)
        self._result.hand_over(trainer)


class DumpCallback(_OnEvaluations):
    """Dumps each evaluation to a folder such as `<folder>/validation-step100`.

    `sites` and `options` are those of `am.dump`. Paths start at the LightningModule, or at its
    submodule `module`.
    """

    arguments: DumpArguments

    def __init__(
        self, folder: str | os.PathLike[str] | None, *sites: Sites, module: str = "", **options: Any
    ) -> None:
        self.arguments = DumpArguments(folder, sites, module, options)
        self._result: Result[list[Path]] = Result([])
        self._folder = Path()

    @property
    def folders(self) -> list[Path]:
        """The folders of the evaluations so far."""
        return self._result.get()

    def _new_scope(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> Scope:
        self._folder = self.arguments.new_folder(stage, trainer.global_step)
        scope: Scope = self.arguments.scope(pl_module, folder=self._folder)
        return scope

    def _keep(self, trainer: Trainer, scope: Any) -> None:
        trainer.strategy.barrier()  # The dump is whole once every rank has closed its part.
        self._result.set([*self.folders, self._folder])
        self._result.hand_over(trainer)


def _steps_so_far(trainer: Trainer) -> int:
    """The steps so far, as `self.log` counts them. `global_step` counts each optimiser's."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class MonitorCallback(_Observer):
    """Monitors the training batches, and logs each measured step to the trainer's loggers.

    `sites` and `options` are those of `am.monitor`; a step is one of the optimiser. Paths start at
    the LightningModule, or at its submodule `module`. After `fit`, read `.monitor`; under
    `ddp_spawn` it is that of the first worker.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self.arguments = ScopeArguments(monitor, sites, module, options)
        self._result: Result[Monitor | None] = Result(None)
        self._steps: TrainerSteps | None = None
        self._step: int | None = None

    @property
    def monitor(self) -> Monitor | None:
        """The monitor of the running or the last `fit`; None before the first."""
        return self._result.get()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.arguments.is_enabled:
            started = self.arguments.scope(pl_module)
            self._steps, self._step = TrainerSteps(started, _steps_so_far(trainer)), None
            self._result.set(started)

    def on_train_batch_start(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._steps is not None:
            step = _steps_so_far(trainer)
            self._steps.begin_batch(begins_step=step != self._step)
            self._step = step

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        is_measured = self._steps is not None and self._steps.end_batch()
        if is_measured and not trainer.fit_loop._should_accumulate() and self.monitor is not None:
            metrics = metrics_of(self.monitor)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()
            self._result.hand_over(trainer)

    def on_exception(self, trainer: Trainer, *_: object, **__: object) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close(after_error=True)
