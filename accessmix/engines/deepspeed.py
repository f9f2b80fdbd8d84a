"""DeepSpeed: the calls of its engine, and the parameters that its ZeRO manages.

Captured tensors count as outputs of the engine, and of each module under ZeRO-3. The engine learns
that backward has begun from hooks on its outputs, and ZeRO-3 gathers a module's parameters for
backward when the gradient reaches that module's outputs. A loss on a tensor from inside would pass
both by.

From stage 1, the optimiser trains a float32 copy of each parameter, and overwrites the parameter
with it after each step. At stage 3 the parameter itself is empty, except while its module runs.
Such parameters are known by their attributes, so that DeepSpeed is imported only where it is used.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.core.state import here
from accessmix.engines import data_parallel
from accessmix.engines.data_parallel import Method, WrapperPatch, kept_during_call
from accessmix.engines.patch import Override, wrap
from accessmix.errors import AccessError
from accessmix.torch_private import own_parameters

ENGINE_MODULE = "deepspeed.runtime.engine"
_TESTED_VERSION = "0.20"
_ZERO_3_MODULE = "deepspeed.runtime.zero.parameter_offload"

_engines_by_id: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_joined_outputs: dict[int, object] = {}
"""What an engine's call is to return. The function that hooks the outputs can't replace them."""
_lacks: list[str] = []
"""The functions that the library would patch, and this version of DeepSpeed doesn't have."""


def running_engine() -> Any:
    """The innermost engine whose call began while a scope was open; None if there is none."""
    calls = [key for key in here.state.log.wrapper_calls if isinstance(key, int)]
    return next((_engines_by_id[key] for key in reversed(calls) if key in _engines_by_id), None)


@torch_private.no_graph_of_its_own
def _call_engine(original: Method, engine: nn.Module, /, *args: object, **kwargs: object) -> object:
    log = here.state.log
    _engines_by_id[id(engine)] = engine
    log.begin_wrapper_call(id(engine))
    try:
        output = original(engine, *args, **kwargs)
        output = _joined_outputs.get(id(engine), output)
        if _lacks:
            _refuse_loss_without(output, engine)
    finally:
        log.wrapper_calls.pop(id(engine), None)
        _joined_outputs.pop(id(engine), None)
    log.stop_if_due()
    return output


@torch_private.eager_only
def _refuse_loss_without(output: object, engine: nn.Module) -> None:
    # Older versions scale the loss itself. A newer one may scale only what reaches its outputs.
    is_older = TorchVersion(sys.modules["deepspeed"].__version__) < _TESTED_VERSION
    data_parallel.refuse_loss_without(
        output if is_older else None,
        kept_during_call(engine),
        f"needs DeepSpeed's {_lacks[0]}, which this version doesn't have. Install a version that "
        "accessmix is tested with.",
    )


@torch_private.eager_only
def _hook_outputs(original: Method, outputs: object, *args: object, **kwargs: object) -> object:
    engine = running_engine()
    records = [] if engine is None else kept_during_call(engine)
    if not records:
        return original(outputs, *args, **kwargs)
    if engine.is_deepcompile_enabled():
        data_parallel.refuse_loss_without(
            None,
            records,
            "isn't served under DeepCompile, which gathers and reduces inside its own graphs. "
            "Turn deepcompile off, or capture with detach=True.",
        )
        return original(outputs, *args, **kwargs)
    # After `loss.backward()`, the hooks divide by the number of micro-batches. A kept tensor may be
    # computed from an output, so the hooks go on new tensors, and nothing is divided twice.
    outputs, tensors = data_parallel.join((outputs, [record.tensor for record in records]))
    for record, tensor in zip(records, tensors, strict=True):
        record.reroute(tensor)
    _joined_outputs[id(engine)] = outputs
    # With copy=False, one tensor may be an output and be kept, and it must have one hook.
    returned = set(map(id, nested.tensors(outputs)))
    once_each = {id(tensor): tensor for tensor in tensors if id(tensor) not in returned}
    return original((outputs, list(once_each.values())), *args, **kwargs)


