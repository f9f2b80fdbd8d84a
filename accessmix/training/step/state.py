"""The terms' state: as entries of a `state_dict()`, and as one safetensors file.

Counts, shares, weights and moving averages can't be buffers, which `.half()` would round and DDP
would broadcast in every pass.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.engines.tensors import elements
from accessmix.errors import AccessError
from accessmix.training.step.step import Step
from accessmix.training.teachers.moving_average import MovingAverage

WEIGHT = "weight:"
"""The start of the keys of weights that were set. A checkpoint from before those were saved, or of
terms that have no other state, has none."""
AVERAGE = "teacher:"
"""The start of the keys of moving averages, which may be whole or one rank's part."""


class HasState(Protocol):
    def state(self) -> dict[str, Tensor]: ...
    def load(self, state: dict[str, Tensor]) -> None: ...


def _key(part: str, entry: str) -> str:
    """The key of one entry of one part. Checkpoints store it: never change it."""
    return f"{part}/{entry.replace('.', ',')}"


def entries_of(parts: Mapping[str, HasState]) -> dict[str, Tensor]:
    return {_key(n, entry): t for n, part in parts.items() for entry, t in part.state().items()}


def load_entries(parts: Mapping[str, HasState], entries: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        own = part.state()
        if any(_key(name, entry) in entries for entry in own):
            part.load({entry: entries.get(_key(name, entry), own[entry]) for entry in own})


class _Whole:
    """A moving average, as one whose state is gathered."""

    def __init__(self, average: MovingAverage) -> None:
        self.state, self.load = functools.partial(average.state, is_whole=True), average.load


class SavedState(torch_private.KeepsOwnEntries):
    optional_entries = WEIGHT

    def __init__(self, step: Step, has_all_keys: bool = False) -> None:
        super().__init__()
        self._step, self._has_all_keys = step, has_all_keys

    def state_entries(self) -> dict[str, Tensor]:
        parts = self._step.parts_with_state()
        if self._has_all_keys:  # They may be saved on one rank, and loaded on any number.
            parts |= {
                n: _Whole(part) for n, part in parts.items() if isinstance(part, MovingAverage)
            }
        return entries_of(parts)

    def has_any_shape(self, key: str) -> bool:
        return super().has_any_shape(key) or key.startswith(AVERAGE)

    def saved_entries(self) -> dict[str, Tensor]:
        """The entries to save. Terms with no other state save only the weights that were set."""
        if self._has_all_keys or self._step.has_state():
            return self.state_entries()
        return {key: weight for key, weight in self.state_entries().items() if weight[0]}

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        self._step.load_entries(entries)
        self._step.after_load()


FORMAT = "2"
"""The version of the file. Format 1 lacks the weights that were set."""
FILE_NAME = "aux_losses.safetensors"
_FORMAT_KEY = "accessmix_aux_losses"


def save_file(state: Mapping[str, Tensor], path: str | os.PathLike[str], write: bool) -> None:
    import safetensors.torch

    whole = {}
    for key, tensor in state.items():
        if nn.parameter.is_lazy(tensor):
            raise AccessError(f"{key!r} has no size yet. Call materialize before you save.")
        tensor = elements(tensor)
        if write:  # safetensors refuses tensors that share memory, so each is copied.
            whole[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if write:
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.{os.getpid()}.unfinished")
        safetensors.torch.save_file(
            whole, unfinished, metadata={"format": "pt", _FORMAT_KEY: FORMAT}
        )
        unfinished.replace(path)


def load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    path = Path(path, FILE_NAME) if Path(path).is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_FORMAT_KEY)
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise AccessError(f"Can't read the terms' state in {os.fspath(path)!r}: {error}") from None
    if version not in ("1", FORMAT):
        cause = "wasn't written by aux.save" if version is None else "needs a newer accessmix"
        raise AccessError(f"{os.fspath(path)!r} {cause}.")
    return state
