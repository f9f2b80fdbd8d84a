"""Counts, shares, weights and moving averages, as entries of a `state_dict()`.

They can't be buffers, which `.half()` would round and DDP would broadcast in every pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from accessmix import torch_private
from accessmix.training.step.step import Step

WEIGHT = "weight:"
"""The start of the keys of weights that were set. A checkpoint from before those were saved, or of
terms that have no other state, has none."""


class HasState(Protocol):
    def state(self) -> dict[str, Tensor]: ...
    def load(self, state: dict[str, Tensor]) -> None: ...


def _key(part: str, entry: str) -> str:
    """Checkpoints store it: never change it."""
    return f"{part}/{entry.replace('.', ',')}"


def entries_of(parts: Mapping[str, HasState]) -> dict[str, Tensor]:
    return {_key(n, entry): t for n, part in parts.items() for entry, t in part.state().items()}


def load_entries(parts: Mapping[str, HasState], entries: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        own = part.state()
        if any(_key(name, entry) in entries for entry in own):
            part.load({entry: entries.get(_key(name, entry), own[entry]) for entry in own})


class SavedState(torch_private.KeepsOwnEntries):
    optional_entries = WEIGHT

    def __init__(self, step: Step, has_all_keys: bool = False) -> None:
        super().__init__()
        self._step, self._has_all_keys = step, has_all_keys

    def state_entries(self) -> dict[str, Tensor]:
        return entries_of(self._step.parts_with_state())

    def saved_entries(self) -> dict[str, Tensor]:
        """Terms with no other state have a key only for a weight that was set."""
        if self._has_all_keys or self._step.has_state():
            return self.state_entries()
        return {key: weight for key, weight in self.state_entries().items() if weight[0]}

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        load_entries(self._step.parts_with_state(), entries)
        self._step.after_load()
