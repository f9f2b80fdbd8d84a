"""A tensor's statistics, measured on its device as one small vector."""

from __future__ import annotations

import functools
import math
import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import TensorWeakRef

from accessmix import torch_private
from accessmix.core.keep import call_without_change
from accessmix.core.taps import Route
from accessmix.engines.tensors import elements, is_dense
from accessmix.errors import AccessError
from accessmix.observe.common import MASK_DEPTH
from accessmix.observe.monitor.point import FEWEST_DEAD_UNITS, MEASURED, Numbers

Custom = Mapping[str, Callable[[Tensor], Tensor]]

_PIECE = 2**19
_FEWEST_ROWS = 16  # With fewer, a healthy unit is often silent by chance.
_WORTH_REMEMBERING = 2**15
_WORTH_A_LOOK = 2**17
"""The size from which on a tensor's first elements are read, to choose a short cut."""
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_FORMATS = {torch.int32: ("ii", "ff"), torch.int64: ("qq", "dd")}
"""The `struct` formats of two such integers, and of two floats of their size."""


class _CacheEntry(NamedTuple):
    base: TensorWeakRef
    state: tuple[object, ...]
    statistics: tuple[float, ...]


class Meter:
    """Measures values, or gradients, for which some numbers aren't needed."""

    def __init__(self, custom: Custom, of_values: bool) -> None:
        self._custom = custom
        self._of_values = of_values
        self._recent: deque[_CacheEntry] = deque(maxlen=8)

    def measure(self, tensor: Tensor, route: Route, key: str) -> Numbers:
        """The numbers from which a `Point` is made."""
        if not is_dynamo_compiling() and torch_private.transform_level() is not None:
            raise AccessError(
                f"The monitor can't measure {route.site(key)!r} under a torch.func transform, "
                "whose tensors don't outlive it. Monitor a plain pass."
            )
        floats = as_floats(tensor)
        if floats.numel() == 0:
            return floats.new_zeros(MEASURED + len(self._custom))
        if _can_work_in_pieces(floats) and floats.numel() >= _WORTH_REMEMBERING:
            built_in = self._measure_once(tensor, floats)
        else:
            built_in = measure_built_in(floats, self._of_values)
        if not self._custom:
            return built_in
        built_in = built_in if isinstance(built_in, Tensor) else floats.new_tensor(built_in)
        return torch.cat([built_in, _measure_custom(floats, self._custom, route, key)])

    def forget(self) -> None:
        """Drop the weak references to tensors, which `torch.utils.swap_tensors` refuses."""
        self._recent.clear()

    def _measure_once(self, tensor: Tensor, floats: Tensor) -> Numbers:
        """Measure a tensor unless it just was, as when an identity or a sum passes one on."""
        if type(tensor) is not Tensor or not is_dense(tensor) or tensor.is_inference():
            return measure_built_in(floats, self._of_values)
        base = torch_private.base_of(tensor)
        layout = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        state = (*layout, torch_private.version(tensor))
        for known in list(self._recent):
            if known.state == state and known.base() is base:
                # A change through `.data` leaves the version as it was, but not the mean.
                total = sum(piece.sum().item() for piece in _pieces(floats))
                if total / floats.numel() == known.statistics[0]:
                    return known.statistics
        statistics = measure_built_in(floats, self._of_values)
        if isinstance(statistics, tuple):
            self._recent.append(_CacheEntry(TensorWeakRef(base), state, statistics))
        return statistics


def _measure_custom(tensor: Tensor, custom: Custom, route: Route, key: str) -> Tensor:
    values = []
    for name, function in custom.items():
        value = call_without_change(function, tensor, route, key)
        value = value if isinstance(value, Tensor) else tensor.new_tensor(value)
        if value.numel() != 1:
            raise AccessError(
                f"The statistic {name!r} must give one number, but gave the shape "
                f"{list(value.shape)} at {route.site(key)!r}."
            )
        values.append(value.detach().reshape(()).to(tensor))
    return torch.stack(values)


