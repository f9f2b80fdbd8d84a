"""The terms in a trainer's training steps, and in its logs.

Whether `training_step` divides the loss by the number of micro-batches depends on the trainer, the
model and the version. So the terms don't join the loss that `compute_loss` returns, but the
one that reaches `accelerator.backward`, where the micro-batches' losses are summed. Only an engine
may still divide them there.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from accessmix.errors import AccessError
from accessmix.integrations.trainers import WrappedMethods, begin_run
from accessmix.integrations.transformers.columns import Columns
from accessmix.integrations.transformers.journal import Snapshot
from accessmix.integrations.transformers.rehearsals import (
    NeedsRehearsal,
    Rehearsals,
    with_own_tensors,
)
from accessmix.training.attached.connection import Connection
from accessmix.training.attached.passes import Collection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.step.logs import RunningMeans
from accessmix.training.step.optimisers import refuse_heads_left_out
from accessmix.training.teachers.arguments import Arguments

Method = Callable[..., Any]
_MAIN = "main_loss"
_SEVERAL_LOSSES = "its training_step computes or backpropagates several losses"
_NO_PASS = (
    "its training step would end without the terms, as no compute_loss called the model with "
    "gradients. A cached loss, which makes its passes during backward, has that effect"
)


class _MicroBatch:
    """What has happened so far in one call of `training_step`."""

    def __init__(self) -> None:
        self.blocks: list[Collection] = []
        self.added: Tensor | None = None
        """How much the terms have changed the loss by."""


class TrainingSteps:
    def __init__(
        self,
        trainer: Any,
        connection: Connection,
        methods: WrappedMethods,
        columns: Columns,
        rehearse: bool | None,
    ) -> None:
        self._trainer, self._connection, self._columns = trainer, connection, columns
        self._means = RunningMeans(connection.step)
        self._engine = TrainerEngine(trainer)
        self._micro_batch: _MicroBatch | None = None
        self._rehearsals = Rehearsals(trainer, connection, methods, columns, rehearse)
        self._rehearse_as_written = rehearse
        self._batches: list[Any] = []
        """The step's micro-batches, until it begins."""
        self._passes: list[int] = []
        """The number of passes in each of the step's micro-batches."""
        self._announced = self._trained = 0
        self.callback = _callback(self)
        methods.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        methods.wrap(trainer, "training_step", self._training_step)
        methods.wrap(trainer, "compute_loss", self._compute_loss)
        methods.wrap(trainer, "log", self._log)

    def _unserved(self, cause: str) -> AccessError:
        return AccessError(
            f"add_aux_losses can't serve this {type(self._trainer).__name__}: {cause}. In each "
            "micro-batch, one compute_loss has to call the model, and its loss has to go to "
            "accelerator.backward. Subclass the trainer so that it does."
        )

    def on_train_begin(self) -> None:
        if not self._engine.owns_optimizer:
            refuse_heads_left_out(self._connection.terms, [self._trainer.optimizer])
        begin_run(self._connection.step, self._trainer.state.global_step)
        self._means = RunningMeans(self._connection.step)
        self._announced = self._trained = 0

    def _get_batch_samples(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        batches = self._batches = list(result[0])
        self._announced, self._trained, self._passes = len(batches), 0, []
        self._rehearsals.look_at(batches)
        if batches and not self._rehearsals.are_needed:
            self._connection.step.begin([self._columns.for_terms(each) for each in batches], None)
        return result

    def _training_step(
        self, method: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def run(batch: Any) -> Any:
            return method(model, batch, *args, **kwargs)

        batches, self._batches = self._batches, []
        if batches and self._rehearsals.are_needed is None:
            start, fetched = Snapshot(self._trainer), with_own_tensors(inputs)
            try:
                with self._rehearsals.watching(model, fetched):
                    loss = self._train(run, inputs)
                self._rehearsals.are_needed = False
                return loss
            except NeedsRehearsal:
                start.restore()
                self._connection.step.with_given({})
                inputs = fetched
        if batches and self._rehearsals.are_needed:
            self._rehearse(method, Arguments((model, *args), kwargs), [inputs, *batches[1:]])
        return self._train(run, inputs)

    def _rehearse(self, method: Method, arguments: Arguments, batches: list[Any]) -> None:
        found = self._rehearsals.of_step(method, arguments, batches)
        if any(len(losses) > 1 for losses in found):
            raise self._unserved(_SEVERAL_LOSSES)
        if not all(losses and losses[0] for losses in found):
            raise self._unserved(_NO_PASS)
        self._passes = [len(passes) for (passes,) in found]
        coming = [each for (passes,) in found for each in passes]
        self._connection.step.begin([p.batch for p in coming], None, [p.call for p in coming])

    def _train(self, run: Method, inputs: Any) -> Any:
        micro_batch = self._micro_batch = _MicroBatch()
        self._rehearsals.begin_micro_batch()
        methods = WrappedMethods()
        methods.wrap(self._trainer.accelerator, "backward", self._backward)
        try:
            loss = run(inputs)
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
        def run(batch: Any) -> Any:
            return method(model, batch, *args, **kwargs)

        if self._rehearsals.found is not None:
            return self._rehearsals.compute_loss(run, inputs)
        if self._micro_batch is None:
            return run(inputs)
        # The trainer may replace a key of its batch, or take one out, before it calls the model.
        own = self._columns.for_model(inputs)
        layers: Any = [own, self._columns.for_terms(inputs)] if isinstance(own, Mapping) else []
        given = ChainMap(*layers)
        with self._connection.collect(
            given, self._connection.step.names(True), self._means
        ) as losses:
            result = run(own)
        if losses.has_passes():
            self._micro_batch.blocks.append(losses)
        return result

    def _backward(self, method: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        micro_batch = self._micro_batch
        assert micro_batch is not None
        if len(micro_batch.blocks) > 1 or micro_batch.added is not None:
            raise self._unserved(_SEVERAL_LOSSES)
        if not micro_batch.blocks:
            raise self._unserved(_NO_PASS)
        losses, count = micro_batch.blocks.pop(), max(self._announced, 1)
        divisor = self._engine.divisor_in_backward(kwargs)
        total, weight = losses.total.to(loss.device), losses.main_weight
        share = self._share(losses.number_of_passes())
        combined = weight * loss + total * (share * divisor)
        micro_batch.added = (combined - loss).detach()
        self._means.add_rows(losses.rows(), share)
        self._means.add(_MAIN, loss.detach() * (count / divisor), 1 / count)
        return method(combined, *args, **kwargs)

    def _share(self, passes: int) -> float:
        """The part of the step that this micro-batch is."""
        self._passes = self._passes or [passes] * max(self._announced, 1)
        totals, written = self._connection.step.totals, self._rehearse_as_written
        is_unlike = written is None and totals is not None and totals.has_unlike_passes()
        if is_unlike or self._passes[min(self._trained, len(self._passes) - 1)] != passes:
            raise AccessError(
                f"This {type(self._trainer).__name__} makes passes that the step's tokens were not "
                "counted for. "
                + (
                    "Have it call the model in the same way without gradients as with them."
                    if written
                    else "Pass rehearse=True to add_aux_losses, so that all are counted first."
                )
            )
        return passes / sum(self._passes)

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
        if self._rehearsals.is_pretending:
            return None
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