@torch_private.eager_only
def _begin_module(original: Method, zero: object, module: nn.Module) -> object:
    # Without gradients too, as `stop` must not cut a call short while its parameters are gathered.
    here.state.log.begin_wrapper_call(id(module))
    return original(zero, module)


@torch_private.eager_only
def _end_module(original: Method, zero: object, module: Any) -> object:
    for record in kept_during_call(module):
        record.reroute(module.pre_bwd_fn.apply(record.tensor))
    return original(zero, module)


def _engine_overrides() -> list[Override]:
    engine = sys.modules[ENGINE_MODULE]
    zero = getattr(sys.modules.get(_ZERO_3_MODULE), "DeepSpeedZeRoOffload", None)
    targets: list[tuple[object, str, Method]] = [
        (engine, "register_output_backward_hooks", _hook_outputs),
        (zero, "pre_sub_module_forward_function", _begin_module),
        (zero, "post_sub_module_forward_function", _end_module),
    ]
    # Accelerate imports DeepSpeed wherever it is installed, so another version is no error yet.
    _lacks[:] = [name for owner, name, _ in targets if not hasattr(owner, name)]
    calls = wrap(engine.DeepSpeedEngine, "forward", _call_engine)
    return [calls] if _lacks else [calls, *(wrap(*each) for each in targets)]


engine_patch = WrapperPatch(_engine_overrides)


def is_in_use() -> bool:
    return "deepspeed" in sys.modules


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def is_trained_by_zero(parameter: Tensor) -> bool:
    optimizer = getattr(parameter, "_z3_optimizer", None)
    if optimizer is None:
        return hasattr(parameter, "_hp_mapping")
    return optimizer.get_param_id(parameter) in optimizer.grad_position


def gathers_for_itself(model: nn.Module) -> bool:
    """Whether `model` has hooks that gather. `deepspeed.initialize` adds them, not `zero.Init`."""
    return "pre_bwd_fn" in vars(model)


def whole(tensor: Tensor) -> Tensor:
    """All values of `tensor`, detached. For a partitioned parameter, all ranks have to call it."""
    parameter: Any = tensor
    status = parameter.ds_status.name if is_partitioned(tensor) else "AVAILABLE"
    if status == "AVAILABLE":
        return tensor.detach()
    if status == "NOT_AVAILABLE":
        with _gathered(tensor, modifier_rank=None):
            return tensor.detach()
    # DeepSpeed is fetching it ahead, as it does at the end of an evaluation, and must go on.
    return joined(parameter, parameter.ds_tensor)


def joined(parameter: Any, part: Tensor) -> Tensor:
    """The whole of values of which each rank has a `part`, as it has of `parameter`."""
    shard, group = part.to(parameter.device), parameter.ds_process_group
    parts = [torch.empty_like(shard) for _ in range(torch.distributed.get_world_size(group))]
    torch.distributed.all_gather(parts, shard, group)
    return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)


def part_for(parameter: Any, values: Tensor) -> Tensor:
    """This rank's part of whole `values`, if they were partitioned as `parameter` is."""
    if values.shape != parameter.ds_shape:
        raise AccessError(
            f"A tensor of shape {list(values.shape)} doesn't fit a partitioned parameter of shape "
            f"{list(parameter.ds_shape)}. Load DeepSpeed's checkpoint on as many ranks as saved it."
        )
    size = parameter.ds_tensor.numel()
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    part = values.flatten()[start : start + size]
    return nn.functional.pad(part, (0, size - len(part)))


def partition(model: nn.Module, like: Any) -> None:
    """Partition the parameters of `model` over the ranks that share the parameter `like`."""
    zero = importlib.import_module("deepspeed").zero
    zero.Init(module=model, data_parallel_group=like.ds_process_group)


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
        values = part_for(parameter, values)
    else:
        precise, write = utils.safe_get_full_fp32_param(parameter), utils.safe_set_full_fp32_param
    values = values.to(precise.device)
    # After `load_checkpoint`, the copy has digits that a file in half precision has lost.
    write(parameter, torch.where(precise.to(values.dtype) == values, precise, values.float()))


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
