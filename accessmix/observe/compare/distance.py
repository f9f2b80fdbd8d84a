"""How far one tensor is from another, and how far rounding alone may take it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.engines.tensors import elements
from accessmix.observe.common import MASK_DEPTH

_PIECE = 2**20  # Sums are made in float64, so a whole tensor would need four times its memory.

# Rounding builds up from layer to layer, so these lie well above each dtype's own precision.
_RTOL = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_RTOL_OF_8_BITS = 0.25


def usual_rtol(tensor: Tensor) -> float:
    """The relative error that rounding may cause in `tensor`; 0 for integers and booleans."""
    if tensor.is_floating_point() or tensor.is_complex():
        return _RTOL.get(tensor.dtype.to_real(), _RTOL_OF_8_BITS)
    return _RTOL[torch.bfloat16] if tensor.is_quantized else 0.0


class Distance(NamedTuple):
    """How far two tensors are apart. The numbers cover the elements that are finite in both."""

    abs_error: float
    rel_error: float
    cosine: float
    rms_error: float
    rms: float
    absmax: float
    nonfinite: str
    """What is wrong with the other elements. It is empty if they are equal infinities."""

    def is_within(self, rtol: float, atol: float) -> bool:
        """Whether neither a few elements are wrong, nor many slightly off."""
        # Rounding takes the worst element about twice as far as it takes the whole tensor.
        worst_is_near = self.abs_error <= atol + 2 * rtol * self.absmax
        return worst_is_near and self.rms_error <= atol + rtol * self.rms


def distance(a: Tensor, b: Tensor) -> Distance:
    """How far `b` is from the reference `a`, which has the same shape."""
    is_complex = a.is_complex() or b.is_complex()
    a, b = _flat(a, is_complex), _flat(b, is_complex)
    whole = _distance(a, b, floor=-math.inf)
    if whole.nonfinite or not _may_hold_a_mask(a):
        return whole
    # Such elements may be a mask, which would hide all errors, or values that have errors too.
    return max(whole, _distance(a, b, floor=-MASK_DEPTH), key=lambda each: each.rel_error)


def _distance(a: Tensor, b: Tensor, floor: float) -> Distance:
    """The distance of two flat tensors, except where both are at `floor` or below."""
    norm_a = norm_b = norm_error = abs_error = absmax = 0.0
    count, cosines = 0, []
    faults = {"NaN in a": 0, "NaN in b": 0, "infinite in a alone": 0, "infinite in b alone": 0}
    for piece_a, piece_b in zip(a.split(_PIECE), b.split(_PIECE), strict=True):
        x, y, error = _finite_parts(piece_a.cpu(), piece_b.cpu(), floor, faults)
        if not len(x):
            continue
        count += len(x)
        abs_error = max(abs_error, float(error.abs().max()))
        absmax = max(absmax, float(x.abs().max()))
        size_x, size_y = _norm(x), _norm(y)
        norm_a, norm_b = math.hypot(norm_a, size_x), math.hypot(norm_b, size_y)
        norm_error = math.hypot(norm_error, _norm(error))
        if size_x and size_y:
            cosines.append((float((x / size_x).dot(y / size_y)), size_x, size_y))
    nonfinite = ", ".join(f"{number} {what}" for what, number in faults.items() if number)
    if nonfinite and not count:
        return Distance(math.nan, math.nan, math.nan, math.nan, math.nan, math.nan, nonfinite)
    cosine = sum(c * (size_x / norm_a) * (size_y / norm_b) for c, size_x, size_y in cosines)
    root = math.sqrt(max(count, 1))
    return Distance(
        abs_error,
        norm_error / norm_a if norm_a else math.inf if norm_error else 0.0,
        max(-1.0, min(cosine, 1.0)) if norm_error else 1.0,
        norm_error / root,
        norm_a / root,
        absmax,
        nonfinite,
    )


def _flat(tensor: Tensor, as_complex: bool) -> Tensor:
    tensor = elements(tensor.detach())
    if as_complex:
        tensor = torch.view_as_real(tensor.cpu().to(torch.complex128).resolve_conj())
    return tensor.reshape(-1)


def _finite_parts(
    a: Tensor, b: Tensor, floor: float, faults: dict[str, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Both pieces and their difference, in float64. What is left out is counted in `faults`."""
    x, y = a.double(), b.double()
    if not (a.is_floating_point() or b.is_floating_point()):
        # Large integers that differ may be the same float64.
        lost = (x == y) & (a.long() != b.long())
        return x, y, torch.where(lost, (b.long() - a.long()).double(), y - x)
    is_masked = _is_masked(x, a.dtype) & _is_masked(y, b.dtype)
    is_masked |= (x <= floor) & (y <= floor)
    keep = x.isfinite() & y.isfinite() & ~is_masked
    if not keep.all():
        unequal = (x != y) & ~is_masked
        for side, values in (("a", x), ("b", y)):
            faults[f"NaN in {side}"] += int(values.isnan().sum())
            faults[f"infinite in {side} alone"] += int((values.isinf() & unequal).sum())
        x, y = x[keep], y[keep]
    return x, y, y - x


def _is_masked(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Where `values` hold a mask: -inf or the lowest number, whose size would hide any error."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return values == -math.inf
    return values <= 0.99 * torch.finfo(dtype).min


def _may_hold_a_mask(flat: Tensor) -> bool:
    """Whether `flat` has elements so far below 0 that they dwarf all others."""
    can_hold_one = flat.is_floating_point() and flat.itemsize > 1
    if not (can_hold_one and (flat <= -MASK_DEPTH).any()):
        return False
    shallowest, largest_other = -math.inf, 0.0
    for piece in flat.split(_PIECE):
        values = piece.cpu().double().nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        shallowest = max(shallowest, float(values.where(values <= -MASK_DEPTH, -math.inf).max()))
        largest_other = max(
            largest_other, float(values.where(values > -MASK_DEPTH, 0.0).abs().max())
        )
    return 10 * largest_other < -shallowest < math.inf


def _norm(values: Tensor) -> float:
    """The norm, computed scaled, as the squares of extreme values would leave float64's range."""
    scale = float(values.abs().max())
    return scale * float((values / scale).norm()) if 0 < scale < math.inf else scale
