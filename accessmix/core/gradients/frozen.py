"""Gradients in a frozen model: a tensor that needs none is made to need one."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from accessmix import torch_private
from accessmix.core.sites.tree import Tree
from accessmix.engines import graphs, views
from accessmix.engines.tensors import is_strided_nested
from accessmix.errors import reworded

with torch.inference_mode(False):
    anchor = torch.zeros((), device="cpu", requires_grad=True)
    """An extra input of `_Unfreeze`, which makes its output need a gradient."""

_NEEDS_NO_GRADIENT = (
    "can only change requires_grad flags of leaf variables",
    "Can't call numpy() on Tensor that requires grad",
    "with out=... arguments don't support automatic differentiation",
    "Autograd not support dtype",
)


class _Unfreeze(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, anchor: Tensor, in_place: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        if in_place:
            ctx.mark_dirty(tensor)
            return tensor
        return tensor.detach()  # It shares the memory, so a change in place reaches both.

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None or not torch_private.in_autograd_trace():
            return None, None, None
        # A compiled graph only computes what some input's gradient depends on.
        return None, torch.ops.accessmix.zero_after(gradient), None

    @staticmethod
    def jvp(ctx: FunctionCtx, tangent: Tensor, *_: object) -> Tensor:
        return tangent


graphs.define(
    "zero_after(Tensor gradient) -> Tensor",
    lambda gradient: torch.zeros_like(anchor),
    lambda gradient: gradient.new_empty((), dtype=anchor.dtype, device="cpu"),
)


def unfreeze(tensor: Tensor, anchor: Tensor, in_place: bool) -> Tensor:
    """A tensor with the memory of `tensor` that needs a gradient: if `in_place`, that one."""
    if tensor.requires_grad:
        return tensor
    if is_strided_nested(tensor):  # It can pass through no custom autograd function.
        return tensor.detach().requires_grad_().clone()
    if in_place and not tensor.is_inference():
        # torch refuses this for some views, such as the parts of a `split`.
        with contextlib.suppress(RuntimeError), torch_private.keeping_version(tensor):
            return _Unfreeze.apply(tensor, anchor, True)  # type: ignore[no-any-return,no-untyped-call]
    result = _Unfreeze.apply(tensor, anchor, False)  # type: ignore[no-untyped-call]
    return views.with_attributes_of(tensor, result)


def share_history(original: Tensor, unfrozen: Tensor) -> None:
    """Give `original` the graph of `unfrozen`, whose change in place gave it only the values."""
    with torch_private.keeping_version(original):
        original.copy_(unfrozen)


def explain(error: BaseException, site: str) -> None:
    """Raise our own error if torch's `error` is at something that only a frozen tensor allows."""
    if type(error) is RuntimeError and any(text in str(error) for text in _NEEDS_NO_GRADIENT):
        raise reworded(
            error,
            f"grad=True made the frozen tensor at {site!r} need a gradient, and the code after it "
            f"only works on one that doesn't: {error} Select a site after that code.",
        ) from None


class BufferGuard:
    """Detaches the buffers that have a graph only because a tensor before them was unfrozen."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for _, module in Tree(model).modules().values()]
        self._before = {
            id(buffer): buffer
            for module in self._layers
            for buffer in torch_private.own_buffers(module).values()
            if buffer is not None and not buffer.requires_grad
        }

    def detach(self) -> None:
        for module in self._layers:
            buffers = torch_private.own_buffers(module)
            for name, buffer in list(buffers.items()):
                if buffer is None or not _only_reaches_anchor(buffer.grad_fn):
                    continue
                if id(buffer) in self._before and not torch_private.is_view(buffer):
                    buffer.detach_()
                else:  # The pass has assigned it, and may have returned the same tensor.
                    buffers[name] = buffer.detach()


def _only_reaches_anchor(start: Node | None) -> bool:
    waiting, seen = [start], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if getattr(node, "variable", anchor) is not anchor:
                return False
            waiting += [following for following, _ in node.next_functions]
    return start is not None
