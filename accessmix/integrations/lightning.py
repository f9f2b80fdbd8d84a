"""`am.monitor` as a Lightning callback."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from accessmix.core.selectors import Sites
from accessmix.observe.common import require
from accessmix.observe.monitor import Monitor, monitor

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = require("lightning.pytorch", "lightning", "MonitorCallback").Callback


class MonitorCallback(Callback):
    """Monitors the training batches, and logs each measured one to the trainer's loggers.

    `sites` and `options` are those of `am.monitor`; a step is one training batch. Paths start at
    the LightningModule, or at its submodule `module`. After `fit`, read `.monitor`.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self.monitor: Monitor | None = None
        self._module = module
        self._sites = sites
        self._options = options

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.monitor = monitor(pl_module.get_submodule(self._module), *self._sites, **self._options)
        self.monitor._counts_passes = False
        self.monitor.open()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        assert self.monitor is not None
        self.monitor._begin_batch()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        assert self.monitor is not None
        if self.monitor._end_batch() and trainer.loggers:
            metrics = {f"monitor/{name}": value for name, value in self.monitor.latest().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.monitor is not None
        self.monitor.close()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.monitor is not None:
            self.monitor._close(strict=False)
