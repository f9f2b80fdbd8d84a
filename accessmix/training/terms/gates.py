"""Stop a term's gradient without leaving the graph, which DDP and compiled code need to stay alike.

Multiplying by a weight of 0 would leave a NaN in the gradient, and `where` doesn't.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accessmix.core.sites import nested
from accessmix.engines import sharding
from accessmix.engines.graphs import unless_traced
from accessmix.engines.module_classes import inside_replicas
from accessmix.losses.chunks import LazyLogits
from accessmix.training import devices

Gate = Tensor | None
"""A boolean that lets gradient pass if it is true. None is a gate that is sure to be open."""


class Gates(NamedTuple):
    inside: Gate = None
    """The gate between the term's value and its copy of the site."""
    outside: Gate = None
    """The gate toward all that learns: the model, the inputs, and the head's and loss's parameters.
    It alone is shut while a term's gradient is first measured."""


def gate_of(weight: float | Tensor) -> Gate:
    """A gate that is shut if `weight` is 0. Making it must not make a GPU wait."""
    if not isinstance(weight, Tensor):
        return None if weight else torch.tensor(False, device="cpu")
    if weight.is_cpu and unless_traced(bool, weight):
        return None
    return weight != 0


def gated(value: Any, gate: Gate) -> Any:
    """`value`, with the gradient of each of its tensors behind `gate`."""
    if gate is None:
        return value
    if isinstance(value, LazyLogits):
        return value.then(lambda logits: gated(logits, gate))
    for leaf in nested.leaves(value):
        if leaf.tensor.requires_grad:
            own = devices.moved(gate, leaf.tensor.device)
            value = nested.replace(value, leaf.address, _gated(leaf.tensor, own))
    return value


def _gated(tensor: Tensor, gate: Tensor) -> Tensor:
    return torch.where(gate, tensor, tensor.detach())


def call(
    function: Callable[..., object],
    args: tuple[object, ...],
    gate: Gate,
    named: Mapping[str, object] | None = None,
) -> object:
    """Call a head or a loss, with the gradients of its own parameters behind `gate`."""
    kwargs = dict(named or {})
    if gate is not None and isinstance(function, nn.Module):
        trained = {name: p for name, p in function.named_parameters() if p.requires_grad}
        is_sharded = sharding.gathers_parameters(function)
        if unless_traced(bool, is_sharded):
            with sharding.replacing_parameters(function, lambda each: _gated(each, gate)):
                return function(*args, **kwargs)
        # A lazy or sharded parameter, or one under DDP, is not what the call will use.
        is_plain = all([type(p) is nn.Parameter for p in trained.values()])
        if trained and is_plain and not is_sharded and inside_replicas(function) is function:
            behind = {name: _gated(parameter, gate) for name, parameter in trained.items()}
            return torch.func.functional_call(function, behind, args, kwargs)
    return function(*args, **kwargs)
