"""The terms in a trainer's evaluation. They are reported beside `eval_loss`, and never added."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accessmix.core.scope import paused
from accessmix.integrations.trainers import WrappedMethods
from accessmix.integrations.transformers import completions
from accessmix.integrations.transformers.columns import Columns
from accessmix.training.attached.connection import Connection
from accessmix.training.step.logs import RunningMeans

Method = Callable[..., Any]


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
        if isinstance(inputs, Mapping):
            return self._with_terms(method, model, inputs, *args, **kwargs)
        methods = WrappedMethods()  # Such a trainer makes its batch on the way to its loss.
        methods.wrap(self._trainer, "compute_loss", self._with_terms)
        try:
            return method(model, inputs, *args, **kwargs)
        finally:
            methods.restore()

    def _with_terms(
        self, method: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(inputs, Mapping):
            return method(model, inputs, *args, **kwargs)
        given = self._columns.for_terms(self._trainer._prepare_input(inputs))
        further = completions.KEYS_OF_CALL if completions.has_completions(given) else ()
        names = self._connection.names_for_evaluation(given, further)
        inputs = self._columns.for_model(inputs)
        if not names:
            try:
                return method(model, inputs, *args, **kwargs)
            finally:
                self._connection.step.with_given({})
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
