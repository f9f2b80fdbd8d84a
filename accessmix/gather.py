"""A differentiable gather across ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.torch_private import eager_only


class _Gather(torch.autograd.Function):
    """A differentiable all_gather of unequal sizes, as in a last batch. torch's refuses those."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, counts: list[int], group: dist.ProcessGroup | None
    ) -> Tensor:
        rank = dist.get_rank(group)
        ctx.own, ctx.group = slice(sum(counts[:rank]), sum(counts[: rank + 1])), group
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.own], None, None


@eager_only
def gather(tensor: Tensor, dim: int = 0, group: dist.ProcessGroup | None = None) -> Tensor:
    """Concatenate every rank's `tensor` along `dim`, in rank order, keeping the graph.

    Every rank has to call it, and to run backward through it. Each gets back the sum of all ranks'
    gradients for its own part; once the ranks have averaged, a loss that all ranks compute on the
    whole has the gradient that one process would get. Sizes along `dim` may differ. With no process
    group it returns `tensor`.

    It is for ranks with different data. Tensor parallelism averages no gradient, so there the sum
    would be too large.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return tensor
    if is_on_mesh(tensor):
        kind = type(tensor).__name__
        raise AccessError(f"gather got a {kind}. Use its own full_tensor(), which keeps the graph.")
    if tensor.dim() == 0:
        raise AccessError("gather can't concatenate scalars. Pass tensor[None].")
    rows = tensor.movedim(dim, 0)
    layouts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(layouts, (list(rows.shape), rows.dtype), group=group)
    if any((shape[1:], dtype) != (layouts[0][0][1:], layouts[0][1]) for shape, dtype in layouts):
        raise AccessError(
            f"gather needs one dtype, and sizes that differ only along dim {dim}, but with that "
            f"dimension first the ranks have {layouts}. Pad or pool the tensors first."
        )
    counts = [shape[0] for shape, _ in layouts]
    gathered: Tensor = _Gather.apply(rows, counts, group)  # type: ignore[no-untyped-call]
    return gathered.movedim(0, dim)
