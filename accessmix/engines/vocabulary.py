"""Sums and choices over the classes of logits, which tensor parallelism may spread over ranks.

A loss that is written with `Classes` never gathers such logits. The ranks exchange only a few
numbers for each token.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from accessmix.engines.tensors import is_on_mesh, whole


class Classes:
    """The last dimension of logits `[tokens, classes]`, all of which this rank holds."""

    def __init__(self, count: int) -> None:
        self.count = count

    def first(self, logits: Tensor, count: int) -> Tensor:
        return logits[..., :count]

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(-1)

    def largest(self, values: Tensor) -> Tensor:
        """Each token's largest value, as `[tokens, 1]` and without a gradient."""
        return values.detach().amax(-1, keepdim=True)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def logsumexp(self, values: Tensor) -> Tensor:
        return values.logsumexp(-1)

    def top(self, values: Tensor, count: int) -> Tensor:
        """The classes of each token's `count` largest values, the largest first."""
        return values.detach().topk(count).indices

    def at(self, values: Tensor, chosen: Tensor) -> Tensor:
        return values.gather(-1, chosen)

    def without(self, values: Tensor, chosen: Tensor) -> Tensor:
        """`values`, with the lowest finite number at the `chosen` classes."""
        return values.scatter(-1, chosen, torch.finfo(values.dtype).min)


class _ShardedClasses(Classes):
    """The classes of a DTensor. Its methods take this rank's columns, as plain tensors."""

    def __init__(self, logits: Any) -> None:
        super().__init__(logits.shape[-1])
        self._mesh = logits.device_mesh
        size = -(-self.count // self._mesh.size())  # That is how `Shard` divides a dimension.
        self._start = min(size * self._mesh.get_local_rank(), self.count)
        self._end = min(self._start + size, self.count)

    def own_columns(self, logits: Any) -> Tensor:
        """This rank's classes of any logits, padded with classes that are ruled out."""
        if has_sharded_classes(logits) and logits.shape[-1] == self.count:
            return logits.to_local()  # type: ignore[no-any-return]
        own = self._for_own_use(whole(logits))[..., self._start : self._end]
        missing = self._end - self._start - own.shape[-1]
        return F.pad(own, (0, missing), value=torch.finfo(own.dtype).min)

    def _over_ranks(self, own: Tensor, operation: str = "sum") -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        parts = DTensor.from_local(own, self._mesh, [Partial(operation)], run_check=False)
        return parts.full_tensor()

    def _for_own_use(self, tensor: Tensor) -> Tensor:
        """A tensor that all ranks have, of whose gradient each rank is going to give a part."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        replica = DTensor.from_local(tensor, self._mesh, [Replicate()], run_check=False)
        return replica.to_local(grad_placements=[Partial()])

    def _numbers(self, like: Tensor) -> Tensor:
        return torch.arange(self._start, self._end, device=like.device)

    def first(self, logits: Tensor, count: int) -> Tensor:
        return logits.masked_fill(self._numbers(logits) >= count, torch.finfo(logits.dtype).min)

    def sum(self, values: Tensor) -> Tensor:
        return self._over_ranks(values.sum(-1))

    def largest(self, values: Tensor) -> Tensor:
        return self._over_ranks(super().largest(values), "max")

    def log_softmax(self, logits: Tensor) -> Tensor:
        shifted = logits - self.largest(logits)
        return shifted - self._for_own_use(self.sum(shifted.exp()).log())[..., None]

    def logsumexp(self, values: Tensor) -> Tensor:
        largest = self.largest(values)
        return self.sum((values - largest).exp()).log() + largest[..., 0]

    def top(self, values: Tensor, count: int) -> Tensor:
        padded = F.pad(values.detach(), (0, count), value=-math.inf)
        best, places = padded.topk(count)
        both = torch.stack([best.double(), (places + self._start).double()])
        of_ranks = [torch.empty_like(both) for _ in range(self._mesh.size())]
        dist.all_gather(of_ranks, both, self._mesh.get_group())
        best, numbers = torch.cat(of_ranks, -1)
        chosen: Tensor = numbers.gather(-1, best.topk(count).indices)
        return chosen.long()

    def at(self, values: Tensor, chosen: Tensor) -> Tensor:
        is_own = (chosen >= self._start) & (chosen < self._end)
        found = values.gather(-1, torch.where(is_own, chosen - self._start, 0))
        return self._over_ranks(torch.where(is_own, found, 0.0))

    def without(self, values: Tensor, chosen: Tensor) -> Tensor:
        is_own = (chosen >= self._start) & (chosen < self._end)
        places = torch.where(is_own, chosen - self._start, values.shape[-1])
        return super().without(F.pad(values, (0, 1)), places)[..., :-1]


def has_sharded_classes(logits: Any) -> bool:
    """Whether `logits` lie on a mesh of one dimension, over which their classes are spread."""
    if not is_on_mesh(logits) or len(logits.placements) != 1:
        return False
    (placement,), ranks = logits.placements, logits.device_mesh.size()
    gives_each_some = (ranks - 1) * -(-logits.shape[-1] // ranks) < logits.shape[-1]
    is_last = getattr(placement, "dim", None) in (-1, logits.dim() - 1)
    return gives_each_some and is_last and type(placement).__name__ == "Shard"


def classes_of(logits: Tensor, *others: Any) -> tuple[Classes, list[Any]]:
    """The classes of `logits`, and this rank's columns of those and of the `others`."""
    if not has_sharded_classes(logits):
        return Classes(logits.shape[-1]), [whole(each) for each in (logits, *others)]
    classes = _ShardedClasses(logits)
    return classes, [
        classes.own_columns(each) if isinstance(each, Tensor) else each
        for each in (logits, *others)
    ]


def taken_apart(logits: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """This rank's columns of sharded logits, and the function that makes logits of some rows."""
    from torch.distributed.tensor import DTensor, Shard

    mesh, count = logits.device_mesh, logits.shape[-1]

    def as_logits(rows: Tensor) -> Tensor:
        shape = torch.Size([*rows.shape[:-1], count])
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            rows, mesh, [Shard(rows.dim() - 1)], run_check=False, shape=shape, stride=strides
        )

    return logits.to_local(), as_logits
