"""Taps on the gradient at a site: a node in the graph that calls the tap during backward.

Each call of a site draws a ticket, which pairs it with its gradient. A ticket is a tensor, so that
a compiled graph can draw one and hand it to the operator in its backward pass.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix.core import compile, torch_private
from accessmix.core.discarded import discarded_error, is_discarded
from accessmix.core.selectors import INPUT, REGISTERED
from accessmix.core.state import Clock, Log, Record, here
from accessmix.core.taps import OBSERVE_GRADIENT, Route, Tap
from accessmix.errors import AccessError

_CALL_BITS = 32  # A ticket is its route's number, then the count of the route's calls.
_numbers = itertools.count()
_routes: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()

# An extra input that makes the node's output require a gradient, in a frozen model too.
with torch.inference_mode(False):
    _anchor = torch.zeros((), device="cpu", requires_grad=True)


class GradientTap(Tap):
    """Its inbox gets a record for each call: the ticket, and in `extra` why none can arrive."""

    rank = OBSERVE_GRADIENT
    prefers_hook = False  # Where it can, observe an output's own tensor and pass on no other.
    unfreezes = True  # Make a gradient flow where nothing before the site requires one.

    def on_gradient(self, route: Route, key: str, ticket: int, gradient: Tensor) -> Tensor | None:
        """Runs in eager code, on autograd's thread. Returns the gradient to go on with, or None."""
        raise NotImplementedError

    def prepare(self, routes: list[Route]) -> list[Clock]:
        with torch.inference_mode(False):
            for route in routes:
                number = next(_numbers)
                _routes[number] = route
                route.tickets = Clock(torch.tensor(number << _CALL_BITS, device="cpu"))
        return [route.tickets for route in routes]

    def apply(self, route: Route, key: str, tensor: Tensor) -> Tensor | None:
        differentiable = tensor.is_floating_point() or tensor.is_complex()
        record = Record(route, key, route.tickets.now)
        route.tickets.set(record.tensor + 1)
        if not differentiable:
            record.extra = "its dtype is not a floating-point one"
        elif not (torch.is_grad_enabled() or here.state.in_reentrant_checkpoint):
            record.extra = "the forward pass ran under no_grad or inference_mode"
        log = here.state.log
        log.write(record)
        if record.extra or not torch.is_grad_enabled():
            return None
        if not (tensor.requires_grad or self.unfreezes):
            return None
        if route.kind == REGISTERED and is_discarded():
            self._hook(route, key, record.tensor, tensor)
            return None
        if not is_dynamo_compiling():
            if self.prefers_hook and route.kind != INPUT and _can_hook(tensor):
                self._hook(route, key, record.tensor, tensor)
                return None
            # A module may change its input in place, which has to be told from the caller's tensor.
            passed = tensor.clone() if route.kind == INPUT else tensor
            return _Node.apply(passed, _anchor, route, key, int(record.tensor))  # type: ignore[no-any-return,no-untyped-call]
        if hasattr(tensor, "placements"):
            raise AccessError(
                f"The gradient of the DTensor at {route.site(key)!r} can't be reached inside "
                "compiled code. Select the output of the compiled block, or run it uncompiled."
            )
        keeper = Record(_keeper, key, _anchor.clone())
        keeper.extra = route
        log.write(keeper)
        return _TracedNode.apply(tensor, _anchor, record.tensor, key)  # type: ignore[no-any-return,no-untyped-call]

    def _hook(self, route: Route, key: str, ticket: Tensor, tensor: Tensor) -> None:
        """Observe the model's own tensor."""
        if self.rank != OBSERVE_GRADIENT or is_dynamo_compiling() or tensor.grad_fn is None:
            raise discarded_error(route.site(key), "its gradient can't be reached")
        # A view that is changed in place takes part of its gradient by another way.
        alias = tensor.detach() if torch_private.is_view(tensor) else None
        version = torch_private.version(tensor)

        def hook(gradient: Tensor | None) -> None:
            if alias is not None and torch_private.version(alias) != version:
                raise discarded_error(route.site(key), "part of its gradient would be missed")
            _arrive(route, key, int(ticket), gradient)

        tensor.register_hook(hook)


def _can_hook(tensor: Tensor) -> bool:
    """A leaf's hook would outlive the pass, and an in-place operation bypasses a view's."""
    return tensor.grad_fn is not None and not torch_private.is_view(tensor)


@torch_private.no_graph_from_here
def _arrive(route: Route, key: str, ticket: int, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    tap = route.tap
    assert isinstance(tap, GradientTap)
    tap.log.drain()
    replacement = tap.on_gradient(route, key, ticket, gradient)
    return gradient if replacement is None else replacement


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, anchor: Tensor, route: Route, key: str, ticket: int
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call = (route, key, ticket)
        # Neither a copy nor a view: an in-place operation on a view would bypass this node.
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        route, key, ticket = ctx.call
        return _arrive(route, key, ticket, gradient), None, None, None, None


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, ticket: Tensor, key: str) -> Tensor:
        ctx.save_for_backward(ticket)
        ctx.key = key
        return compile.lasting_copy(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The anchor's gradient keeps the operator from being dead code.
        gradient, zero = torch.ops.accessmix.gradient(gradient, ctx.saved_tensors[0], ctx.key)
        return gradient, zero, None, None


class _Keeper:
    """Has a compiled graph's backward node keep alive the routes that its tickets name."""

    def receive(self, record: Record, log: Log) -> None:
        if record.tensor.grad_fn is not None:
            record.tensor.grad_fn.metadata.setdefault("accessmix", []).append(record.extra)

    def describe(self, record: Record) -> str:
        return record.key


_keeper = _Keeper()


def _gradient_operator(gradient: Tensor, ticket: Tensor, key: str) -> tuple[Tensor, Tensor]:
    result = _arrive(_routes[int(ticket) >> _CALL_BITS], key, int(ticket), gradient)
    assert result is not None
    return result.clone(memory_format=torch.contiguous_format), torch.zeros_like(_anchor)


def _gradient_shapes(gradient: Tensor, ticket: Tensor, key: str) -> tuple[Tensor, Tensor]:
    return gradient.new_empty(gradient.shape), ticket.new_empty((), dtype=_anchor.dtype)


compile.define(
    "gradient(Tensor gradient, Tensor ticket, str key) -> (Tensor, Tensor)",
    _gradient_operator,
    _gradient_shapes,
)
