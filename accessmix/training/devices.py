"""Devices and dtypes: bringing tensors together, and following a model's `.to()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.engines.tensors import is_on_mesh

T = TypeVar("T")


def moved(value: T, device: torch.device | None, only_from_accelerators: bool = False) -> T:
    """`value` with its tensors on `device`. A scalar on the CPU goes with any device as it is."""
    result: Any = value
    if isinstance(value, Tensor):
        if device is None or value.device == device or is_on_mesh(value):
            return result  # type: ignore[no-any-return]
        may_stay = value.is_cpu and (only_from_accelerators or value.dim() == 0)
        result = value if may_stay else value.to(device)
    elif value is not None:
        for leaf in nested.leaves(value):
            tensor = moved(leaf.tensor, device, only_from_accelerators)
            if tensor is not leaf.tensor:
                result = nested.replace(result, leaf.address, tensor)
    return result  # type: ignore[no-any-return]


def vector(numbers: Sequence[Tensor | float], device: torch.device | None) -> Tensor:
    """`numbers` as a float32 vector, with no copy from the host, which would make a GPU wait."""
    if not numbers:
        return torch.zeros(0, device=device)
    return torch.stack(
        [
            each.to(device, torch.float32)
            if isinstance(each, Tensor)
            else torch.full((), each, dtype=torch.float32, device=device)
            for each in numbers
        ]
    )


def read(numbers: Sequence[Tensor | float]) -> list[float]:
    """`numbers` as Python's floats, with one wait for each device."""
    found = [0.0 if isinstance(each, Tensor) else float(each) for each in numbers]
    by_device: dict[torch.device, list[int]] = {}
    for index, each in enumerate(numbers):
        if isinstance(each, Tensor):
            by_device.setdefault(each.device, []).append(index)
    for device, indices in by_device.items():
        values = vector([numbers[index] for index in indices], device).tolist()
        for index, value in zip(indices, values, strict=True):
            found[index] = value
    return found


def device_of(value: object) -> torch.device | None:
    """The device of the first tensor in `value`."""
    tensors = [value] if isinstance(value, Tensor) else nested.tensors(value)
    return tensors[0].device if tensors else None


@torch_private.no_graph_from_here  # Dynamo 2.9 raises if a graph would start in a generator.
def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()`, without hashing the model: a teacher with `==` may have no hash."""
    yield model
    for child in model.children():
        yield from child.modules()


@torch_private.no_graph_from_here
def parameters_of(model: nn.Module) -> Iterator[Tensor]:
    for module in modules_of(model):
        yield from module.parameters(recurse=False)


def first_parameter(model: nn.Module) -> Tensor | None:
    for parameter in parameters_of(model):
        return parameter
    return None


def input_device(module: nn.Module, given: torch.device | None) -> torch.device | None:
    """The device to which an input on the `given` device has to go; None if it may stay."""
    first = first_parameter(module)
    if first is None or isinstance(first, nn.UninitializedParameter) or first.device == given:
        return None
    # A sharded or offloaded model may keep its parameters on the CPU between calls.
    is_managed = is_on_mesh(first) or any([hasattr(m, "_hf_hook") for m in modules_of(module)])
    return None if is_managed or first.is_meta else first.device


Conversion = Callable[[Tensor], Tensor]


def keeping_values(convert: Conversion) -> Conversion:
    """`convert`, made to keep the values that `to_empty()` and `.to("meta")` drop.

    No checkpoint would restore them.
    """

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
    is_offloaded = any(hasattr(part, "_hf_hook") for part in modules_of(module)) and any(
        parameter.is_meta for parameter in parameters_of(module)
    )
    if not is_offloaded:
        torch_private.convert(module, keeping_values(convert))
