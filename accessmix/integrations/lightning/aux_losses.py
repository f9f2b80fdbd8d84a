"""`AuxLossesCallback`: attaches terms to a module's network, and has the trainer train them."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from accessmix.core.sites.tree import bare_model
from accessmix.errors import AccessError, check_count, check_keys
from accessmix.integrations.lightning import workers
from accessmix.integrations.lightning.packages import Callback, overrides, package_of
from accessmix.integrations.lightning.sizing import size_heads
from accessmix.integrations.lightning.steps import (
    AutomaticSteps,
    EvaluationSteps,
    ManualSteps,
    TrainingSteps,
)
from accessmix.integrations.observers import submodule
from accessmix.integrations.trainers import OPTIONS, WrappedMethods, begin_run, connect
from accessmix.nodes import plain
from accessmix.training.attach import Attachment, connection_of
from accessmix.training.parallel.trainers import LightningEngine
from accessmix.training.step import learning_rates
from accessmix.training.step.optimisers import refuse_heads_left_out

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_USUAL_PATH = "net"


class _FromWorker(NamedTuple):
    state: dict[str, Any]
    aux: bytes | None
    """The pickled attachment, with its model; None if a forked worker's can't be pickled."""


class AuxLossesCallback(Callback):
    """Has a trainer train, log and save `terms`. Their inputs are the keys of the batch.

    Args:
        model: The path, in the LightningModule, of the network that its steps call. "" is the
            module itself.
        keys: Names for the items of a batch that is a tuple.
        accumulate: Under manual optimisation, the number of batches in each of the model's steps.
        backward_calls: Likewise, how often each batch calls `manual_backward` through the model.

    The other arguments are those of `am.attach`, and `.aux` is its result.
    """

    def __init__(
        self,
        terms: Mapping[str, Any] | None,
        model: str | nn.Module = _USUAL_PATH,
        teacher: Any = None,
        *,
        keys: Sequence[str] | None = None,
        accumulate: int = 1,
        backward_calls: int = 1,
        **options: Any,
    ) -> None:
        known = ("terms", "model", "teacher", "keys", "accumulate", "backward_calls", *OPTIONS)
        check_keys(options, known, "the options of AuxLossesCallback")
        if not isinstance(model, (str, nn.Module)):
            raise AccessError(f"model must be a path such as 'net', not {model!r}.")
        keys = plain(keys, "keys")
        is_list = isinstance(keys, (list, tuple)) and all(isinstance(key, str) for key in keys)
        if not (keys is None or is_list):
            raise AccessError(f"keys must be a list of names, such as [x, y], not {keys!r}.")
        self._terms, self._teacher = plain(terms, "the terms"), plain(teacher, "the teacher")
        self._model, self._keys, self._options = model, keys, options
        self._counts = (
            check_count(accumulate, "accumulate", least=1),
            check_count(backward_calls, "backward_calls", least=1),
        )
        self.label = model if isinstance(model, str) and model != _USUAL_PATH else ""
        """What tells this callback's state from that of others in a checkpoint."""
        self._is_in_step = False
        self._aux: Attachment | None = None
        self._from_worker: workers.Result[_FromWorker | None] = workers.Result(None)
        self._methods = WrappedMethods()
        self._training: TrainingSteps | None = None
        self._evaluation: EvaluationSteps | None = None

    @property
    def aux(self) -> Attachment:
        """The attached terms. After spawned workers have run, they are on a copy of the model."""
        if self._aux is not None:
            return self._aux
        found = self._from_worker.get()
        if found is None:
            raise AccessError("The terms aren't attached yet. The trainer does that as it sets up.")
        if found.aux is None:
            raise AccessError("The workers' terms can't be pickled. Read them from a checkpoint.")
        aux: Attachment = pickle.loads(found.aux)
        return aux

    @property
    def state_key(self) -> str:
        """Checkpoints hold the callback's state under this key: never change it."""
        return f"AuxLossesCallback[{self.label}]" if self.label else "AuxLossesCallback"

    def attach(self, model: nn.Module) -> Attachment:
        """Attach the terms to `model`, unless an earlier stage has."""
        if self._aux is None:
            self._aux = Attachment(connect(model, self._terms, self._teacher, **self._options))
            self._terms = self._teacher = None
        elif connection_of(self._aux).model is not bare_model(model):
            raise AccessError("This callback's terms are on another model. Make a new callback.")
        return self._aux

    def is_for(self, model: nn.Module) -> bool:
        return self._aux is not None and connection_of(self._aux).model is bare_model(model)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wait for the module's own hooks, which come after this one, and may build the model."""
        engine = LightningEngine(trainer)
        engine.check(package_of(trainer).strategies)
        self.disconnect()
        configures = overrides(trainer, pl_module, "configure_model")

        def connect_all() -> None:
            self._finish_heads(trainer, pl_module)
            self._wrap_steps(trainer, pl_module)

        def setup(method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
            method(*args, **kwargs)
            if not configures:
                connect_all()
            elif engine.shards_modules and self._has_model(pl_module):
                self._prepare(trainer, pl_module)  # A moving average copies the whole model.

        def configure_model(method: Callable[..., object]) -> None:
            # A parallel style would take the heads for a part of the layer that holds them.
            hides = engine.shards_modules and self._aux is not None
            with connection_of(self.aux).without_heads() if hides else contextlib.nullcontext():
                method()
            connect_all()

        self._methods.wrap(pl_module, "setup", setup)
        if configures:
            self._methods.wrap(pl_module, "configure_model", configure_model)

    def connect_before_run(self, trainer: Trainer) -> None:
        """For a callback that comes during `setup`, after which the user may size the heads."""

        def finish_first(method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
            self._finish_heads(trainer, trainer.lightning_module)
            method(*args, **kwargs)

        self._methods.wrap(trainer.strategy, "setup", finish_first)
        self._wrap_steps(trainer, trainer.lightning_module)

    def _has_model(self, pl_module: LightningModule) -> bool:
        paths = dict(pl_module.named_modules(remove_duplicate=False))
        return not isinstance(self._model, str) or bool(self._model and self._model in paths)

    def _prepare(self, trainer: Trainer, pl_module: LightningModule) -> None:
        was_attached, model = self._aux is not None, self._model
        model = submodule(pl_module, model, "model") if isinstance(model, str) else model
        connection = connection_of(self.attach(model))
        connection.call_comes_first = True  # A worker's copy has lost it.
        if not any(module is connection.terms for module in pl_module.modules()):
            raise AccessError("The model with the terms is no part of this LightningModule.")
        if workers.is_worker(trainer):
            teachers = connection.evaluator.teachers
            workers.unshare([connection.terms, *teachers.separate_models()])
            if was_attached and connection.has_unsized_heads():
                raise AccessError(
                    "Heads that a worker sizes can't come back to this process. Call "
                    "aux.materialize(x, ...) first, or use AuxLossesCallback."
                )
        size_heads(trainer, connection, self._keys)
        if not was_attached and (earlier := self._from_worker.get()) is not None:
            connection.load_state_dict(earlier.state)

    def _finish_heads(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._prepare(trainer, pl_module)
        connection = connection_of(self.aux)
        LightningEngine(trainer).take_over(connection.model, connection.terms, connection.step)

    def _wrap_steps(self, trainer: Trainer, pl_module: LightningModule) -> None:
        connection = connection_of(self.aux)
        if not (connection.evaluator.all_names() or self._options):
            return
        if pl_module.automatic_optimization and self._counts != (1, 1):
            raise AccessError(
                "accumulate and backward_calls are for manual optimisation. Set the trainer's "
                "accumulate_grad_batches."
            )
        self._new_run(trainer, pl_module)
        self._methods.wrap(pl_module, "training_step", functools.partial(self._run_step, trainer))
        self._evaluation = EvaluationSteps(connection, self._keys)
        for name in ("validation_step", "test_step"):
            if overrides(trainer, pl_module, name):
                self._methods.wrap(pl_module, name, functools.partial(self._run_step, trainer))

    def _new_run(self, trainer: Trainer, pl_module: LightningModule) -> None:
        arguments = (trainer, connection_of(self.aux), self._keys)
        is_automatic = pl_module.automatic_optimization
        self._training = (
            AutomaticSteps(*arguments) if is_automatic else ManualSteps(*arguments, *self._counts)
        )

    def _run_step(
        self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a step with the terms. One that another step calls is just a part of that."""
        steps: Any = self._training if trainer.training else self._evaluation
        if self._is_in_step or not (
            trainer.training or trainer.evaluating or trainer.sanity_checking
        ):
            return step(*args, **kwargs)
        self._is_in_step = True
        try:
            return steps.run(step, *args, **kwargs)
        finally:
            self._is_in_step = False

    def disconnect(self) -> None:
        self._methods.restore()
        self._training = self._evaluation = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.disconnect()
        if stage == "fit" and workers.is_worker(trainer) and isinstance(self._model, str):
            try:
                pickled = pickle.dumps(self.aux)
            except (pickle.PicklingError, AttributeError, TypeError):
                pickled = None
            self._from_worker.set(_FromWorker(self.aux.state_dict(), pickled))
            self._from_worker.hand_over(trainer)

    def on_exception(self, *_: object, **__: object) -> None:
        self.disconnect()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        for optimizer in trainer.optimizers:
            own = [each for each in schedulers if each.optimizer is optimizer]
            learning_rates.split_groups(optimizer, own, connection_of(self.aux).evaluator)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training is not None:
            connection = connection_of(self.aux)
            refuse_heads_left_out(connection.terms, trainer.optimizers)
            # `global_step` counts the steps of all optimisers.
            begin_run(connection.step, trainer.global_step // max(len(trainer.optimizers), 1))
            self._new_run(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if self._training is not None:
            self._training.before_optimizer(optimizer)

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if self._training is not None:
            self._training.after_batch()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.loader = dataloader_idx

    on_test_batch_start = on_validation_batch_start

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluation is not None:
            self._evaluation.log(pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluation is not None:
            self._evaluation.log(pl_module, "test")

    def state_dict(self) -> dict[str, Any]:
        """The terms' state, unless heads or other state put it in the module's `state_dict()`."""
        connection = connection_of(self.aux)
        return {} if connection.step.has_state() else connection.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.aux.load_state_dict(state_dict)


def add_aux_losses(
    trainer: Trainer,
    model: nn.Module,
    terms: Mapping[str, Any] | None,
    teacher: Any = None,
    **options: Any,
) -> Attachment:
    """Attach `terms` to `model` at once, and give `trainer` an `AuxLossesCallback` for them.

    The other arguments are that callback's. The result is that of `am.attach`.
    """
    LightningEngine(trainer).check(package_of(trainer).strategies)
    callbacks, is_running = vars(trainer)["callbacks"], trainer.state.status == "running"
    for earlier in callbacks if is_running else []:
        if isinstance(earlier, AuxLossesCallback) and earlier.is_for(model):
            return earlier.aux  # `setup` is called again for each stage.
    callback = AuxLossesCallback(terms, model, teacher, **options)
    if others := sum(isinstance(each, AuxLossesCallback) for each in callbacks):
        callback.label = str(others)
    aux = callback.attach(model)
    # It comes first, so that a checkpoint sees the state and the logs of the step that has ended.
    callbacks.insert(0, callback)
    connection_of(aux).on_removal += [
        lambda: vars(trainer)["callbacks"].remove(callback),
        callback.disconnect,
    ]
    if is_running:  # A module's own `setup` comes after the callbacks'.
        callback.connect_before_run(trainer)
    return aux
