"""Losses on the logits `[..., experts]` of a mixture-of-experts router.

Many routers flatten their input to `[batch * tokens, experts]`. A mask `[batch, tokens]` fits that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_flag, check_number
from accessmix.losses.maths import (
    Loss,
    read_mask,
    rows,
    token_count,
    token_mean,
    tokens,
    warn_of_constant,
)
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


class RouterBias(LoadBalance):
    """Balances a router with no loss, by moving the bias that it adds when it chooses experts.

    After each step, an expert's bias falls by `rate` if it got more tokens than the mean, over all
    micro-batches and the ranks of `group`, and rises by `rate` if it got fewer. It works only in a
    term, whose value is 0. Wang et al. 2024, "Auxiliary-Loss-Free Load Balancing Strategy for
    Mixture-of-Experts", arXiv:2408.15664.
    """

    overload = math.nan
    """By what part of the mean load the busiest expert was above it in the last step, averaged over
    the routers. The paper calls it MaxVio."""

    def __init__(self, rate: float = 1e-3, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(None, True, group)
        self.rate = check_number(rate, "rate")

    def __repr__(self) -> str:
        return f"RouterBias(rate={self.rate})"

    def __call__(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        raise AccessError("RouterBias has no value of its own. Make it the loss of an am.Term.")

    def changes(self, loads: list[Tensor]) -> list[Tensor]:
        """The change of each router's bias, from its experts' loads in a step."""
        # A mean in float32 may miss an expert's equal count.
        loads = [each.cpu().double() for each in loads]
        excess = [float(each.max() / each.mean()) - 1 for each in loads if each.any()]
        self.overload = sum(excess) / len(excess) if excess else math.nan
        return [self.rate * (each.mean() - each).sign() for each in loads]


def sequence_numbers(
    positions: Sequence[int], documents: Tensor | None, real: Tensor | None
) -> Tensor:
    """For each token of the flattened `positions`, the number of its sequence."""
    if documents is None and len(positions) != 2:
        raise AccessError(
            f"SequenceBalance can't tell the sequences in the positions {list(positions)} apart. "
            "Give it logits [batch, tokens, experts], or in a term, give the model a mask."
        )
    if documents is None:
        documents = torch.zeros(*positions, device=None if real is None else real.device)
    is_first = documents.diff(prepend=documents[..., :1] - 1) != 0
    return is_first.flatten().cumsum(0) - 1


def sequence_lengths(numbers: Tensor, real: Tensor | None) -> Tensor:
    counts = torch.ones_like(numbers) if real is None else real.flatten().long()
    return torch.zeros_like(numbers).index_add(0, numbers, counts)


class SequenceBalance(LoadBalance):
    """`LoadBalance` within each sequence, averaged over the sequences.

    Packed documents are sequences of their own. DeepSeek-AI 2024, "DeepSeek-V3 Technical Report",
    arXiv:2412.19437, which counts the highest scores where a term counts the real choices.
    """

    def __init__(self, top_k: int | None = None) -> None:
        super().__init__(top_k)

    def __call__(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(mask, Tensor) and logits.dim() == 2 and mask.numel() == len(logits):
            logits = logits.unflatten(0, mask.shape)
        real = read_mask(self, logits, mask)
        logits = tokens(logits, real)
        return self.of_routing(self.largest(logits), logits.softmax(-1), real, None)

    def of_routing(
        self, chosen: Tensor, probabilities: Tensor, real: Tensor | None, documents: Tensor | None
    ) -> Tensor:
        numbers = sequence_numbers(chosen.shape[:-1], documents, real).to(chosen.device)
        lengths = sequence_lengths(numbers, real)
        load, scores = [
            torch.zeros_like(each).index_add(0, numbers, each)
            for each in (rows(tokens(chosen, real)), rows(tokens(probabilities, real)))
        ]
        fractions = load / load.sum(-1, keepdim=True).clamp(min=1)
        by_sequence = (fractions * scores).sum(-1) / lengths.clamp(min=1)
        return chosen.shape[-1] * token_mean(by_sequence, lengths > 0)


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
