"""What the losses share: precision, masks and shape checks."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from accessmix.errors import AccessError


class Loss:
    """Not a dataclass, which Hydra's `instantiate` would turn back into a config node."""

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def no_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast would run a matrix product in half precision again."""
    return torch.autocast(tensor.device.type, enabled=False)


def mismatch(loss: object, need: str, first: Tensor, second: Tensor, fix: str) -> AccessError:
    return AccessError(
        f"{type(loss).__name__} needs {need}, but got the shapes {list(first.shape)} and "
        f"{list(second.shape)}. {fix}"
    )


def check_mask(loss: object, tensor: Tensor, mask: Tensor | None) -> None:
    if mask is not None and mask.shape != tensor.shape[:-1]:
        need = "a mask with the tensor's shape less its last dimension"
        raise mismatch(loss, need, tensor, mask, "Reshape the mask; it is never broadcast.")


def tokens(loss: object, tensor: Tensor, mask: Tensor | None) -> Tensor:
    """`tensor` in float32 or wider, with zeros for padding, which may hold NaN."""
    check_mask(loss, tensor, mask)
    tensor = widen(tensor)
    return tensor if mask is None else torch.where(mask.unsqueeze(-1) != 0, tensor, 0.0)


def token_pair(
    loss: object, student: Tensor, teacher: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    if student.shape != teacher.shape:
        fix = "Give the term a head that maps the first onto the second."
        raise mismatch(loss, "two tensors of one shape", student, teacher, fix)
    return tokens(loss, student, mask), tokens(loss, teacher, mask)


def token_count(tensor: Tensor, mask: Tensor | None) -> Tensor | int:
    """How many tokens are not padding; at least 1, so that none at all gives a loss of 0."""
    return max(tensor.numel(), 1) if mask is None else (mask != 0).sum().clamp(min=1)


def token_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of one value for each token."""
    kept = values if mask is None else torch.where(mask != 0, values, 0.0)
    return kept.sum() / token_count(values, mask)


def rows(tensor: Tensor) -> Tensor:
    """One row for each token."""
    return tensor.reshape(-1, tensor.shape[-1])
