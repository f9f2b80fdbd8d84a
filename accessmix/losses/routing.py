"""Losses on the logits `[..., experts]` of a mixture-of-experts router.

Many routers flatten their input to `[batch * tokens, experts]`. A mask `[batch, tokens]` fits that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_flag
from accessmix.losses.maths import Loss, read_mask, rows, token_count, tokens, warn_of_constant
from accessmix.losses.token_loss import ReadyTokenLoss


def _router_mask(loss: object, logits: Tensor, mask: Tensor | None) -> Tensor | None:
    if isinstance(mask, Tensor) and mask.dim() == 2 == logits.dim():
        mask = mask.reshape(-1) if mask.numel() == len(logits) else mask
    return read_mask(loss, logits, mask)


class Routing(NamedTuple):
    """What a router did with some tokens. Each tensor has one number for each expert."""

    assignments: Tensor
    """How many tokens went to the expert."""
    probabilities: Tensor
    """The expert's mean probability over the tokens."""

    @staticmethod
    def of(chosen: Tensor, probabilities: Tensor, real: Tensor | None) -> Routing:
        """The routing from two `[..., experts]`. `chosen` is 1 where a token went to an expert."""
        count = token_count(probabilities[..., 0], real)
        assignments = rows(tokens(chosen, real)).sum(0)
        return Routing(assignments, rows(tokens(probabilities, real)).sum(0) / count)

    def balance(self, assignments: Tensor) -> Tensor:
        """The loss, if `assignments` are those of the batch that is to be balanced."""
        fractions = assignments / assignments.sum().clamp(min=1)
        return len(assignments) * (fractions * self.probabilities).sum()


class LoadBalance(Loss):
    """`experts * sum over e of f_e * P_e`, which is 1.0 for even routing.

    `f_e` is the fraction of all assignments that go to expert `e`, so the fractions sum to 1; it
    has no gradient. `P_e` is the expert's probability, averaged over the tokens. Fedus et al. 2022,
    "Switch Transformers", arXiv:2101.03961.

    In a term, the assignments are those that the model made, and the probabilities follow the
    router's own scoring. Where the choice can't be read, and in a plain call, each token goes to
    its `top_k` largest logits.

    With `sync`, `f_e` is that of all ranks in `group`, and the mean of the ranks' values is the
    loss of their joined batch. In a term, `f_e` also counts the step's earlier micro-batches.
    """

    sync = False
    group: dist.ProcessGroup | None = None

    def __init__(
        self, top_k: int | None = None, sync: bool = False, group: dist.ProcessGroup | None = None
    ) -> None:
        self.top_k = None if top_k is None else check_count(top_k, "top_k", least=1)
        if isinstance(group, (str, int)):
            raise AccessError(f"group must be a process group or null, not {group!r}.")
        if check_flag(sync, "sync"):
            self.sync, self.group = sync, group
        elif group is not None:
            raise AccessError("group names the ranks to balance over, so it needs sync=True.")

    def __call__(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        real = _router_mask(self, logits, mask)
        logits = tokens(logits, real)
        routing = Routing.of(self.largest(logits), logits.softmax(-1), real)
        if not self.sync:
            return routing.balance(routing.assignments)
        everywhere, share = self.on_all_ranks(routing.assignments)
        return routing.balance(everywhere) * share

    def largest(self, logits: Tensor) -> Tensor:
        """A mask that is 1 at each token's `top_k` largest logits, and 0 elsewhere."""
        experts = logits.shape[-1]
        if self.top_k is None:
            raise AccessError(
                "LoadBalance can't see which experts were chosen. Select the router's own logits "
                "with no head, or set top_k to the number of experts that a token goes to."
            )
        if self.top_k > experts:
            raise AccessError(
                f"top_k is {self.top_k}, but the logits' last dimension has {experts} experts."
            )
        if self.top_k == experts:
            warn_of_constant(self, "top_k sends every token to all experts. Lower top_k.")
        return torch.zeros_like(logits).scatter(-1, logits.topk(self.top_k).indices, 1.0)

    def on_all_ranks(self, assignments: Tensor) -> tuple[Tensor, Tensor | float]:
        """The ranks' summed assignments, and this rank's tokens as a multiple of their mean."""
        if not (dist.is_available() and dist.is_initialized()):
            return assignments, 1.0
        everywhere = assignments.clone()
        dist.all_reduce(everywhere, group=self.group)
        ranks = dist.get_world_size(self.group)
        return everywhere, ranks * assignments.sum() / everywhere.sum().clamp(min=1)


class RouterZ(ReadyTokenLoss):
    """`logsumexp(logits)^2`, averaged over the tokens.

    Zoph et al. 2022, "ST-MoE: Designing Stable and Transferable Sparse Expert Models",
    arXiv:2202.08906.
    """

    needs_dim = False  # A router's experts always come last.

    def read_mask(self, tensor: Tensor, mask: Tensor | None) -> Tensor | None:
        return _router_mask(self, tensor, mask)

    def per_token(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1).square()
