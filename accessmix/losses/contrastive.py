"""Losses that push the examples of a batch apart."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from accessmix.errors import AccessError, check_count
from accessmix.gather import gather
from accessmix.losses.distillation import check_temperature
from accessmix.losses.maths import (
    Loss,
    mismatch,
    no_autocast,
    read_mask,
    tokens,
    unit_length,
    widen,
)
from accessmix.pickling import Pickled


class InfoNCE(Pickled, LazyModuleMixin, nn.Module):
    """Cross-entropy of finding each query's own key among others, by their cosine / `temperature`.

    Queries and keys are `[examples, features]`. Without a `queue`, the other keys are those of the
    batch on all ranks of `group`, as in SimCSE. With one, they are that many keys of earlier steps,
    from all ranks, and start as random directions. He et al. 2020, "Momentum Contrast for
    Unsupervised Visual Representation Learning", arXiv:1911.05722.
    """

    cls_to_become = None

    def __init__(
        self, temperature: float = 0.07, queue: int = 0, group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__()
        self.temperature, self.group = check_temperature(temperature), group
        self.size = check_count(queue, "queue")
        self.register_buffer("queue", nn.UninitializedBuffer() if self.size else None)
        self._new_keys: Tensor | None = None
        """This rank's keys of the step. DDP would overwrite a buffer with the first rank's."""

    queue: Any

    def initialize_parameters(self, queries: Tensor, keys: Tensor) -> None:
        if nn.parameter.is_lazy(self.queue):
            generator = torch.Generator().manual_seed(0)  # All ranks start with the same queue.
            start = torch.randn(self.size, keys.shape[-1], generator=generator, device="cpu")
            self.queue.materialize(start.shape, keys.device, torch.float32)
            self.queue.copy_(unit_length(start))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        if queries.dim() != 2 or queries.shape != keys.shape:
            need = "queries and keys [examples, features] of one shape"
            raise mismatch(
                self, need, queries, keys, "Pool in the head, as with heads.MeanOfTokens."
            )
        queries, keys = unit_length(widen(queries)), unit_length(widen(keys))
        with no_autocast(queries):
            if not self.size:
                # Ranks may evaluate different numbers of batches, so there none waits for another.
                if torch.is_grad_enabled():
                    queries, keys = [gather(each, group=self.group) for each in (queries, keys)]
                own = torch.arange(len(keys), device=keys.device)
                logits = queries @ keys.T / self.temperature
                return F.cross_entropy(logits, own, reduction="sum") / max(len(own), 1)
            if self.training and torch.is_grad_enabled():
                earlier = [] if self._new_keys is None else [self._new_keys]
                self._new_keys = torch.cat([*earlier, keys.detach()])[-self.size :]
            # A copy, as DDP writes into its buffers before each pass.
            others = queries @ self.queue.to(queries.dtype, copy=True).T
        logits = torch.cat([(queries * keys).sum(-1, keepdim=True), others], -1) / self.temperature
        return -logits.log_softmax(-1)[:, 0].sum() / max(len(logits), 1)

    @torch.no_grad()
    def after_optimizer_step(self) -> None:
        if not self.size or nn.parameter.is_lazy(self.queue):
            return
        own = self.queue[:0] if self._new_keys is None else self._new_keys
        keys, self._new_keys = gather(own.to(self.queue), group=self.group), None
        keys = keys[keys.isfinite().all(-1)]  # Those of a step that overflowed would stay for long.
        self.queue.copy_(torch.cat([self.queue, keys])[-self.size :])


class Dispersive(Loss):
    """`log mean exp(-d(i, j) / temperature)` over all pairs of examples, each with itself too.

    `d` is the mean squared difference of two examples' tensors, with zeros at any padding. Wang and
    He 2025, "Diffuse and Disperse: Image Generation with Representation Regularization",
    arXiv:2506.09027.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = check_temperature(temperature)

    def __call__(self, activations: Tensor, mask: Tensor | None = None) -> Tensor:
        if activations.dim() < 2:
            raise AccessError(f"Dispersive needs [examples, ...], not {list(activations.shape)}.")
        flat = tokens(activations, read_mask(self, activations, mask)).flatten(1)
        if not len(flat):
            return flat.sum()
        flat = (flat - flat.mean(0)) / math.sqrt(
            flat.shape[1]
        )  # Centred, the products keep digits.
        with no_autocast(flat):
            products = flat @ flat.T
        squares = products.diagonal()
        distances = squares[:, None] + squares - 2 * products
        return (-distances / self.temperature).logsumexp((0, 1)) - math.log(distances.numel())
