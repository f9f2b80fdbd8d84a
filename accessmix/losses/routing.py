"""Losses on the logits `[..., experts]` of a mixture-of-experts router.

Many routers flatten their input to `[batch * tokens, experts]`. A mask `[batch, tokens]` fits that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_flag
from accessmix.losses.maths import (
    Loss,
    read_mask,
    rows,
    token_count,
    token_mean,
    tokens,
    warn_of_constant,
)


def _router_mask(loss: object, logits: Tensor, mask: Tensor | None) -> Tensor | None:
    if isinstance(mask, Tensor) and mask.dim() == 2 == logits.dim():
        mask = mask.reshape(-1) if mask.numel() == len(logits) else mask
    return read_mask(loss, logits, mask)


class Routing(NamedTuple):
    """What a router did with some tokens. Each tensor has one number for each expert."""

    assignments: Tensor
    """How many tokens went to the expert."""
    probabilities: Tensor
    """The mean over the tokens."""

    def balance(self, assignments: Tensor) -> Tensor:
        """The loss, if `assignments` are those of the batch that is to be balanced."""
        fractions = assignments / assignments.sum().clamp(min=1)
        return len(assignments) * (fractions * self.probabilities).sum()


class LoadBalance(Loss):
    """`experts * sum over e of f_e * P_e`, which is 1.0 for even routing.

    `f_e` is the fraction of all `top_k * tokens` assignments that go to expert `e`, so the
    fractions sum to 1; it has no gradient. `P_e` is the expert's softmax probability, averaged over
    the tokens. Fedus et al. 2022, "Switch Transformers", arXiv:2101.03961. Hugging Face's fractions
    sum to `top_k`, so its loss is `top_k` times this one.

    With `sync`, `f_e` is that of all ranks in `group`, and the mean of the ranks' values is the
    loss of their joined batch. In a term, `f_e` also counts the step's earlier micro-batches.
    """

    # A loss from an earlier release's pickle has neither attribute.
    sync = False
    group: dist.ProcessGroup | None = None

    def __init__(
        self, top_k: int, sync: bool = False, group: dist.ProcessGroup | None = None
    ) -> None:
        self.top_k = check_count(top_k, "top_k", least=1)
        if isinstance(group, (str, int)):
            raise AccessError(f"group must be a process group or null, not {group!r}.")
        if check_flag(sync, "sync"):
            self.sync, self.group = sync, group
        elif group is not None:
            raise AccessError("group names the ranks to balance over, so it needs sync=True.")

    def __call__(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        routing = self.routing(logits, mask)
        if not self.sync:
            return routing.balance(routing.assignments)
        everywhere, share = self.on_all_ranks(routing.assignments)
        return routing.balance(everywhere) * share

    def routing(self, logits: Tensor, mask: Tensor | None = None) -> Routing:
        experts = logits.shape[-1]
        if self.top_k > experts:
            raise AccessError(
                f"top_k is {self.top_k}, but the logits' last dimension has {experts} experts."
            )
        if self.top_k == experts:
            warn_of_constant(self, "top_k sends every token to all experts. Lower top_k.")
        mask = _router_mask(self, logits, mask)
        logits = tokens(logits, mask)
        chosen = torch.zeros_like(logits).scatter(-1, logits.topk(self.top_k).indices, 1.0)
        count = token_count(logits[..., 0], mask)
        probabilities = rows(tokens(logits.softmax(-1), mask)).sum(0) / count
        return Routing(rows(tokens(chosen, mask)).sum(0), probabilities)

    def on_all_ranks(self, assignments: Tensor) -> tuple[Tensor, Tensor | float]:
        """Their sum, and this rank's number of tokens as a multiple of the ranks' mean."""
        if not (dist.is_available() and dist.is_initialized()):
            return assignments, 1.0
        everywhere = assignments.clone()
        dist.all_reduce(everywhere, group=self.group)
        ranks = dist.get_world_size(self.group)
        return everywhere, ranks * assignments.sum() / everywhere.sum().clamp(min=1)


class RouterZ(Loss):
    """`logsumexp(logits)^2`, averaged over the tokens.

    Zoph et al. 2022, "ST-MoE: Designing Stable and Transferable Sparse Expert Models",
    arXiv:2202.08906.
    """

    def __call__(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = _router_mask(self, logits, mask)
        return token_mean(tokens(logits, mask).logsumexp(-1).square(), mask)
