"""`Announced`: the counts of the micro-batches that `begin_step` was given.

A pass is counted from what its terms are given, so that the order of the micro-batches is free, and
other batches than were announced are noticed. But terms that read nothing of the batch need not be
given it. What such a pass can't show is taken from the announced batch in the same position.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from accessmix.training.counters import (
    EXAMPLES,
    SIZES,
    Counter,
    CountFailed,
    Number,
    count_of,
    examples,
    plain,
    size_of,
)
from accessmix.training.term import Given


class Announced:
    """It holds the counts as tensors, as compiled code would guard on the value of any other."""

    def __init__(self, counters: Mapping[str, Counter], batches: Sequence[Given]) -> None:
        self.counts = {n: [count_of(n, each, b) for b in batches] for n, each in counters.items()}
        self.sizes = {kind: [size_of(kind, batch) for batch in batches] for kind in SIZES}
        self._keys = [key for key in batches[0] if all(b.get(key) is not None for b in batches)]
        self._may_be_packed = any(batch.get("position_ids") is not None for batch in batches)
        self._counts = {
            name: _table(counts)
            for name, counts in self.counts.items()
            if all(count is not None for count in counts)
        }
        self._sizes = {kind: _table(sizes) for kind, sizes in self.sizes.items() if any(sizes)}
        self._sizes.setdefault(EXAMPLES, _table(self.sizes[EXAMPLES]))
        self._keys_with_examples = [
            key
            for key in sorted(self._keys, key=lambda key: key != "input_ids")
            if all(examples({key: batch[key]}) == examples(batch) for batch in batches)
        ]

    def count(self, name: str, counter: Counter, given: Given, position: Tensor) -> Number | None:
        """None if it is the number of the site's rows."""
        if counter.written == EXAMPLES and not self._may_be_packed:
            return plain(self.size(EXAMPLES, given, position))
        lacking = [key for key in self._keys if given.get(key) is None and name in self._counts]
        if not any([key in lacking for key in counter.keys_read()]):
            try:
                return count_of(name, counter, given)
            except CountFailed:  # Only a call shows which keys the user's function reads.
                if not lacking:
                    raise
        return _at(self._counts[name], position)

    def size(self, kind: str, given: Given, position: Tensor) -> Number:
        if kind not in self._sizes:
            return 0
        for key in self._keys_with_examples if kind == EXAMPLES else [kind]:
            if given.get(key) is not None:
                return size_of(kind, {key: given[key]})
        return _at(self._sizes[kind], position)


def _table(numbers: Sequence[Number | None]) -> Tensor:
    return torch.tensor([float(each or 0) for each in numbers], dtype=torch.float64, device="cpu")


def _at(table: Tensor, position: Tensor) -> Number:
    """More passes than were announced are an error once the step ends."""
    index = position.long().clamp(0, len(table) - 1).reshape(1)
    return plain(table.index_select(0, index).reshape(()))
