"""Have what a wrapper holds beside its parameters follow `.to()`, and keep its values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.training import devices

Conversion = Callable[[Tensor], Tensor]


def keeping_values(convert: Conversion) -> Conversion:
    """`to_empty()` and `.to("meta")` drop values, and no checkpoint would restore these."""

    def converted(tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor  # It takes the dtype and the device of its site in `materialize`.
        result = convert(tensor)
        if result is tensor or tensor.is_meta:
            return result
        if result.is_meta:
            return tensor.to(result.dtype)
        with torch.no_grad():
            return result.copy_(tensor)

    return converted


def follow(module: nn.Module, convert: Conversion) -> None:
    """Convert a module that isn't registered as a child."""
    # accelerate keeps an offloaded model's weights elsewhere, and moves its inputs itself.
    is_offloaded = any(hasattr(part, "_hf_hook") for part in devices.modules_of(module)) and any(
        parameter.is_meta for parameter in devices.parameters_of(module)
    )
    if not is_offloaded:
        torch_private.convert(module, keeping_values(convert))
