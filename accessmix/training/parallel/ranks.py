"""What the ranks tell each other."""

from __future__ import annotations

import enum
from typing import TypeVar, Union

import torch.distributed as dist
from torch import Tensor

from accessmix.engines import data_parallel

T = TypeVar("T")


class Alone(enum.Enum):
    ALONE = enum.auto()


ALONE = Alone.ALONE
"""The group of a pipeline's stage with no replicas, which has no rank to agree with."""

Group = Union["dist.ProcessGroup", Alone, None]
"""The ranks that have to agree. None is all ranks."""


def take_from_first(tensor: Tensor, group: Group) -> None:
    """Give `tensor` the values that it has on the group's first rank."""
    if group is not ALONE and data_parallel.is_distributed():
        dist.broadcast(tensor, group=group, group_src=0)


def gather_objects(own: T, group: Group = None) -> list[T]:
    """Each rank's `own`, in the order of the ranks."""
    if group is ALONE or not data_parallel.is_distributed():
        return [own]
    found = [own] * dist.get_world_size(group)
    dist.all_gather_object(found, own, group=group)
    return found
