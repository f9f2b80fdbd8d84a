"""The terms in a trainer's training steps, in its evaluation and in its logs.

Whether `training_step` divides the loss by the number of micro-batches depends on the trainer, the
model and the version. So the terms don't join the loss that `compute_loss` returns, but the
one that reaches `accelerator.backward`, where the micro-batches' losses are summed. Only an engine
may still divide them there.

In evaluation they are reported beside `eval_loss`, and never added to it.
"""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accessmix.core.scope import paused
from accessmix.errors import AccessError
from accessmix.integrations.trainers import WrappedMethods, begin_run
from accessmix.integrations.transformers.columns import Columns
from accessmix.training.attached.connection import Connection
from accessmix.training.attached.passes import Collection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.step.logs import RunningMeans
from accessmix.training.step.optimisers import refuse_heads_left_out

Method = Callable[..., Any]
_MAIN = "main_loss"


class _MicroBatch:
    """What has happened so far in one call of `training_step`."""

    def __init__(self) -> None:
        self.blocks: list[Collection] = []
        self.added: Tensor | None = None
        """How much the terms have changed the loss by."""


class TrainingSteps:
    def __init__(
        self, trainer: Any, connection: Connection, methods: WrappedMethods, columns: Columns
    ) -> None:
        self._trainer, self._connection, self._columns = trainer, connection, columns
        self._means = RunningMeans(connection.step)
        self._engine = TrainerEngine(trainer)
        self._micro_batch: _MicroBatch | None = None
        self._announced = self._trained = 0
        self.callback = _callback(self)
        methods.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        methods.wrap(trainer, "training_step", self._training_step)
        methods.wrap(trainer, "compute_loss", self._compute_loss)
        methods.wrap(trainer, "log", self._log)

    def _unserved(self, cause: str) -> AccessError:
        return AccessError(
            f"add_aux_losses can't serve this {type(self._trainer).__name__}: {cause}. Use "
            "am.attach, and add losses.total to your loss yourself."
        )

    def on_train_begin(self) -> None:
        if not self._engine.owns_optimizer:
            refuse_heads_left_out(self._connection.terms, [self._trainer.optimizer])
        begin_run(self._connection.step, self._trainer.state.global_step)
        self._means = RunningMeans(self._connection.step)
        self._announced = self._trained = 0

    def _get_batch_samples(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        batches = result[0]
        if not all(isinstance(batch, Mapping) for batch in batches):
            raise self._unserved("it makes its batches during the step, so they can't be counted")
        self._announced, self._trained = len(batches), 0
        if batches:
            self._connection.step.begin([self._columns.for_terms(each) for each in batches], None)
        return result

    def _training_step(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        micro_batch = self._micro_batch = _MicroBatch()
        methods = WrappedMethods()
        methods.wrap(self._trainer.accelerator, "backward", self._backward)
        try:
            loss = method(*args, **kwargs)
        finally:
            methods.restore()
            self._micro_batch = None
        if micro_batch.added is None:
            raise self._unserved("its training_step ended without accelerator.backward")
        self._trained += 1
        return loss + micro_batch.added.to(loss.device)

    def _compute_loss(
        self, method: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._micro_batch is None:
            return method(model, inputs, *args, **kwargs)
        # The trainer may replace a key of its batch, or take one out, before it calls the model.
        own = self._columns.for_model(inputs)
        given = ChainMap(own, self._columns.for_terms(inputs))  # type: ignore[arg-type]
        with self._connection.collect(
            given, self._connection.step.names(True), self._means
        ) as losses:
            result = method(model, own, *args, **kwargs)
        if losses.has_passes():
            self._micro_batch.blocks.append(losses)
        return result

    def _backward(self, method: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        micro_batch = self._micro_batch
        assert micro_batch is not None
        if len(micro_batch.blocks) > 1 or micro_batch.added is not None:
            raise self._unserved("its training_step computes or backpropagates several losses")
        if not micro_batch.blocks:
            raise self._unserved(
                "its training step would end without the terms, as no compute_loss called the "
                "model with gradients"
            )
        losses, count = micro_batch.blocks.pop(), max(self._announced, 1)
        divisor = self._engine.divisor_in_backward(kwargs)
        total, weight = losses.total.to(loss.device), losses.main_weight
        combined = weight * loss + total / (count / divisor)
        micro_batch.added = (combined - loss).detach()
        self._means.add_rows(losses.rows(), 1 / count)
        self._means.add(_MAIN, loss.detach() * (count / divisor), 1 / count)
        return method(combined, *args, **kwargs)

    def on_pre_optimizer_step(self) -> None:
        if not self._trained or self._trained != self._announced:
            raise self._unserved(
                f"{self._trained} micro-batches had the terms, of the {self._announced} that "
                "get_batch_samples gave"
            )
        self._connection.step.check()

    def on_optimizer_step(self) -> None:
        self._connection.step.end_if_open()
        self._means.add_step()

    def _log(self, method: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        # A user's own call of `log`, perhaps on one rank alone, has no learning rate.
        if "loss" in logs and "learning_rate" in logs:
            logs.update(self._means.take())
        return method(logs, *args, **kwargs)


def _callback(steps: TrainingSteps) -> object:
    from transformers import TrainerCallback

    class AuxLossesCallback(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            steps.on_train_begin()

        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            steps.on_pre_optimizer_step()

        def on_optimizer_step(self, *_: object, **__: object) -> None:
            steps.on_optimizer_step()

    return AuxLossesCallback()


def _paused(method: Method, *args: Any, **kwargs: Any) -> Any:
    with paused():
        return method(*args, **kwargs)


class Evaluation:
    def __init__(
        self, trainer: Any, connection: Connection, methods: WrappedMethods, columns: Columns
    ) -> None:
        self._trainer, self._connection, self._columns = trainer, connection, columns
        self._means = RunningMeans(connection.step)
        methods.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        methods.wrap(trainer, "prediction_step", self._prediction_step)

    def _evaluation_loop(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        prefix = {**arguments, **kwargs}.get("metric_key_prefix", "eval")
        self._means = RunningMeans(self._connection.step)
        output = method(*args, **kwargs)
        output.metrics.update({f"{prefix}_{key}": mean for key, mean in self._means.take().items()})
        return output

    def _prediction_step(
        self, method: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(inputs, Mapping):
            return method(model, inputs, *args, **kwargs)
        given = self._columns.for_terms(self._trainer._prepare_input(inputs))
        names, inputs = (
            self._connection.names_for_evaluation(given),
            self._columns.for_model(inputs),
        )
        if not names:
            return method(model, inputs, *args, **kwargs)
        has_gradients, methods = torch.is_grad_enabled(), WrappedMethods()
        if hasattr(self._trainer.model, "generate"):  # The pass that counts comes after it.
            methods.wrap(self._trainer.model, "generate", _paused)
        try:
            with torch.no_grad(), self._connection.collect(given, names, self._means) as losses:
                with torch.set_grad_enabled(has_gradients):
                    result = method(model, inputs, *args, **kwargs)
        finally:
            methods.restore()
        if losses.has_passes():
            self._means.add_rows(losses.rows(), self._part_that_is_real())
        return result

    def _part_that_is_real(self) -> float:
        """The part of this batch that is new, as Accelerate fills the last ones with repeats."""
        accelerator, size = self._trainer.accelerator, self._trainer.args.eval_batch_size
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return 1.0
        return float(min(max(state.remainder - accelerator.process_index * size, 0), size) / size)
