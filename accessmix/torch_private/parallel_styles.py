"""The private names through which tensor parallelism is recognised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.autograd.graph import Node

DTENSOR_PACKAGE = "torch.distributed.tensor"
STYLES_FILE = "torch.distributed.tensor.parallel.style"
DISTRIBUTE_MODULE_FILE = "torch.distributed.tensor._api"

# The autograd functions behind `DTensor.to_local`, and behind Hugging Face's operation that leaves
# a value as it is and sums its gradient over the ranks.
TO_LOCAL = "_ToTorchTensor"
SUM_GRADIENT = "_AllReduceBackward"


def call_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """The hooks that run before the module's `forward`, and then those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def function_of(node: Node) -> type | None:
    """The `torch.autograd.Function` that made `node`; None for one of torch's own operators."""
    return getattr(node, "_forward_cls", None)


def placements_at_to_local(node: Any) -> list[tuple[Any, Any]]:
    """For each dimension of the mesh: the DTensor's placement, and that of its gradient."""
    placements = node.dtensor_spec.placements
    return list(zip(placements, node.grad_placements or placements, strict=True))
