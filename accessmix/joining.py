"""`cat`: join the calls of a site, whose lengths may differ."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from accessmix.errors import AccessError


def cat_calls(site: str, calls: Sequence[Tensor], dim: int, pad: float | None, side: str) -> Tensor:
    first = calls[0]
    if side not in ("left", "right"):
        raise AccessError(f"side must be 'left' or 'right', not {side!r}.")
    if isinstance(dim, bool) or not isinstance(dim, int) or not -first.ndim <= dim < first.ndim:
        raise AccessError(
            f"{site!r} has the shape {list(first.shape)}, so dim can't be {dim!r}. To join its "
            "calls along a new dimension, use stack()."
        )
    dim %= first.ndim
    for number, call in enumerate(calls):
        if (call.ndim, call.dtype) != (first.ndim, first.dtype):
            advice = "Read them apart with calls(), or reduce them to one kind of tensor."
            raise _differ(site, first, number, call, advice)
        others = [d for d in range(first.ndim) if d != dim and call.shape[d] != first.shape[d]]
        if others and pad is None:
            fits = len(others) == 1 and call.shape[dim] == first.shape[dim]
            along = f"Join them along dim={others[0]}, or fill" if fits else "Fill"
            raise _differ(site, first, number, call, f"{along} up the shorter ones with pad=0.")
    calls = on_one_device(calls)
    if pad is None:
        return torch.cat(calls, dim)
    _check_pad(site, pad, first.dtype)
    largest = [max(sizes) for sizes in zip(*(call.shape for call in calls), strict=True)]
    return torch.cat([_padded(call, largest, dim, pad, side) for call in calls], dim)


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A model may lie on several devices. That of the first tensor is taken."""
    return [tensor.to(tensors[0].device) for tensor in tensors]


def _differ(site: str, first: Tensor, number: int, call: Tensor, advice: str) -> AccessError:
    return AccessError(
        f"Can't join the calls of {site!r}: call 0 is {first.dtype}{list(first.shape)}, and call "
        f"{number} is {call.dtype}{list(call.shape)}. {advice}"
    )


def _check_pad(site: str, pad: float, dtype: torch.dtype) -> None:
    """torch would round 0.5 for integers, and make 255 of -1 for bytes."""
    if not isinstance(pad, (int, float)):
        raise AccessError(f"pad must be a number, not {pad!r}.")
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= pad <= high and pad == int(pad)):
        raise AccessError(f"{site!r} is {dtype}, which can't hold pad={pad}. Choose another value.")


def _padded(call: Tensor, largest: list[int], dim: int, pad: float, side: str) -> Tensor:
    for other, size in enumerate(largest):
        if other != dim and call.shape[other] < size:
            shape = list(call.shape)
            shape[other] = size - shape[other]
            filling = call.new_full(shape, pad)
            call = torch.cat([filling, call] if side == "left" else [call, filling], other)
    return call
