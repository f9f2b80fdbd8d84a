"""The terms of each kind of draft head, written for a given model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accessmix.drafts.modules import Eagle3Module, MedusaBlock, MtpModule
from accessmix.errors import AccessError, check_count, check_flag, check_number
from accessmix.losses import DeepSupervision, SoftTargets
from accessmix.metrics import accuracy
from accessmix.model.decoder import Decoder
from accessmix.training.terms.term import Schedule, Term, TermSet

Scheduled = Schedule | Mapping[str, Any] | None


def name_at(name: str, depth: int) -> str:
    return f"{name}_{depth}" if name[-1].isdigit() else f"{name}{depth}"


class _Drafts(TermSet):
    def __init__(
        self, depth: int, detach: bool | None, lr: float | None, schedule: Scheduled, accuracy: bool
    ) -> None:
        self.depth = check_count(depth, "depth", least=1)
        self.detach = None if detach is None else check_flag(detach, "detach")
        self.lr, self.schedule, self.accuracy = lr, schedule, check_flag(accuracy, "accuracy")

    def terms(self, name: str, model: nn.Module) -> dict[str, Term]:
        decoder = Decoder(model, type(self).__name__)
        detach = decoder.is_frozen() if self.detach is None else self.detach
        output = {"module": decoder.path_of(decoder.output_layer), "frozen": detach}
        common: dict[str, Any] = {
            "schedule": self.schedule,
            "metrics": {"accuracy": accuracy} if self.accuracy else None,
        }
        terms = {}
        for depth in range(1, self.depth + 1):
            own = self._term(name, depth, decoder, detach)
            own["head"].append(output)
            terms[name_at(name, depth)] = Term(**common, **own)
        return terms

    def _term(self, name: str, depth: int, decoder: Decoder, detach: bool) -> dict[str, Any]:
        """The arguments of one depth's term. The model's output layer is added to its head."""
        raise NotImplementedError


class MTP(_Drafts):
    """DeepSeek-V3's multi-token prediction, as the terms `<name>1`, `<name>2` and so on.

    Depth k joins the hidden state of depth k - 1 with the embedding of token t + k, runs a new
    decoder layer, and predicts the label at t + k + 1. DeepSeek-AI 2024, arXiv:2412.19437.

    Args:
        weight: The factor on the mean over the depths.
        detach: Train the new modules alone. By default, that is so if the model is frozen.
        accuracy: Log each depth's accuracy.
    """

    def __init__(
        self,
        depth: int = 1,
        weight: float = 0.3,
        *,
        detach: bool | None = None,
        lr: float | None = None,
        schedule: Scheduled = None,
        accuracy: bool = False,
    ) -> None:
        super().__init__(depth, detach, lr, schedule, accuracy)
        self.weight = check_number(weight, "weight")

    def _term(self, name: str, depth: int, decoder: Decoder, detach: bool) -> dict[str, Any]:
        token = {"site": decoder.path_of(decoder.embedding), "shift": depth, "detach": detach}
        before = {"term": name_at(name, depth - 1), "stage": 0}
        return {
            "sites": decoder.path_of(decoder.backbone) if depth == 1 else before,
            "detach": detach and depth == 1,
            "head": [{"module": MtpModule(), "inputs": [token]}],
            "loss": DeepSupervision(),
            "inputs": [{"given": "labels", "shift": depth + 1}],
            "weight": self.weight / self.depth,
            "lr": self.lr,
        }


class Medusa(_Drafts):
    """Medusa's heads, as the terms `<name>1`, `<name>2` and so on.

    Head k predicts the label at t + k + 1 from the last hidden state, through one residual layer
    and the model's output layer. Cai et al. 2024, arXiv:2401.10774.

    Args:
        weight: Head k has `weight * decay**k`. By default it is 1 with `detach`, and else 0.2.
        detach: Train the heads alone. By default, that is so if the model is frozen.
    """

    def __init__(
        self,
        depth: int = 3,
        weight: float | None = None,
        decay: float = 0.8,
        *,
        detach: bool | None = None,
        lr: float | None = None,
        schedule: Scheduled = None,
        accuracy: bool = True,
    ) -> None:
        super().__init__(depth, detach, lr, schedule, accuracy)
        self.weight = None if weight is None else check_number(weight, "weight")
        self.decay = check_number(decay, "decay")

    def _term(self, name: str, depth: int, decoder: Decoder, detach: bool) -> dict[str, Any]:
        weight = (1.0 if detach else 0.2) if self.weight is None else self.weight
        return {
            "sites": decoder.path_of(decoder.backbone),
            "detach": detach,
            "head": [MedusaBlock()],
            "loss": DeepSupervision(),
            "inputs": [{"given": "labels", "shift": depth + 1}],
            "weight": weight * self.decay**depth,
            "lr": self.lr,
        }


class Eagle3(_Drafts):
    """EAGLE-3's draft model, with one term for each unrolled step. It never changes the model.

    Step k at position t learns the model's own prediction at t + k. If the batch has labels, only
    the predictions of a label count. Li et al. 2025, arXiv:2503.01840.

    Args:
        weight: Step k has `weight * decay**(k - 1)`.
        layers: Which of the model's `hidden_states` it reads; i is the output of block i - 1. By
            default they are 2, n // 2 and n - 3 of n blocks, or with under 7 blocks, 1, the middle
            and n - 1.
    """

    def __init__(
        self,
        depth: int = 3,
        weight: float = 1.0,
        decay: float = 0.8,
        *,
        layers: Sequence[int] | None = None,
        lr: float | None = None,
        schedule: Scheduled = None,
        accuracy: bool = True,
    ) -> None:
        super().__init__(depth, True, lr, schedule, accuracy)
        self.weight, self.decay = check_number(weight, "weight"), check_number(decay, "decay")
        if not (layers is None or (isinstance(layers, Sequence) and layers)):
            raise AccessError(f"layers must be a list of numbers, not {layers!r}.")
        self.layers = layers and sorted({check_count(n, "layers", least=1) for n in layers})

    def _term(self, name: str, depth: int, decoder: Decoder, detach: bool) -> dict[str, Any]:
        step = functools.partial(torch.select, dim=2, index=depth - 1)
        own = {
            "loss": SoftTargets(),
            "inputs": [{"site": "", "detach": True, "shift": depth}],
            "mask": {"given": "labels", "optional": True, "shift": depth + 1},
            "weight": self.weight * self.decay ** (depth - 1),
        }
        if depth > 1:
            return own | {"sites": {"term": name_at(name, 1), "stage": 0}, "head": [step]}
        blocks = decoder.blocks()
        layers = list(self.layers or _default_layers(len(blocks)))
        if layers[-1] > len(blocks):
            raise AccessError(f"layers has {layers[-1]}, but the model has {len(blocks)} blocks.")
        paths = [decoder.path_of(blocks[number - 1]) for number in layers]
        tokens = {"site": decoder.path_of(decoder.embedding), "detach": True}
        return own | {
            "sites": {"site": paths, "reduction": "cat", "dim": -1},
            "detach": True,
            "head": [{"module": Eagle3Module(self.depth, layers), "inputs": [tokens]}, step],
            "lr": self.lr,
        }


def _default_layers(blocks: int) -> list[int]:
    if blocks >= 7:
        return [2, blocks // 2, blocks - 3]
    return sorted({1, (blocks + 1) // 2, blocks - 1} - {0})
