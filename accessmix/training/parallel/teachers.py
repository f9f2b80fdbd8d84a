"""A teacher beside a sharded student is sharded as that is, and so is a moving average."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.log import Stop
from accessmix.core.sites.tree import Tree
from accessmix.core.state import here
from accessmix.engines import deepspeed, sharding
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError
from accessmix.torch_private import own_parameters
from accessmix.training import devices


def refuse_copy(student: nn.Module) -> None:
    if is_spread(student) or any(map(is_on_mesh, student.parameters())):
        raise AccessError(
            "A sharded model can't be copied. Give it its teacher before you shard it, and before "
            "you call parallelize_module."
        )


def is_spread(student: nn.Module) -> bool:
    """Whether an engine has sharded `student`, or a part of it."""
    return any(sharding.is_sharded(m) or deepspeed.gathers_for_itself(m) for m in student.modules())


def shard_like(teacher: nn.Module, student: nn.Module) -> None:
    """Shard `teacher` over the ranks of a student that `is_spread`, unless its owner has placed it.

    Its blocks go to the device one at a time, so it never has to fit there whole.
    """
    modules, parameters = list(devices.modules_of(teacher)), list(devices.parameters_of(teacher))
    students = set(map(id, student.parameters())) | set(map(id, student.modules()))
    is_placed = any(hasattr(m, "_hf_hook") or sharding.is_sharded(m) for m in modules) or any(
        type(each) is not nn.Parameter or sharding.is_empty(each) for each in parameters
    )
    is_shared = any(id(p) in students for p in parameters) or any(
        id(module) in students and own_parameters(module) for module in modules
    )
    layouts = [torch_private.fsdp_layout(m) for m in student.modules() if sharding.is_sharded(m)]
    layout = next(filter(None, layouts), None)
    partitioned = next(filter(sharding.is_empty, student.parameters()), None)
    if is_placed or is_shared or not parameters or not (layout or partitioned is not None):
        _follow_to_accelerator(teacher, student)
    elif layout:
        _fully_shard(Tree(teacher).root, *layout)
    else:
        deepspeed.partition(teacher, like=partitioned)
        for module in modules:  # DeepSpeed has moved only the parameters.
            torch_private.own_buffers(module).update(
                {n: b.to(partitioned.device) for n, b in module.named_buffers(recurse=False)}  # type: ignore[union-attr]
            )


def _fully_shard(teacher: nn.Module, mesh: Any, offload_policy: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    parameters = [each for _, each in teacher.named_parameters(remove_duplicate=False)]
    uses = collections.Counter(map(id, parameters))
    dtype = max(parameters, key=Tensor.numel).dtype
    # FSDP takes no scalar and no mixture of dtypes. Such parameters are few and small.
    ignored = {p for p in parameters if p.dim() == 0 or p.dtype != dtype or not p.is_contiguous()}
    for parameter in ignored:
        parameter.data = parameter.data.to(mesh.device_type)
    options = {"mesh": mesh, "offload_policy": offload_policy, "ignored_params": ignored}
    for block in sharding.blocks_of(teacher):
        own = collections.Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        if own and all(uses[key] == count for key, count in own.items()):  # None is tied elsewhere.
            fully_shard(block, reshard_after_forward=True, **options)
    fully_shard(teacher, reshard_after_forward=True, **options)


def _follow_to_accelerator(teacher: nn.Module, student: nn.Module) -> None:
    """An engine moves the student's parameters by itself, and would leave a teacher behind."""
    device = devices.device_of(devices.first_parameter(student))
    tensors = [*devices.parameters_of(teacher), *teacher.buffers()]
    is_on_cpu = all(each.is_cpu and not is_on_mesh(each) for each in tensors)
    has_hooks = any(hasattr(each, "_hf_hook") for each in devices.modules_of(teacher))
    if device is not None and device.type not in ("meta", "cpu") and is_on_cpu and not has_hooks:
        teacher.to(device)


@contextlib.contextmanager
def able_to_stop(teacher: nn.Module) -> Iterator[None]:
    """Let a sharded teacher stop between its blocks. FSDP still has to end the root's call."""
    root = Tree(teacher).root
    forward = root.forward

    def until_stopped(*args: Any, **kwargs: Any) -> Any:
        calls = here.state.log.wrapper_calls
        calls.pop(torch_private.fsdp_state_id(root), None)  # No graph is kept that it has to know.
        with contextlib.suppress(Stop):  # The scope raises it again when the root has returned.
            return forward(*args, **kwargs)

    with sharding.attribute_set(root, "forward", functools.update_wrapper(until_stopped, forward)):
        yield