def as_floats(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.dtype == torch.float32 and is_dense(tensor):
        return tensor.detach()
    tensor = elements(tensor.detach())
    tensor = tensor.abs() if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def measure_built_in(floats: Tensor, of_values: bool = False) -> Numbers:
    """The built-in statistics of `floats`, which comes from `as_floats` and is not empty."""
    measured = _measure_on_cpu(floats, of_values) if _can_work_in_pieces(floats) else None
    return _measure_anywhere(floats) if measured is None else measured


def _can_work_in_pieces(tensor: Tensor) -> bool:
    # Selective checkpointing, which is a dispatch mode, may forbid the work in place done there.
    return tensor.is_cpu and not (is_dynamo_compiling() or torch_private.in_dispatch_mode())


def _row_dimensions(tensor: Tensor) -> list[int]:
    """All dimensions but that of the units, which is an image's channels, or else the last."""
    units = 1 if tensor.dim() > 3 else tensor.dim() - 1
    return [dimension for dimension in range(tensor.dim()) if dimension != units]


def _silent_share(peaks: Tensor, count: int) -> Tensor:
    """The share of silent units, from each one's peak; NaN if there are too few rows to tell."""
    share = (peaks == 0).to(peaks.dtype).mean()
    # The test is made on tensors, so that a compiled graph needs no guard on the batch's size.
    rows = peaks.new_ones(()) * (count // peaks.numel())
    return torch.where(rows >= _FEWEST_ROWS, share, math.nan)


def _scale(absmax: Tensor) -> Tensor:
    """A divisor that keeps the squares of exploding or vanishing values in float32's range."""
    return torch.where(absmax.isfinite() & (absmax > 0), absmax, 1.0)


def rms_of(floats: Tensor) -> Tensor:
    """The root mean square, by `mean`: on the CPU, `norm` loses digits on a large tensor."""
    scale = _scale(floats.abs().amax())
    return (floats / scale).square().mean().sqrt() * scale


def _measure_anywhere(tensor: Tensor) -> Tensor:
    sizes = tensor.abs()
    peaks = sizes.amax(_row_dimensions(tensor)) if tensor.dim() > 1 else sizes
    absmax, top = peaks.amax(), tensor.amax()
    scale = _scale(absmax)
    scaled = tensor / scale
    mean = scaled.mean() * scale
    # Scaling rounds, so the mean is taken off first. Halving doesn't, and rules out an overflow.
    spread, shift = torch.std_mean((tensor / 2 - mean / 2) / scale, correction=0)
    mean = mean + shift.nan_to_num(0.0, 0.0, 0.0) * 2 * scale
    is_masked = (absmax >= MASK_DEPTH) & top.isfinite() & (top.abs() * 100 < absmax)
    return torch.stack(
        [
            *(mean, spread * 2 * scale, absmax, (tensor == 0).to(tensor.dtype).mean()),
            scaled.abs().mean() * scale,
            _silent_share(peaks, tensor.numel()),
            is_masked.to(tensor.dtype),
        ]
    )


class _Scratch(threading.local):
    """Room for one piece. It is kept, because fresh memory costs a page fault for every 4 KiB."""

    def __init__(self) -> None:
        self._rooms: dict[torch.dtype, Tensor] = {}
        self.get = functools.lru_cache(maxsize=64)(self._get)

    def _get(self, dtype: torch.dtype, length: int) -> tuple[Tensor, Tensor]:
        """The same memory as floats and as integers."""
        with torch.inference_mode(False):
            if dtype not in self._rooms:
                self._rooms[dtype] = torch.empty(_PIECE, dtype=dtype, device="cpu")
            floats = self._rooms[dtype][:length]
            return floats, floats.view(_BITS[dtype])


_scratch = _Scratch()


def _measure_on_cpu(tensor: Tensor, of_values: bool) -> tuple[float, ...] | None:
    """Measure in one trip through memory, in cache-sized pieces; None if that loses precision."""
    count = tensor.numel()
    total = squares = zeros = total_size = absmax = 0.0
    pieces = _pieces(tensor)
    # Writing out the sizes is the dearest part, and two common kinds of tensor can do without it.
    # What comes out of a ReLU is its own size. In a gradient, sizes only tell whether there are
    # zeros to count, which the first elements may show already.
    first = _first_elements(pieces[0]) if count >= _WORTH_A_LOOK else []
    may_be_positive = of_values and min(first, default=-1.0) >= 0
    has_zeros = not of_values and 0.0 in first
    for piece in pieces:
        room, bits = _scratch.get(tensor.dtype, piece.numel())
        sizes = piece
        if has_zeros:
            least, most = torch.aminmax(piece)
            smallest, largest = 0.0, max(-least.item(), most.item())
        if may_be_positive:
            smallest, largest = _least_and_most(piece.view(bits.dtype))
            may_be_positive = math.copysign(1.0, smallest) > 0
        if not (may_be_positive or has_zeros):
            sizes = torch.abs(piece, out=room)
            smallest, largest = _least_and_most(bits)
        absmax = max(absmax, largest)
        squares += sizes.dot(sizes).item()
        total += (piece_total := piece.sum().item())
        if of_values:
            total_size += piece_total if may_be_positive else sizes.sum().item()
        if not smallest:
            zeros += torch.eq(sizes, 0, out=room).sum().item()  # It beats `count_nonzero`.
    mean, mean_square = total / count, squares / count
    if not (1e-25 < mean_square < math.inf and mean * mean < 0.9 * mean_square):
        return None
    if absmax >= MASK_DEPTH and mean < 0:
        return None
    spread = math.sqrt(mean_square - mean * mean)
    silent = _silent_share_on_cpu(tensor, zeros / count) if of_values else math.nan
    return (mean, spread, absmax, zeros / count, total_size / count, silent, 0.0)


def _least_and_most(bits: Tensor) -> tuple[float, float]:
    """The least and the most of floats with no sign, which sort as their bits do.

    If one has a sign, so has the first. Integers are compared faster, as none is NaN.
    """
    least, most = torch.aminmax(bits)
    integers, floats = _FORMATS[bits.dtype]
    return struct.unpack(floats, struct.pack(integers, least.item(), most.item()))


def _first_elements(piece: Tensor) -> list[float]:
    """A piece's first elements; none if it can't be read as it is."""
    # `dot` is less precise with gaps, and the bits of a view that negates have the wrong sign.
    return piece[:16].tolist() if piece.is_contiguous() and not piece.is_neg() else []


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Flat pieces in memory's order, so a transposed or channels-last tensor needs no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = tensor.flatten()
    count = flat.numel()
    return (flat,) if count <= _PIECE else flat.tensor_split(list(range(_PIECE, count, _PIECE)))


def _silent_share_on_cpu(tensor: Tensor, zeros: float) -> float:
    rows = _row_dimensions(tensor)
    if math.prod(tensor.shape[dimension] for dimension in rows) < _FEWEST_ROWS:
        return math.nan
    if zeros < FEWEST_DEAD_UNITS:
        return 0.0
    # In a healthy layer, a few rows show enough live units, and the rest need not be read.
    sample = tensor[:1, :, ::8] if tensor.dim() > 3 else tensor[:: max(len(tensor) // 8, 1)]
    for part in (sample, tensor):
        peaks = part.abs().amax(rows)
        if (share := 1 - int(peaks.count_nonzero()) / peaks.numel()) < FEWEST_DEAD_UNITS:
            return 0.0
    return share
