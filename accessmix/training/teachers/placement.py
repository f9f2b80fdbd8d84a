"""A teacher's arguments, on its device and in its dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from accessmix.core.compat.module_classes import is_fully_sharded
from accessmix.core.compat.tensors import is_dtensor
from accessmix.core.sites import nested
from accessmix.training import devices
from accessmix.training.teachers.arguments import Arguments

_HALVES = (torch.float16, torch.bfloat16)


def follow_to_accelerator(teacher: nn.Module, student: nn.Module) -> None:
    """`fully_shard` moves the student's parameters by itself, and would leave a teacher behind."""
    device = devices.device_of(devices.first_parameter(student))
    if device is None or device.type == "meta" or devices.input_device(teacher, device) is None:
        return
    if all(each.is_cpu and not is_dtensor(each) for each in devices.parameters_of(teacher)):
        teacher.to(device)


def fitted(arguments: Arguments, teacher: nn.Module, student: nn.Module, casts: bool) -> Arguments:
    """Half precision is widened for a teacher that is wider. With `casts`, floats are narrowed too.

    Only what is on the student's device moves, as a model may want some inputs on the CPU.
    """
    source = devices.device_of(devices.first_parameter(student))
    device = devices.input_device(teacher, source)
    both: Any = (arguments.args, arguments.kwargs)
    for leaf in nested.leaves(both):
        tensor = leaf.tensor
        if device is not None and tensor.device == source and not is_dtensor(tensor):
            tensor = tensor.to(device)
        if tensor.dtype in _HALVES or (casts and tensor.is_floating_point()):
            tensor = _in_dtype_of(teacher, tensor, casts)
        if tensor is not leaf.tensor:
            both = nested.replace(both, leaf.address, tensor)
    return Arguments(*both)


def _in_dtype_of(teacher: nn.Module, tensor: Tensor, casts: bool) -> Tensor:
    """A teacher with several dtypes, or with a policy of FSDP's, casts its inputs by itself."""
    first = devices.first_parameter(teacher)
    if first is None or first.dtype == tensor.dtype or is_fully_sharded(teacher):
        return tensor
    widens = tensor.dtype in _HALVES and first.dtype in (torch.float32, torch.float64)
    if not (widens or (casts and first.dtype in _HALVES)):
        return tensor
    has_one_dtype = all([each.dtype == first.dtype for each in devices.parameters_of(teacher)])
    return tensor.to(first.dtype) if has_one_dtype else tensor
