"""A teacher's copy of the arguments. Its pass must leave the student's as it would be alone."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.collector import Args, Kwargs
from accessmix.core.compat import torch_private
from accessmix.core.sites import nested
from accessmix.errors import AccessError


class Arguments(NamedTuple):
    args: Args
    kwargs: Kwargs


@torch_private.no_graph_from_here
def copy_arguments(args: Args, kwargs: Kwargs) -> Arguments:
    """The student may change what it is given, such as an image in place, or a cache."""
    both = (args, kwargs)
    if not is_dynamo_compiling() or any([_is_opaque(node) for node in nested.nodes(both)]):
        return _deep_copy(Arguments(args, kwargs))
    for leaf in nested.leaves(both):
        both = nested.replace(both, leaf.address, leaf.tensor.detach().clone())
    return Arguments(*both)


def _is_opaque(node: object) -> bool:
    plain = (Tensor, nn.Module, tuple, list, dict, str, int, float, torch.dtype, torch.device)
    return not (
        node is None or isinstance(node, plain) or hasattr(type(node), "__dataclass_fields__")
    )


@torch_private.eager_only
def _deep_copy(arguments: Arguments) -> Arguments:
    nodes = nested.nodes(arguments)
    ready: dict[int, object] = {id(node): node for node in nodes if isinstance(node, nn.Module)}
    ready.update({id(node): node.detach().clone() for node in nodes if isinstance(node, Tensor)})
    try:
        return copy.deepcopy(arguments, ready)
    except (RuntimeError, TypeError) as error:
        raise AccessError(
            f"The teacher needs its own copy of the model's arguments, and one can't be copied: "
            f"{error}. Pass tensors and plain values."
        ) from error
