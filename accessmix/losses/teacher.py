"""A teacher's pass, which must leave the student's as it would be alone."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.collect import Collector, Found
from accessmix.core import nested, torch_private
from accessmix.errors import AccessError
from accessmix.untouched import keeping_modes

Call = tuple[tuple[Any, ...], dict[str, Any]]


def put_in_eval(teacher: nn.Module, student: nn.Module) -> None:
    """The modules that both have keep their mode."""
    with keeping_modes(student):
        teacher.eval()


@torch_private.no_graph_from_here
def own_arguments(call: Call) -> Call:
    """A model may change what it is given: an image in place, or a cache."""
    if is_dynamo_compiling() and not any([_is_opaque(node) for node in nested.nodes(call)]):
        for _, address, tensor in nested.leaves(call):
            call = nested.replace(call, address, tensor.detach().clone())
        return call
    return _deep_copy(call)


def _is_opaque(node: Any) -> bool:
    plain = (Tensor, nn.Module, tuple, list, dict, str, int, float, torch.dtype, torch.device)
    return not (
        node is None or isinstance(node, plain) or hasattr(type(node), "__dataclass_fields__")
    )


@torch_private.eager_only
def _deep_copy(call: Call) -> Call:
    nodes = nested.nodes(call)
    ready: dict[int, Any] = {id(node): node for node in nodes if isinstance(node, nn.Module)}
    ready.update({id(node): node.detach().clone() for node in nodes if isinstance(node, Tensor)})
    try:
        return copy.deepcopy(call, ready)
    except (RuntimeError, TypeError) as error:
        raise AccessError(
            f"The teacher needs its own copy of the model's arguments, and one can't be copied: "
            f"{error}. Pass tensors and plain values."
        ) from error


@torch_private.no_graph_of_its_own
def consult(teacher: Collector, call: Call, stop: bool) -> list[Found]:
    training = [module for module in teacher.model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            return teacher(call[0], call[1], stop)[2]
    finally:
        for module in training:
            module.training = True
