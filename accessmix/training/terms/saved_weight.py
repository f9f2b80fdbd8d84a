"""`SavedWeight`: a weight that was set after its term was written, as an entry of a checkpoint."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from accessmix.core.compat import torch_private

Weight = float | tuple[float, ...]


def as_tuple(weight: Weight) -> tuple[float, ...]:
    return weight if isinstance(weight, tuple) else (weight,)


class SavedWeight:
    """Its first number is 0 for no weight, -1 for a single one, or else the length of a list.

    Its size is fixed, because a distributed checkpoint is loaded into the tensors of a new model.
    """

    def __init__(self, bound: Any, most_sites: int) -> None:
        self._bound = weakref.ref(bound)
        with torch.inference_mode(False):
            self._value = torch.zeros(1 + most_sites, dtype=torch.float32, device="cpu")
        self._seen_version = torch_private.version(self._value)

    def note(self, weight: Weight | None) -> None:
        numbers = (
            [0]
            if weight is None
            else [len(weight), *weight]
            if isinstance(weight, tuple)
            else [-1, weight]
        )
        numbers += [0] * (len(self._value) - len(numbers))
        self._value.resize_(len(numbers)).copy_(torch.tensor(numbers, dtype=torch.float32))
        self._seen_version = torch_private.version(self._value)
        self._bound().use_weight(weight)  # type: ignore[union-attr]

    def follow(self) -> None:
        """Take over what has been written into the entry."""
        if torch_private.version(self._value) != self._seen_version:
            self.load({"value": self._value})

    def state(self) -> dict[str, Tensor]:
        return {"value": self._value}

    def load(self, state: dict[str, Tensor]) -> None:
        length, *numbers = map(_shortest, state["value"].tolist())
        self.note(
            None if not length else numbers[0] if length < 0 else tuple(numbers[: int(length)])
        )


def _shortest(number: float) -> float:
    """0.1 comes back as 0.1, and not as the float32 that is nearest to it."""
    short = float(f"{number:.7g}")
    return (
        short if torch.tensor(short, dtype=torch.float32, device="cpu").item() == number else number
    )
