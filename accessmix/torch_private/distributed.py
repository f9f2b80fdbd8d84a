"""DDP, FSDP and pipelines."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from accessmix.torch_private.finding import lookup, missing

# Methods that run first and last in a data-parallel forward pass.
DDP_METHODS = ("_pre_forward", "_post_forward")
FSDP_METHODS = ("_root_pre_forward", "_register_pre_backward_hook")
FSDP_PACKAGE = "torch.distributed.fsdp"


def fsdp_state_class() -> type | None:
    found: type | None = lookup(f"{FSDP_PACKAGE}._fully_shard._fsdp_state", "FSDPState")
    return found


def is_fsdp_root(module: nn.Module) -> bool:
    """Whether `module` is sharded and ran with no sharded module around it."""
    get_state = getattr(type(module), "_get_fsdp_state", None)
    return get_state is not None and bool(get_state(module)._is_root)


def parameters_of_ddp(ddp: nn.Module) -> list[nn.Parameter]:
    """Those that the model had when it was wrapped."""
    parameters: list[nn.Parameter] = vars(ddp)["_module_parameters"]
    return parameters


def shape_inference_of_pipelines() -> tuple[object, str]:
    """The method in which a pipeline calls its stages on made-up tensors, and its class."""
    schedule = lookup("torch.distributed.pipelining.schedules", "_PipelineSchedule")
    stage = lookup("torch.distributed.pipelining.stage", "PipelineStage")
    for owner, name in ((schedule, "_initialize_pp_stages"), (stage, "_shape_inference")):
        if hasattr(owner, name):
            return owner, name
    raise missing("_PipelineSchedule._initialize_pp_stages", "Following a pipeline")


def weight_pass_of_pipelines() -> tuple[object, str]:
    """The function with which a zero-bubble schedule runs backward for weights, and its module."""
    module = lookup("torch.distributed.pipelining.stage")
    if not hasattr(module, "stage_backward_weight"):
        raise missing("stage_backward_weight", "Following a pipeline")
    return module, "stage_backward_weight"


def default_store() -> Any:
    """The table of keys and values through which the ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def inside_ddp() -> bool:
    # If the attribute is missing, the answer is yes, because what follows from that is only slower.
    ddp = nn.parallel.DistributedDataParallel
    return getattr(ddp, "_active_ddp_module", True) is not None
