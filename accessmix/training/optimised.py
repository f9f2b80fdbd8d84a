"""A warning for attached heads that are in no optimiser, as when that was built before `attach`."""

from __future__ import annotations

import weakref

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from accessmix.core.compat import torch_private
from accessmix.errors import listed, warn

_MOST_STEPS = 16
"""If the model is in none of these steps, its optimiser trains a copy, as DeepSpeed's does."""


class OptimiserCheck:
    """Watches all optimisers from the first training pass until the model has taken a step.

    The heads may have an optimiser of their own, so the verdict waits for the pass after that step.
    """

    def __init__(self, model: nn.Module, terms: nn.Module) -> None:
        self._model, self._terms = model, terms
        self._unhook: weakref.finalize[[], OptimiserCheck] | None = None
        self._steps = 0
        self._model_has_stepped = False
        self._stepped_heads: set[str] = set()

    def before_pass(self) -> None:
        if self._unhook is None:
            if self._heads():
                self._hook()
        elif self._unhook.alive and (self._model_has_stepped or self._steps >= _MOST_STEPS):
            self.stop()
            left_out = [name for name in self._heads() if name not in self._stepped_heads]
            if left_out and self._model_has_stepped:
                warn(
                    "The model has taken a step, but no optimiser has the heads' "
                    f"{listed(left_out)}, so they don't learn. Attach and materialize before you "
                    "build the optimiser, or add aux.terms.parameters() to it."
                )

    def stop(self) -> None:
        if self._unhook is not None:
            self._unhook()

    def _heads(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._terms.named_parameters() if p.requires_grad}

    def _hook(self) -> None:
        reference = weakref.ref(self)  # Torch's list of hooks must not keep the model alive.

        @torch_private.no_graph_from_here
        def after_step(optimizer: Optimizer, *_: object) -> None:
            if not is_dynamo_compiling() and (check := reference()) is not None:
                check._note_step(optimizer)

        self._unhook = weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def _note_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if self._steps <= _MOST_STEPS:
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            heads = self._heads()
            self._stepped_heads |= {name for name, p in heads.items() if id(p) in stepped}
            stepped -= set(map(id, heads.values()))
            self._model_has_stepped |= any(id(p) in stepped for p in self._model.parameters())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_unhook": None}  # A copy makes a hook of its own.
