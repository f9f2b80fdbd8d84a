"""Ready metrics, for a term's `metrics`."""

from __future__ import annotations

from torch import Tensor

__all__ = ["accuracy"]


def accuracy(logits: Tensor, target: Tensor) -> Tensor:
    """The share of rows whose likeliest class is the target, or the likeliest of other logits."""
    classes = target.argmax(-1) if target.is_floating_point() else target
    return (logits.argmax(-1) == classes).float().mean()
