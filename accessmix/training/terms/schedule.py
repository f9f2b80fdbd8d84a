"""How a term's weight changes over training."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from accessmix.errors import AccessError, check_count, check_number
from accessmix.pickling import Pickled


@dataclass(frozen=True)
class Schedule(Pickled):
    """A factor on a term's weight.

    It is 0 before step `start`, rises linearly to 1 over `warmup` steps, stays there for `hold`
    steps, then moves linearly to `final` over `decay` steps. With no `decay` it stays at 1.

    >>> schedule = am.Schedule(start=1, warmup=2, decay=2)
    >>> [schedule(torch.tensor(step)).item() for step in range(7)]
    [0.0, 0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """

    start: int = 0
    warmup: int = 0
    hold: int = 0
    decay: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        for name in ("start", "warmup", "hold", "decay"):
            object.__setattr__(self, name, check_count(getattr(self, name), f"A schedule's {name}"))
        object.__setattr__(self, "final", check_number(self.final, "A schedule's final"))
        if not self.decay and (self.hold or self.final not in (0, 1)):
            raise AccessError(
                f"{self} would stay at 1 for ever, as hold and final have no effect without decay. "
                "Set decay, to 1 for a sudden change."
            )

    @property
    def end(self) -> int | None:
        """The step from which on the factor is 0, if there is one."""
        ends = self.decay and self.final == 0
        return self.start + self.warmup + self.hold + self.decay if ends else None

    def __call__(self, step: Tensor) -> Tensor:
        # The step is a tensor, as a Python number would make a compiled model recompile each step.
        elapsed = step - self.start
        factor = (elapsed / self.warmup).clamp(0, 1) if self.warmup else (elapsed >= 0).float()
        if self.decay:
            decayed = ((elapsed - self.warmup - self.hold) / self.decay).clamp(0, 1)
            factor = factor * (1 + (self.final - 1) * decayed)
        return factor.to(torch.float32)
