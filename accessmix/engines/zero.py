"""The parameters that DeepSpeed's ZeRO manages.

From stage 1, the optimiser trains a float32 copy of each parameter, and overwrites the parameter
with it after each step. At stage 3 the parameter itself is empty, except while its module runs.
They are known by DeepSpeed's attributes on them, so that it is imported only where it is in use.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from accessmix.engines.tensors import is_dtensor
from accessmix.torch_private import own_parameters


def is_in_use() -> bool:
    return "deepspeed" in sys.modules


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def has_partitioned_parameters(model: nn.Module) -> bool:
    return any([is_partitioned(parameter) for parameter in model.parameters()])


def is_trained_by_zero(parameter: Tensor) -> bool:
    optimizer = getattr(parameter, "_z3_optimizer", None)
    if optimizer is None:
        return hasattr(parameter, "_hp_mapping")
    return optimizer.get_param_id(parameter) in optimizer.grad_position


def gathers_for_itself(model: nn.Module) -> bool:
    """`zero.Init` only partitions. The hooks that gather come with `deepspeed.initialize`."""
    return "pre_bwd_fn" in vars(model)


def shape_of(tensor: Tensor) -> torch.Size:
    shape: torch.Size = getattr(tensor, "ds_shape", tensor.shape)
    return shape


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, detached."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[union-attr]


def whole(tensor: Tensor) -> Tensor:
    """The values, detached. For a partitioned parameter, all ranks have to call it."""
    parameter: Any = tensor
    status = parameter.ds_status.name if is_partitioned(tensor) else "AVAILABLE"
    if status == "AVAILABLE":
        return tensor.detach()
    if status == "NOT_AVAILABLE":
        with _gathered(tensor, modifier_rank=None):
            return tensor.detach()
    # DeepSpeed is fetching it ahead, as it does at the end of an evaluation, and must go on.
    own, group = parameter.ds_tensor.to(tensor.device), parameter.ds_process_group
    parts = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(group))]
    torch.distributed.all_gather(parts, own, group)
    return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)


def _gathered(parameter: Tensor, modifier_rank: int | None) -> Any:
    zero = importlib.import_module("deepspeed").zero
    return zero.GatheredParameters([parameter], modifier_rank=modifier_rank)


@torch.no_grad()
def overwrite(parameter: Tensor, values: Tensor) -> None:
    """Set a parameter, and the optimiser's copy of it. All ranks have to call it."""
    values = values.to(parameter.device)
    # A parameter that is being fetched ahead can't be gathered, and needn't be if it is right.
    if not torch.equal(whole(parameter), values.to(parameter.dtype)):
        with _gathered(parameter, modifier_rank=0):
            parameter.copy_(values)
    if is_trained_by_zero(parameter):
        _overwrite_optimisers_copy(parameter, values)


def _overwrite_optimisers_copy(parameter: Any, values: Tensor) -> None:
    utils = importlib.import_module("deepspeed.utils")
    if is_partitioned(parameter):
        # DeepSpeed can't set the whole copy if the parts are uneven, so each rank sets its own.
        precise, write = utils.safe_get_local_fp32_param(parameter), utils.safe_set_local_fp32_param
        start = len(precise) * torch.distributed.get_rank(parameter.ds_process_group)
        values = values.flatten()[start : start + len(precise)]
        values = nn.functional.pad(values, (0, len(precise) - len(values)))
    else:
        precise, write = utils.safe_get_full_fp32_param(parameter), utils.safe_set_full_fp32_param
    values = values.to(precise.device)
    # After `load_checkpoint`, the copy has digits that a file in half precision has lost.
    write(parameter, torch.where(precise.to(values.dtype) == values, precise, values.float()))


@contextlib.contextmanager
def replacing_parameters(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Have each layer run with `replace(parameter)`, which is asked for when the layer is called.

    `torch.func.functional_call` would ask before ZeRO-3 or FSDP has gathered the parameter.
    """
    originals: dict[int, list[tuple[dict[str, Tensor | None], str, Tensor]]] = {}

    def before(layer: nn.Module, _: object) -> None:
        # MultiheadAttention uses the weights of its child without calling that.
        owners = list(layer.modules()) if isinstance(layer, nn.MultiheadAttention) else [layer]
        for parameters in map(own_parameters, owners):
            for name, parameter in list(parameters.items()):
                if isinstance(parameter, nn.Parameter):
                    originals.setdefault(id(layer), []).append((parameters, name, parameter))
                    parameters[name] = replace(parameter)

    def restore(key: int) -> None:
        for parameters, name, parameter in originals.pop(key, []):
            parameters[name] = parameter

    def after(layer: nn.Module, *_: object) -> None:
        restore(id(layer))

    def restore_all() -> None:
        for key in list(originals):  # An error, or `stop`, has cut these calls short.
            restore(key)

    with contextlib.ExitStack() as stack:
        stack.callback(restore_all)
        for layer in model.modules():
            if own_parameters(layer):
                # These run after the hook that gathers, and before the one that frees.
                stack.enter_context(layer.register_forward_pre_hook(before))
                stack.enter_context(layer.register_forward_hook(after, prepend=True))
        yield


@contextlib.contextmanager
def gathering_on_read(model: nn.Module) -> Iterator[None]:
    """Have ZeRO-3 gather a parameter that is read with no call of its module.

    An engine does that only until its model's forward hooks have run.
    """
    tables: list[Any] = [own_parameters(each) for each in model.modules()] if is_in_use() else []
    tables = [table for table in tables if getattr(table, "_in_forward", None) is False]
    try:
        for table in tables:
            table._in_forward = True
        yield
    finally:
        for table in tables:
            table._in_forward = False


def runnable(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let a model that `zero.Init` has built run without gradients, even if it has no engine."""
    may_be_partitioned = not torch.compiler.is_dynamo_compiling() and is_in_use()
    is_partial = may_be_partitioned and has_partitioned_parameters(model)
    if is_partial and not any(map(gathers_for_itself, model.modules())):
        return replacing_parameters(model, whole)
    return contextlib.nullcontext()
