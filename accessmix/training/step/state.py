"""Counts, shares, weights and moving averages, as entries of a `state_dict()`.

They can't be buffers, which `.half()` would round and DDP would broadcast in every pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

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
