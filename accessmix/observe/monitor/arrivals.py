"""The gradients that a monitor waits for, and their sums if backward runs more than once."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor

from accessmix.core.compat import torch_private

REACHED_TWICE = (
    "backward reached it twice, inside a reentrant checkpoint or with no retain_graph, so the "
    "first gradient was not kept. Pass use_reentrant=False, or call backward once, on the sum"
)


class Arrival:
    """The gradient of one call of one site."""

    __slots__ = ("has_come", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self.has_come = False

    def add(self, gradient: Tensor) -> tuple[Tensor | None, bool]:
        """The sum so far, or None if a part is lost; and whether it may be one of several.

        Statistics don't add up, so a gradient is kept if its graph can run again. It is kept on the
        graph's node, so that it is freed together with the graph.
        """
        is_repeat, self.has_come = self.has_come, True
        may_repeat = torch_private.retains_graph()
        if not (is_repeat or may_repeat):
            return gradient, False
        node = torch_private.running_node()
        kept: Any = {} if node is None else node.metadata
        if is_repeat and self not in kept:
            return None, True
        total = kept.pop(self) + gradient.detach() if is_repeat else gradient.detach().clone()
        if may_repeat:
            kept[self] = total
        return total, True


class Arrivals(OrderedDict[int, Arrival]):
    """By the id of the call, oldest first."""

    def forget_until(self, step: int) -> None:
        while self and next(iter(self.values())).step <= step:
            self.popitem(last=False)
