"""From a tensor's hook to a tap: directly in eager code, and through an operator in a graph."""

from __future__ import annotations

import torch
from torch import Tensor

from accessmix.core.compat import operators, torch_private
from accessmix.core.compat.tensor_hooks import Listener, weight_pass
from accessmix.core.gradients.tap import GradientTap, routes_by_number
from accessmix.core.taps import EDIT_GRADIENT, Route

_VECTORISED = "backward was vectorised, so it had many gradients at once. Run it once for each"


class EagerListener(Listener):
    def __init__(self, route: Route, key: str, call_id: int) -> None:
        assert isinstance(route.tap, GradientTap)
        self.route, self.tap, self.key, self.call_id = route, route.tap, key, call_id
        self.edits = self.replaces_gradient = route.tap.stage == EDIT_GRADIENT

    @torch_private.no_graph_from_here
    def on_gradient(self, gradient: Tensor, refusal: str = "") -> Tensor:
        if not self.edits and torch_private.is_batched(gradient):
            refusal = _VECTORISED
        if refusal:
            self.refuse(refusal)
            return gradient
        self.tap.log.drain()  # The record of this call may still be where compiled code left it.
        replacement = self.tap.on_gradient(self.route, self.key, self.call_id, gradient)
        return gradient if replacement is None else replacement

    def refuse(self, refusal: str) -> None:
        self.tap.on_refusal(self.route, self.key, self.call_id, refusal)


class TracedListener(Listener):
    """Runs once, while AOTAutograd traces, and leaves an operator that calls the tap each time."""

    replaces_gradient = True

    def __init__(
        self, route: Tensor, key: str, call_id: Tensor, effect: Tensor, edits: bool
    ) -> None:
        self.call = (route, key, call_id)
        self.effect = effect
        self.edits = edits

    def on_gradient(self, gradient: Tensor, refusal: str = "") -> Tensor:
        result: Tensor = torch.ops.accessmix.gradient(gradient, *self.call, refusal)
        return result

    def refuse(self, refusal: str) -> None:
        torch.ops.accessmix.refuse_gradient(self.effect, *self.call, refusal)


def eager_listener(route: Tensor, key: str, call_id: Tensor) -> EagerListener:
    return EagerListener(routes_by_number[int(route)], key, int(call_id))


def _gradient(gradient: Tensor, route: Tensor, key: str, call_id: Tensor, refusal: str) -> Tensor:
    listener = eager_listener(route, key, call_id)
    # In a weight pass the whole graph runs again, so its edits are needed and its observers not.
    is_repeat = weight_pass.is_running and not listener.edits
    result = gradient if is_repeat else listener.on_gradient(gradient, refusal)
    return result.clone(memory_format=torch.contiguous_format)


def _refuse(effect: Tensor, route: Tensor, key: str, call_id: Tensor, refusal: str) -> None:
    eager_listener(route, key, call_id).refuse(refusal)


operators.define(
    "gradient(Tensor gradient, Tensor route, str key, Tensor call_id, str refusal) -> Tensor",
    _gradient,
    lambda gradient, *_: gradient.new_empty(gradient.shape),
)
operators.define(
    "refuse_gradient(Tensor(a!) effect, Tensor route, str key, Tensor call_id, str refusal) -> ()",
    _refuse,
    lambda *_: None,
)
