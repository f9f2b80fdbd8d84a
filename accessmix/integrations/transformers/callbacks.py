"""Callbacks for Hugging Face's `Trainer` that capture, dump and monitor.

A `Trainer` tells its callbacks neither that an evaluation begins nor that a run has failed. So
while any of these exists, `train`, `evaluate` and `predict` are wrapped to do that.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from accessmix.capture.scope import Capture
from accessmix.core.sites.selectors import Sites
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.integrations.observers import (
    DumpArguments,
    ScopeArguments,
    capture_arguments,
    metrics_of,
)
from accessmix.observe.common import require
from accessmix.observe.monitor.scope import Monitor, TrainerSteps, monitor
from accessmix.training.parallel import ranks

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "transformers", "A callback for Trainer")

Context = contextlib.AbstractContextManager[object]
_CONSOLES = ("ProgressCallback", "PrinterCallback")


def _around(method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(method).bind(trainer, *args, **kwargs)
    call.apply_defaults()
    data, stage = call.arguments.get("eval_dataset"), call.arguments.get("metric_key_prefix")
    # With several datasets, `evaluate` calls itself for each.
    is_split = isinstance(trainer.eval_dataset if data is None else data, Mapping)
    with contextlib.ExitStack() as stack:
        for each in trainer.callback_handler.callbacks:
            if not (isinstance(each, _Observer) and each.arguments.is_enabled):
                continue
            if stage is None:
                stack.enter_context(each.around_training(trainer))
            elif not (is_split and "eval_dataset" in call.arguments):
                stack.enter_context(each.around_evaluation(trainer, stage))
        return method(trainer, *args, **kwargs)


def _overrides() -> list[Override]:
    overrides = [wrap(transformers.Trainer, n, _around) for n in ("train", "evaluate", "predict")]
    for each in overrides:
        functools.update_wrapper(each.value, each.before)  # type: ignore[arg-type]
    return overrides


_PATCH = AttributePatch(_overrides)


class _Observer(transformers.TrainerCallback):
    arguments: ScopeArguments

    def __new__(cls, *_: object, **__: object) -> Self:
        callback, holder = super().__new__(cls), object()
        _PATCH.acquire(holder)
        weakref.finalize(callback, _PATCH.release, holder)
        return callback

    def around_training(self, trainer: Any) -> Context:
        self.arguments.check_sites(trainer.model)
        return contextlib.nullcontext()

    def around_evaluation(self, trainer: Any, stage: str) -> Context:
        return contextlib.nullcontext()


class CaptureCallback(_Observer):
    """Captures each `evaluate` and `predict`. `.capture` holds all batches of the last.

    `sites` and `options` are those of `am.capture`. Paths start at the model, or at its `module`.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self.arguments = capture_arguments(sites, module, options)
        self.capture: Capture | None = None

    def around_evaluation(self, trainer: Any, stage: str) -> Context:
        run: Capture = self.arguments.scope(trainer.model)
        self.capture = run
        return run


class DumpCallback(_Observer):
    """Dumps each `evaluate` and `predict` to a folder such as `<folder>/eval-step100`.

    `.folders` lists them. `sites` and `options` are those of `am.dump`. Paths start at the
    model, or at its `module`.
    """

    arguments: DumpArguments

    def __init__(
        self, folder: str | os.PathLike[str] | None, *sites: Sites, module: str = "", **options: Any
    ) -> None:
        self.arguments = DumpArguments(folder, sites, module, options)
        self.folders: list[Path] = []

    @contextlib.contextmanager
    def around_evaluation(self, trainer: Any, stage: str) -> Iterator[None]:
        folder = self.arguments.new_folder(stage, trainer.state.global_step)
        with self.arguments.scope(trainer.model, folder=folder):
            yield
        ranks.gather_objects(None)  # The dump is whole once every rank has closed its part.
        self.folders.append(folder)


class MonitorCallback(_Observer):
    """Monitors the training steps, and logs each measured one to the trainer's reporters.

    `sites` and `options` are those of `am.monitor`. Paths start at the model, or at its `module`.
    After `train`, read `.monitor`.
    """

    def __init__(self, *sites: Sites, module: str = "", **options: Any) -> None:
        self.arguments = ScopeArguments(monitor, sites, module, options)
        self.monitor: Monitor | None = None
        self._steps: TrainerSteps | None = None
        self._trainer: Any = None

    @contextlib.contextmanager
    def around_training(self, trainer: Any) -> Iterator[None]:
        self._trainer = trainer
        try:
            yield
        finally:
            self._close(after_error=True)
            self._trainer = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            return
        if self._steps is None:  # Only now is a resumed run's step known.
            self.monitor = self.arguments.scope(self._trainer.model)
            # A part of the model may well run without gradients in a training pass.
            needs_graph = not self.arguments.module
            self._steps = TrainerSteps(self.monitor, state.global_step, needs_graph)
        self._steps.begin_batch(begins_step=True)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._steps is not None:
            self._steps.begin_batch(begins_step=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._steps is None or self.monitor is None or not self._steps.end_batch():
            return
        logs = metrics_of(self.monitor)
        state.log_history.append({**logs, "step": state.global_step})
        # `trainer.log` would print them all, and would take the place of the step's own log.
        for each in self._trainer.callback_handler.callbacks:
            if not any(base.__name__.endswith(_CONSOLES) for base in type(each).__mro__):
                each.on_log(args, state, control, logs=dict(logs), **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close(after_error=False)

    def _close(self, after_error: bool) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close(after_error)
