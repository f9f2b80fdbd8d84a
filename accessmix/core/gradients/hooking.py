"""Put a tap's hook on the tensor at a site.

The hook goes on the model's own tensor, so it sees all uses of that tensor, and changes nothing.
Where only one branch is to count, the model goes on with an alias, and the hook goes on that.

These functions need autograd's real objects, which Dynamo doesn't have. So Dynamo puts their calls
into its graph whole, and they run when AOTAutograd derives the backward pass from it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.gradients import frozen
from accessmix.core.gradients.tap import GradientTap, routes_by_number
from accessmix.core.log import Record
from accessmix.core.state import here
from accessmix.core.taps import EDIT_GRADIENT, Route
from accessmix.engines import graphs, views
from accessmix.engines.tensor_hooks import Listener, weight_pass
from accessmix.engines.tensors import NO_GRADIENT_IN_GRAPHS, is_dense, is_on_mesh, is_strided_nested
from accessmix.engines.views import refuse_if_used
from accessmix.errors import AccessError

Target = Literal["own", "own unless passed on", "new alias", "as it is"]
"""Where the hook goes. It is text and not an enum, because a graph holds only plain constants.

"own" is the model's own tensor. With "own unless passed on", an input that the module returns gets
a new alias. "as it is" is for an alias that another tap at the same site has made.
"""

_USED_IN_GRAPH = (
    "it is an output of compiled code that uses it too, and those uses can't be seen from outside. "
    "Select the layer inside that makes it, or compile a module around this one"
)
_RETURNED_TWICE = (
    "the module returns one of its inputs twice, and another gradient site has made two tensors of "
    "it. Leave out the sites at the module's inputs and inside it"
)

_firings_in_graphs = itertools.count()


def hook_site(
    route: Route,
    key: str,
    call_id: Tensor,
    tensor: Tensor,
    target: Target,
    inputs: list[Tensor],
    outputs: list[Tensor],
) -> Tensor:
    """Hook the gradient of `tensor`, and return the tensor that the model goes on with.

    If the site is a module's output, `inputs` and `outputs` are all the tensors of that call.
    """
    if not is_dynamo_compiling():
        listener = EagerListener(route, key, int(call_id))
        return _hook_eagerly(listener, _Place(tensor, target, inputs, outputs))
    if is_on_mesh(tensor):
        raise AccessError(NO_GRADIENT_IN_GRAPHS.format(route.site(key)))
    here.state.log.write(_KeepRouteAlive(route))
    edits = route.tap.stage == EDIT_GRADIENT
    firing = prepare_graph()
    place = (tensor, target, inputs, outputs)
    return _hook_in_graph(place, route.number, key, call_id, graphs.effect, edits, firing)


@torch_private.run_while_tracing
def prepare_graph() -> int:
    """Prepare the traced graph for a function that needs autograd, and return a new number."""
    torch_private.keep_whole_in_graphs(
        _hook_in_graph, frozen.unfreeze, frozen.share_history, views.after_call, views.end_of_graph
    )
    torch_private.end_traced_graph_with(views.end_of_graph)
    return next(_firings_in_graphs)


class _Place(NamedTuple):
    """The arguments of `hook_site` that decide where the hook goes."""

    tensor: Tensor
    target: Target
    inputs: list[Tensor]
    outputs: list[Tensor]


def _hook_eagerly(listener: EagerListener, place: _Place) -> Tensor:
    # A recomputation meets its checkpoint's inputs again, and must not add a second listener. An
    # edit is made once for a tensor, however often the site returns it.
    route = listener.route
    listener_key = route if listener.edits else (route, listener.key, listener.call_id)
    own = _own_tensor(place)
    if (
        own is not None
        and place.target == "own unless passed on"
        and listener.tap.outlives_passes(own)
    ):
        own = None
    if own is not None and place.outputs:
        _refuse_if_used_in_graph(listener, torch_private.base_of(own))
    return _listen(listener, listener_key, place, own)


def _refuse_if_used_in_graph(listener: Listener, tensor: Tensor) -> None:
    """Refuse an output of a compiled graph that uses it too. A hook sees none of those uses."""
    positions = torch_private.outputs_computed_from(tensor)

    def before_graph(gradients: tuple[Tensor | None, ...]) -> None:
        if any(gradients[position] is not None for position in positions):
            listener.refuse(_USED_IN_GRAPH)

    if positions and tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(before_graph)


def _hook_in_graph(
    fields: tuple[Tensor, Target, list[Tensor], list[Tensor]],
    route: Tensor,
    key: str,
    call_id: Tensor,
    effect: Tensor,
    edits: bool,
    firing: int,
) -> Tensor:
    place = _Place(*fields)
    if not place.tensor.requires_grad:
        return place.tensor
    if torch_private.in_autograd_trace():
        listener = TracedListener(route, key, call_id, effect, edits)
        return _listen(listener, (id(route),) if edits else firing, place, _own_tensor(place))
    if torch_private.in_shape_propagation():  # Dynamo only has to learn whether it is an alias.
        return place.tensor if _own_tensor(place) is not None else _alias(place.tensor)
    return _hook_eagerly(eager_listener(route, key, call_id), place)


def _own_tensor(place: _Place) -> Tensor | None:
    """The model's own tensor, if the hook belongs there."""
    tensor, target, inputs, _ = place
    if target in ("new alias", "as it is"):
        return tensor if target == "as it is" else None
    own, chain = views.widest_alias(tensor), views.alias_chain(tensor)
    is_passed_on = target != "own" and any(each is other for each in chain for other in inputs)
    # A leaf's hook would outlive the pass, and see the sum of all passes. The inputs of a graph
    # that is being traced are its leaves.
    is_leaf = own.grad_fn is None or (target != "own" and torch_private.is_traced_input(own))
    return None if is_passed_on or is_leaf else own


