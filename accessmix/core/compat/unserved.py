"""Graphs that are kept under a wrapper which the library can't tell of them, as the first FSDP.

Such a wrapper prepares backward from its own outputs. Keeping a tensor does no harm there, and
neither does a loss that the outputs take part in, so the refusal waits for the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from accessmix.core.compat import torch_private, views
from accessmix.core.records import KeptTensor
from accessmix.core.sites import nested
from accessmix.errors import AccessError


class RefusedAtOnce:
    """Marks the record of an attached term, whose head would run outside the wrapper's call."""


class _NeedsOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, outputs: list[Node], message: str) -> Tensor:
        ctx.outputs, ctx.message = outputs, message
        ctx.set_materialize_grads(False)
        return views.with_attributes_of(tensor, tensor.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None and not any(map(torch_private.will_run, ctx.outputs)):
            raise AccessError(ctx.message)
        return gradient, None, None


def refuse_loss_without(outputs: object, records: list[KeptTensor], cause_and_fix: str) -> None:
    """Make a backward pass raise if it reaches one of `records`, and none of `outputs`."""
    nodes = [tensor.grad_fn for tensor in nested.tensors(outputs) if tensor.grad_fn is not None]
    for record in records:
        message = f"A loss on {record.site!r} {cause_and_fix}"
        if isinstance(record, RefusedAtOnce):
            raise AccessError(message)
        record.reroute(_NeedsOutputs.apply(record.tensor, nodes, message))  # type: ignore[no-untyped-call]
