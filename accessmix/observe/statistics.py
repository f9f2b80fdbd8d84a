"""A tensor's statistics: measured on its device as one small vector, pooled later as numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from accessmix.core.taps import Route, look_at
from accessmix.errors import AccessError

Custom = Mapping[str, Callable[[Tensor], Tensor]]

BUILT_IN = ("rms", "norm", "mean", "std", "absmax", "zeros")
ABSMAX = 2  # Its place in a measurement. It is finite only if every element is.


def measure(tensor: Tensor, custom: Custom, route: Route, key: str) -> Tensor:
    """Mean, sum of squared deviations, absmax, fraction of zeros, then each custom statistic."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if tensor.is_nested:
        tensor = tensor.values()
    tensor = tensor.abs() if tensor.is_complex() else tensor
    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.numel() == 0:
        return tensor.new_zeros(4 + len(custom))
    mean = tensor.mean()
    low, high = tensor.aminmax()
    values = [
        mean,
        (tensor - mean).square().sum(),
        torch.maximum(-low, high),
        1 - tensor.count_nonzero().to(tensor.dtype) / tensor.numel(),
    ]
    for name, function in custom.items():
        value = look_at(function, tensor, route, key)
        value = value if isinstance(value, Tensor) else tensor.new_tensor(value)
        if value.numel() != 1:
            raise AccessError(
                f"The statistic {name!r} must give one number, but gave the shape "
                f"{list(value.shape)} at {route.site(key)!r}."
            )
        values.append(value.detach().reshape(()).to(tensor))
    return torch.stack(values)


class Point:
    """The statistics of all that one site saw in one step."""

    __slots__ = ("absmax", "calls", "count", "custom", "deviations", "mean", "zeros")

    def __init__(self, count: int, measurement: list[float]) -> None:
        self.count = count
        self.calls = 1
        self.mean, self.deviations, self.absmax, self.zeros, *self.custom = measurement

    def pool(self, other: Point) -> None:
        """As if the two tensors were one. Custom statistics are averaged over the calls."""
        count = self.count + other.count
        share = other.count / max(count, 1)
        shift = other.mean - self.mean
        self.deviations += other.deviations + shift * shift * self.count * share
        self.mean += shift * share
        self.zeros += (other.zeros - self.zeros) * share
        self.absmax = other.absmax if math.isnan(other.absmax) else max(self.absmax, other.absmax)
        self.count = count
        self.calls += 1
        pairs = zip(self.custom, other.custom, strict=True)
        self.custom = [old + (new - old) / self.calls for old, new in pairs]

    def get(self, index: int) -> float:
        """A statistic, by its place in `BUILT_IN` and then among the custom ones."""
        if index >= len(BUILT_IN):
            return self.custom[index - len(BUILT_IN)]
        squares = self.deviations + self.count * self.mean * self.mean
        return (
            math.sqrt(squares / max(self.count, 1)),
            math.sqrt(squares),
            self.mean,
            math.sqrt(self.deviations / max(self.count - 1, 1)),
            self.absmax,
            self.zeros,
        )[index]
