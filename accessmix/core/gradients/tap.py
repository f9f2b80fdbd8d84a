"""`GradientTap`: the kind of tap that is called in backward, with the gradient at a site."""

from __future__ import annotations

import itertools
import threading
import weakref

import torch
from torch import Tensor

from accessmix import torch_private
from accessmix.core.taps import OBSERVE_GRADIENT, Route, SiteRecord, Tap

_route_numbers = itertools.count()
routes_by_number: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()
"""The routes by their numbers, as a compiled backward pass can only be given tensors."""


class GradientRecord(SiteRecord):
    """One firing of a site, whose gradient will come with the same `call_id`."""

    refusal = ""
    """Why no gradient can come, if that is known already."""
    was_frozen = False
    """Whether the tensor needed no gradient, and was made to."""

    def __init__(self, route: Route, key: str, call_id: Tensor) -> None:
        super().__init__(route, key)
        self._call_id = call_id

    @property
    def call_id(self) -> int:
        return int(self._call_id)


class GradientTap(Tap[GradientRecord]):
    """A tap on the gradient at a site. Each firing in the forward pass writes a `GradientRecord`.

    Its two methods run once for each firing in each backward pass, even after the scope has closed.
    They run in eager code, on autograd's thread, so they may change state. A `call_id` counts the
    tap's firings at all of its sites together.
    """

    stage = OBSERVE_GRADIENT
    """The tap's turn: `EDIT_GRADIENT` if its `on_gradient` returns a new gradient."""
    unfreezes = False
    """Whether to make a gradient flow where nothing before the site needs one."""

    def __init__(self) -> None:
        # The count is a tensor, so that a compiled graph can advance it and hand it to backward.
        with torch.inference_mode(False):
            self.call_ids = self.new_cursor(torch.zeros((), dtype=torch.int64, device="cpu"))
        self.thread = threading.get_ident()
        self.first_node = torch_private.next_node_number()

    def on_gradient(self, route: Route, key: str, call_id: int, gradient: Tensor) -> Tensor | None:
        """Take a site's gradient, and return the one to go on with, or None for the same one."""
        raise NotImplementedError

    def on_refusal(self, route: Route, key: str, call_id: int, refusal: str) -> None:
        """Learn why a gradient can't be seen in an unchanged run. Any that comes is incomplete."""
        raise NotImplementedError

    def prepare(self, routes: list[Route]) -> None:
        with torch.inference_mode(False):
            for route in routes:
                number = next(_route_numbers)
                routes_by_number[number] = route
                route.number = torch.tensor(number, device="cpu")

    def outlives_passes(self, tensor: Tensor) -> bool:
        """Whether later passes may use `tensor` too, so that a hook on it would see them."""
        if tensor.grad_fn is None:
            return True
        is_comparable = self.thread == threading.get_ident()
        return is_comparable and torch_private.node_number(tensor.grad_fn) < self.first_node
