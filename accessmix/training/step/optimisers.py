"""Finds the heads, and the updates of the model, that no optimiser is seen to make."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accessmix.engines import sharding
from accessmix.engines.optimizer_steps import parameter_ids
from accessmix.errors import AccessError, listed


def refuse_heads_left_out(terms: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    known = parameter_ids(optimizers)
    trained = {n: p for n, p in terms.named_parameters() if p.requires_grad}
    if left_out := [name for name, parameter in trained.items() if id(parameter) not in known]:
        raise _in_no_optimiser(left_out)


def _in_no_optimiser(names: list[str]) -> AccessError:
    return AccessError(
        f"The heads' parameters {listed(names)} are in no optimiser that steps with the model's, "
        "so they would never learn. Attach and materialize before you build the optimiser, or add "
        "aux.terms.parameters() to it. If they are meant to stay as they are, freeze them."
    )


class HeadCheck:
    """Refuses a head that has a gradient at two steps of one optimiser, and has been in none.

    At the first of them, an optimiser of the head's own may be yet to come.
    """

    def __init__(self, terms: nn.Module) -> None:
        self._terms = terms
        self._held: set[int] = set()
        self._waiting: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()

    def check(self, optimizer: Optimizer, stepped: Iterable[Optimizer]) -> None:
        heads = {name: id(p) for name, p in self._terms.named_parameters() if p.grad is not None}
        if not self._held.issuperset(heads.values()):
            self._held |= parameter_ids(stepped)
        before = self._waiting.get(optimizer, [])
        now = self._waiting[optimizer] = [name for name in heads if heads[name] not in self._held]
        if left_out := [name for name in now if name in before]:
            raise _in_no_optimiser(left_out)


class UpdateCheck:
    """Refuses a run whose weights change while no optimiser is seen to step.

    One change is allowed, and so is one that is taken back, as sharpness-aware training makes both.
    """

    def __init__(self) -> None:
        self._samples: list[Tensor] = []

    def check(self, modules: list[nn.Module]) -> None:
        trained = [p for module in modules for p in module.parameters() if p.requires_grad]
        trained = [p for p in trained if not (nn.parameter.is_lazy(p) or p.is_meta)]
        spread = trained[:: max(len(trained) // 8, 1)]
        ends = [sharding.local(p).flatten()[-64:].float() for p in spread]
        sample = torch.cat([each.to(ends[0].device) for each in ends]) if ends else torch.zeros(0)
        if not self._samples or (sample.shape, sample.device) != (
            self._samples[0].shape,
            self._samples[0].device,
        ):
            self._samples = [sample]
            return
        first, last = self._samples[0], self._samples[-1]
        from_first, from_last = torch.stack([sample.dist(first), sample.dist(last)]).tolist()
        if from_first <= 0.1 * from_last:
            self._samples = [sample]
        elif from_last > 0 and len(self._samples) == 1:
            self._samples.append(sample)
        elif from_last > 0:
            self._samples = []
            raise AccessError(
                "The model's weights change, but no torch optimiser that holds them has stepped, "
                "so schedules, moving averages and shares stand still. Call "
                "after_optimizer_step() on the terms after each update."
            )
