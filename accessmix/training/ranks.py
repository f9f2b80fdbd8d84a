"""A few numbers, reduced over the ranks."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TypeVar, Union

import torch
import torch.distributed as dist
from torch import Tensor

from accessmix.core.compat import data_parallel

T = TypeVar("T")


class Alone(enum.Enum):
    ALONE = enum.auto()


ALONE = Alone.ALONE
"""In the place of a group: a pipeline's stage with no replicas has no rank to agree with."""

Group = Union["dist.ProcessGroup", Alone, None]
"""None is all ranks."""


def reduce(
    numbers: Sequence[float | Tensor],
    group: Group,
    device: torch.device,
    operation: dist.ReduceOp.RedOpType | None = None,
) -> list[float]:
    """Their sums, unless `operation` says otherwise. `device` is that of the model."""
    local = [float(number) for number in numbers]
    if group is ALONE or not (local and data_parallel.is_distributed()):
        return local
    if device.type == "cpu" and "gloo" not in dist.get_backend(group):
        # FSDP may keep the parameters on the CPU, where its backend can't reach them.
        device = torch.accelerator.current_accelerator() or device
    tensor = torch.tensor(local, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.SUM if operation is None else operation, group)
    return tensor.tolist()


def take_from_first(tensor: Tensor, group: Group) -> None:
    """Give `tensor` the values that it has on the group's first rank."""
    if group is not ALONE and data_parallel.is_distributed():
        dist.broadcast(tensor, group=group, group_src=0)


def gather_objects(own: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """What each rank has, in the order of the ranks."""
    found = [own] * dist.get_world_size(group)
    dist.all_gather_object(found, own, group=group)
    return found
