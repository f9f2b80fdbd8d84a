"""`Sums`: the values that one stage's terms have had since they were last logged."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core.compat.operators import drain_when_run, lasting_copy
from accessmix.core.records import Record
from accessmix.core.state import here
from accessmix.training.counters import Number


class Sums:
    def __init__(self) -> None:
        self.by_key: dict[str, tuple[Number, Number]] = {}

    def note(self, values: Mapping[str, tuple[Tensor, Number]]) -> None:
        """Each value comes with its size. A record adds them, as compiled code would be guarded."""
        if is_dynamo_compiling():
            drain_when_run()
            values = {key: (lasting_copy(value), size) for key, (value, size) in values.items()}
        here.state.log.write(_Values(self, values))

    def take(self) -> dict[str, tuple[float, float]]:
        here.state.log.drain()
        taken, self.by_key = self.by_key, {}
        return {key: (float(total), float(size)) for key, (total, size) in taken.items()}


class _Values(Record):
    def __init__(self, sums: Sums, values: Mapping[str, tuple[Tensor, Number]]) -> None:
        self.sums, self.values = sums, values

    def deliver(self, log: object, is_repeat: bool) -> None:
        for key, (value, size) in {} if is_repeat else self.values.items():
            total, sizes = self.sums.by_key.get(key, (0.0, 0.0))
            # A micro-batch that is all padding has the size 0, and may have the value NaN.
            counted = torch.where(torch.as_tensor(size != 0), value.float() * size, 0.0)
            self.sums.by_key[key] = (total + counted, sizes + size)
