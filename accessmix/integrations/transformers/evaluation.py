"""The terms in a trainer's evaluation: reported beside `eval_loss`, and never added to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accessmix.integrations.trainers import WrappedMethods, terms_for_evaluation
from accessmix.integrations.transformers.columns import Columns
from accessmix.training.attach import Attachment
from accessmix.training.running_means import RunningMeans

Method = Callable[..., Any]


class Evaluation:
    def __init__(
        self, trainer: Any, aux: Attachment, methods: WrappedMethods, columns: Columns
    ) -> None:
        self._trainer, self._aux, self._columns = trainer, aux, columns
        self._means = RunningMeans(aux._evaluator)
        methods.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        methods.wrap(trainer, "prediction_step", self._prediction_step)

    def _evaluation_loop(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        prefix = {**arguments, **kwargs}.get("metric_key_prefix", "eval")
        self._means = RunningMeans(self._aux._evaluator)
        output = method(*args, **kwargs)
        output.metrics.update({f"{prefix}_{key}": mean for key, mean in self._means.take().items()})
        return output

    def _prediction_step(
        self, method: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(inputs, Mapping):
            return method(model, inputs, *args, **kwargs)
        given = dict(self._columns.for_terms(self._trainer._prepare_input(inputs)))
        names, inputs = terms_for_evaluation(self._aux, given), self._columns.for_model(inputs)
        if not names:
            return method(model, inputs, *args, **kwargs)
        has_gradients = torch.is_grad_enabled()
        with torch.no_grad(), self._aux._collect(names, given) as losses:
            with torch.set_grad_enabled(has_gradients):
                result = method(model, inputs, *args, **kwargs)
        if losses._has_passes():
            self._means.add_parts(losses.parts, losses._sizes(), self._part_that_is_real())
        return result

    def _part_that_is_real(self) -> float:
        """Accelerate fills the ranks' last batches up with examples that have been seen."""
        accelerator, size = self._trainer.accelerator, self._trainer.args.eval_batch_size
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return 1.0
        return float(min(max(state.remainder - accelerator.process_index * size, 0), size) / size)