def _listen(
    listener: Listener, listener_key: Hashable, place: _Place, own: Tensor | None
) -> Tensor:
    result = place.tensor
    if own is None:
        source = views.alias_chain(result)[-1]
        if any(t is not result and views.alias_chain(t)[-1] is source for t in place.outputs):
            listener.refuse(_RETURNED_TWICE)
        own = result = _alias(result)
    elif place.target != "as it is":
        for bypassed in views.bypassing_aliases(own):
            refuse_if_used(bypassed, listener)
    others = [tensor for tensor in place.inputs if tensor is not own]
    views.hook_on(own, others).listeners.setdefault(listener_key, listener)
    return result


def _alias(tensor: Tensor) -> Tensor:
    if is_dense(tensor):
        return views.make_alias(tensor)
    if is_strided_nested(tensor):  # It can pass through no custom autograd function.
        return torch.ops.aten.alias(tensor)  # type: ignore[no-any-return]
    return _Branch.apply(tensor)  # type: ignore[no-any-return,no-untyped-call]


class _Branch(torch.autograd.Function):
    """An alias for the sparse and nested tensors that can't be viewed."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> Tensor:
        return gradient


class _KeepRouteAlive(Record):
    """A record that keeps a route alive, as compiled backward finds it by number in a weak dict.

    Storing the route on the graph's autograd node lets it outlive the scope. That node is reached
    through an extra output of the graph.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self.output = frozen.anchor.clone()

    def deliver(self, log: object, is_repeat: bool) -> None:
        if self.output.grad_fn is not None:
            metadata: dict[str, list[Route]] = self.output.grad_fn.metadata  # type: ignore[assignment]
            metadata.setdefault("accessmix_routes", []).append(self.route)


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
    """A listener that runs once, as AOTAutograd traces, and leaves an operator to call the tap."""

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


graphs.define(
    "gradient(Tensor gradient, Tensor route, str key, Tensor call_id, str refusal) -> Tensor",
    _gradient,
    lambda gradient, *_: gradient.new_empty(gradient.shape),
)
graphs.define(
    "refuse_gradient(Tensor(a!) effect, Tensor route, str key, Tensor call_id, str refusal) -> ()",
    _refuse,
    lambda *_: None,
)
