"""A teacher's copy of the arguments, so that its pass leaves the student's as it would be alone."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.capture.collector import Args, Kwargs
from accessmix.core.sites import nested
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError, reworded
from accessmix.training import devices
from accessmix.training.teachers.teacher import Teacher
from accessmix.training.terms.term import Batch


class Arguments(NamedTuple):
    args: Args
    kwargs: Kwargs


@torch_private.no_graph_from_here
def copy_arguments(args: Args, kwargs: Kwargs) -> Arguments:
    """A copy of the arguments, as the student may change an image in place, or a cache."""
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
        raise reworded(
            error,
            f"The teacher needs its own copy of the model's arguments, and one can't be copied: "
            f"{error}. Pass tensors and plain values.",
        ) from None


_HALVES = (torch.float16, torch.bfloat16)


def fitted(
    arguments: Arguments, teacher: nn.Module, student: nn.Module, casts: bool, has_policy: bool
) -> Arguments:
    """The student's `arguments`, on the teacher's device and in its dtype.

    Half precision is widened for a teacher that is wider. With `casts`, floats are narrowed too.
    Only what is on the student's device moves, as a model may want some inputs on the CPU.
    """
    source = devices.device_of(devices.first_parameter(student))
    device = devices.input_device(teacher, source)
    both: Any = (arguments.args, arguments.kwargs)
    for leaf in nested.leaves(both):
        tensor = leaf.tensor
        if device is not None and tensor.device == source and not is_on_mesh(tensor):
            tensor = tensor.to(device)
        if not has_policy and (tensor.dtype in _HALVES or (casts and tensor.is_floating_point())):
            tensor = _in_dtype_of(teacher, tensor, casts)
        if tensor is not leaf.tensor:
            both = nested.replace(both, leaf.address, tensor)
    return Arguments(*both)


def _in_dtype_of(teacher: nn.Module, tensor: Tensor, casts: bool) -> Tensor:
    """`tensor` in the teacher's dtype. One with several dtypes casts itself."""
    first = devices.first_parameter(teacher)
    if first is None or first.dtype == tensor.dtype:
        return tensor
    widens = tensor.dtype in _HALVES and first.dtype in (torch.float32, torch.float64)
    if not (widens or (casts and first.dtype in _HALVES)):
        return tensor
    has_one_dtype = all([each.dtype == first.dtype for each in devices.parameters_of(teacher)])
    return tensor.to(first.dtype) if has_one_dtype else tensor


@torch_private.no_graph_from_here
def arguments_for(
    options: Teacher, students: Arguments | None, given: Batch, copies: bool
) -> Arguments:
    """What a teacher is called with: the student's arguments, or the `inputs` that it names."""
    if options.inputs is None:
        if students is None:
            raise AccessError(
                "The teacher gets the arguments of the model's call, but only parts of the "
                "model were called. Give it its own, with am.Teacher(model, inputs=...)."
            )
        return copy_arguments(students.args, students.kwargs) if copies else students
    for key in options.given_keys():
        if key not in given:
            raise AccessError(
                f"The teacher needs the input {key!r}, which is missing. Give it in "
                "aux_inputs, to collect(), or in the trainer's batches."
            )
    if isinstance(options.inputs, dict):
        return copy_arguments((), {keyword: given[key] for keyword, key in options.inputs.items()})
    return copy_arguments(tuple([given[key] for key in options.inputs]), {})
