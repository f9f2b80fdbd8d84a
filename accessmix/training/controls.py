"""`Controls`: the methods that every front on an evaluator offers to a training loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from accessmix.errors import AccessError, nearest
from accessmix.training import ranks
from accessmix.training.evaluator import Evaluator
from accessmix.training.shares import Gradients, GradientStats
from accessmix.training.term import Given


class Controls:
    _evaluator: Evaluator

    def begin_step(self, batches: Iterable[Given], group: dist.ProcessGroup | None = None) -> None:
        """Count the micro-batches of the coming optimiser step, on all ranks of `group`.

        Each is a dict, and they come in the order in which they will run. The mean of the
        micro-batches' losses is then the loss of all of them as one batch.
        """
        self._begin_step(batches, group)

    def _begin_step(self, batches: Iterable[Given], group: ranks.Group) -> None:
        listed = [] if isinstance(batches, Mapping) else list(batches)
        if not listed or not all(isinstance(batch, Mapping) for batch in listed):
            raise AccessError(
                "begin_step takes a list with a dict for each micro-batch, such as "
                "[{'target': y1}, {'target': y2}]."
            )
        self._evaluator.begin_step(listed, group)

    def gradient_stats(self) -> dict[str, GradientStats]:
        """For each measured term, its gradient beside the rest, in this rank's last backward."""
        return self._gradients().stats()

    def _gradients(self) -> Gradients:
        if self._evaluator.gradients is None:
            raise AccessError("No gradients are measured. Pass measure_gradients=True.")
        return self._evaluator.gradients

    def set_weight(self, name: str, weight: float | Sequence[float]) -> None:
        """Set a term's weight. A new number compiles no new graph, and isn't saved."""
        names = self._evaluator.all_names()
        if name not in names:
            raise AccessError(f"There is no term {name!r}.{nearest(str(name), names)}")
        bound = self._evaluator.term(name)
        if bound.term.gradient_share is not None:
            raise AccessError(f"The term {name!r} has a gradient_share, which sets its weight.")
        bound.change("weight", weight.tolist() if isinstance(weight, torch.Tensor) else weight)
        if not isinstance(bound.weight, tuple):
            bound.weight_as_tensor = torch.tensor(bound.weight, device="cpu")
