"""The gradients that a monitor waits for, and their sums if backward runs more than once."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

from torch import Tensor

from accessmix import torch_private

REACHED_TWICE = (
    "backward reached it twice, and the first gradient could not be kept. If it lies in a "
    "reentrant checkpoint, pass use_reentrant=False. Otherwise read it with am.capture"
)


class _Sum:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Arrival:
    """The gradient of one call of one site."""

    __slots__ = ("has_come", "kept", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self.has_come = False
        self.kept: weakref.ref[_Sum] | None = None

    def add(self, gradient: Tensor) -> tuple[Tensor | None, bool]:
        """The sum so far, or None if a part is lost; and whether it may be one of several.

        Statistics don't add up, so a gradient is kept if its graph can run again. It is kept on the
        graph's node, so that it is freed together with the graph.
        """
        if self.has_come:
            kept = None if self.kept is None else self.kept()
            if kept is None:
                return None, True
            kept.tensor = kept.tensor + gradient.detach()
            return kept.tensor, True
        self.has_come = True
        node: Any = torch_private.running_node() if torch_private.retains_graph() else None
        if node is not None:
            if node.name().endswith("CopySlices") and node.next_functions[0][0] is not None:
                node = node.next_functions[0][0]  # A view's gradient may come past its change.
            kept = node.metadata[self] = _Sum(gradient.detach().clone())
            self.kept = weakref.ref(kept)
        return gradient, node is not None


class Arrivals(OrderedDict[int, Arrival]):
    """By the id of the call, oldest first."""

    def forget_until(self, step: int) -> None:
        while self and next(iter(self.values())).step <= step:
            self.popitem(last=False)
