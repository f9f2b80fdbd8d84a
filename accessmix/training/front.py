"""`Front`: the methods that every way of using terms offers to a training loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accessmix.errors import AccessError, misspelt, nearest
from accessmix.training.step import learning_rates
from accessmix.training.step.gradients import GradientStats, TermGradients
from accessmix.training.step.step import Step
from accessmix.training.terms.term import Batch


class Front:
    _step: Step

    @property
    def teacher(self) -> nn.Module | dict[str, nn.Module] | None:
        return self._step.evaluator.teachers.models()

    @property
    def main_weight(self) -> float | torch.Tensor:
        return self._step.main_weight

    def begin_step(self, batches: Iterable[Batch], group: dist.ProcessGroup | None = None) -> None:
        """Announce the micro-batches of the coming optimiser step, on all ranks of `group`.

        Each is a dict, and they come in the order in which they will run. The mean of the
        micro-batches' losses is then the loss of all of them as one batch.
        """
        listed = [] if isinstance(batches, Mapping) else list(batches)
        if not listed or not all(isinstance(batch, Mapping) for batch in listed):
            raise AccessError(
                "begin_step takes a list with a dict for each micro-batch, such as "
                "[{'target': y1}, {'target': y2}]."
            )
        self._step.begin(listed, self._step.replicas if group is None else group)

    def give(self, /, **inputs: Any) -> None:
        """Hand the terms inputs that the step has computed, such as mixed labels.

        They take the place of the batch's keys, for the model's coming pass.
        """
        # A key that no term reads is allowed, as a config may have turned its term off.
        read = self._step.evaluator.given_keys()
        for key in [each for each in inputs if each not in read]:
            if meant := misspelt(key, [each for each in read if each not in inputs]):
                raise AccessError(
                    f"give was handed {key!r}, which no term reads. Is that {meant!r}?"
                )
        self._step.given = {**self._step.given, **inputs}

    def after_optimizer_step(self) -> None:
        """End a step by hand. Once it has been called, the optimiser no longer ends any."""
        self._step.end_by_hand()

    def set_step(self, step: int) -> None:
        """Set the number of optimiser steps that the schedules see."""
        self._step.set_count(step)

    def gradient_stats(self) -> dict[str, GradientStats]:
        """Each measured term's gradient beside the rest, in this rank's last backward."""
        return self._gradients().stats()

    def _gradients(self) -> TermGradients:
        if self._step.gradients is None:
            raise AccessError("No gradients are measured. Pass measure_gradients=True.")
        return self._step.gradients

    def param_groups(self) -> list[dict[str, Any]]:
        """The trainable parameters of the model and the heads, for an optimiser, by their `lr`."""
        return learning_rates.param_groups(self._step.evaluator)

    def set_weight(self, name: str, weight: float | Sequence[float]) -> None:
        """Set a term's weight. A new number compiles no new graph."""
        names = self._step.evaluator.all_names()
        if name not in names:
            raise AccessError(f"There is no term {name!r}.{nearest(str(name), names)}")
        bound = self._step.evaluator.term(name)
        if bound.term.gradient_share is not None:
            raise AccessError(f"The term {name!r} has a gradient_share, which sets its weight.")
        bound.change("weight", weight.tolist() if isinstance(weight, torch.Tensor) else weight)
