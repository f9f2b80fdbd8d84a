"""`SavedState`: the child `state` of a `WithAuxLosses`, which has a step's entries."""

from __future__ import annotations

from torch import Tensor

from accessmix.core.compat import torch_private
from accessmix.training.step import state
from accessmix.training.step.step import Step


class SavedState(torch_private.KeepsOwnEntries):
    optional_entries = state.WEIGHT

    def __init__(self, step: Step, has_all_keys: bool = False) -> None:
        super().__init__()
        self._step, self._has_all_keys = step, has_all_keys

    def state_entries(self) -> dict[str, Tensor]:
        return state.entries_of(self._step.parts_with_state())

    def saved_entries(self) -> dict[str, Tensor]:
        """Terms with no other state have a key only for a weight that was set."""
        if self._has_all_keys or self._step.has_state():
            return self.state_entries()
        return {key: weight for key, weight in self.state_entries().items() if weight[0]}

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        state.load_entries(self._step.parts_with_state(), entries)
        self._step.after_load()
