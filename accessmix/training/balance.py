"""`LoadBalance(sync=True)` in a term: each router's assignments over the step's micro-batches."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from accessmix.core.compat.operators import lasting_copy
from accessmix.losses import LoadBalance


def is_synced(loss: object) -> bool:
    return isinstance(loss, LoadBalance) and loss.sync


class Assignments:
    """The evaluator runs outside the model's checkpoints, so no recomputed pass is counted here."""

    def __init__(self) -> None:
        self._so_far: dict[str, Tensor] = {}

    def clear(self) -> None:
        self._so_far = {}

    def loss_at(self, loss: LoadBalance, key: str, is_weighted: bool) -> Callable[..., Tensor]:
        """`key` names a term's site. If it `is_weighted`, the evaluator weighs the ranks itself."""

        def balance(logits: Tensor, mask: Tensor | None = None) -> Tensor:
            routing = loss.routing(logits, mask)
            # Ranks may evaluate different numbers of batches, so none can wait for another.
            if not torch.is_grad_enabled():
                return routing.balance(routing.assignments)
            assignments, share = loss.on_all_ranks(routing.assignments)
            assignments = assignments + self._so_far.get(key, torch.zeros_like(assignments))
            # A CUDA graph's next run would overwrite one of its outputs.
            self._so_far[key] = lasting_copy(assignments)
            return routing.balance(assignments) * (1.0 if is_weighted else share)

        return balance
