"""Everything that the library changes in torch, and why.

Importing the package changes nothing. A patch is installed while a scope that needs it is open, or
the flag is on, and the last one to close takes it off. Hooks on the model can't do these jobs,
because a checkpoint or a wrapper may lie outside the model that a scope was given, and the flag is
given no model at all.

Three more stand with the one feature that needs each. A monitor of gradients patches
`GradScaler.scale`, in `observe/monitor/taps.py`; `calls=` wraps a model's `generate`, in
`capture/counting.py`; and terms and monitors follow the optimisers and `GradScaler.step`, in
`optimizer_steps.py`. The callbacks for Hugging Face's `Trainer` patch that class, and not torch.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from accessmix import torch_private
from accessmix.engines import (
    checkpoint,
    data_parallel,
    deepspeed,
    fast_path,
    function_mode,
    no_grad_depth,
    pipelines,
    views,
)
from accessmix.engines.patch import AfterImport, Patch
from accessmix.torch_private import FSDP_PACKAGE

Listener = Callable[[nn.Module, str, nn.Module | None], None]

_HOOK_ID = RemovableHandle(OrderedDict()).id
"""An id for our hook, which torch gives to no other."""


class _NewChildren(Patch):
    """A hook that calls its holders with a parent, a name and a child that isn't yet in place."""

    # torch's own function for this makes a handle, which costs each scope more than the rest does.
    def install(self) -> None:
        torch_private.module_registration_hooks()[_HOOK_ID] = _on_new_child

    def uninstall(self) -> None:
        torch_private.module_registration_hooks().pop(_HOOK_ID, None)

    def listeners(self) -> list[Listener]:
        return [holder for holder in list(self._holders) if callable(holder)]


_new_children = _NewChildren()


@torch_private.no_graph_from_here
def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not is_dynamo_compiling():
        for listener in _new_children.listeners():
            listener(parent, name, child)


CHECKPOINT = checkpoint.patch
"""`CheckpointFunction.apply` and `.backward`, the function that `_CheckpointFrame` recomputes, and
`saved_tensors_hooks.__enter__`: a recomputation has to meet the taps that its forward pass met.
Once DeepSpeed is imported, its `CheckpointFunction` too. For every scope, and the flag."""

NO_GRAD_DEPTH = no_grad_depth.patch
"""`__enter__` and `__exit__` of `no_grad`, `inference_mode` and `set_grad_enabled`: in evaluation,
a reference pass is known by lying in one more of them. While a block of `aux.collect()` without
gradients is open."""

DDP = data_parallel.ddp_patch
"""`DistributedDataParallel._pre_forward` and `._post_forward`: DDP prepares backward from a model's
outputs, so captured tensors have to be among them. While anything keeps a graph."""

FSDP = data_parallel.fsdp_patch
"""`FSDPState._root_pre_forward` and `._register_pre_backward_hook`: FSDP2 needs what DDP does."""

FIRST_FSDP = data_parallel.first_fsdp_patches
"""`FullyShardedDataParallel.forward`, of torch and of FairScale: a graph kept there is refused."""

DEEPSPEED = deepspeed.engine_patch
"""`DeepSpeedEngine.forward`, the function that hooks its outputs, and the two that ZeRO-3 runs
around each module's call: the same as for DDP and FSDP2. Only once DeepSpeed is imported."""

PIPELINES = pipelines.patch
"""A schedule's inference of shapes, and `stage_backward_weight`: neither pass may be counted. Once
`torch.distributed.pipelining` is imported: for every scope, the flag, and a `CarryAuxLosses`."""

FAST_PATH = fast_path.patch
"""`torch.backends.mha`'s fast path is off, because it skips a Transformer layer's children, and
`TransformerEncoder.forward` makes that path's zeros. For a scope on such a layer, and the flag."""

BACKWARD_START = views.patch
"""The function with which `torch.autograd` starts its engine: that is the last moment at which to
find out whether a view at a site was changed in place. For a scope with a tap on gradients."""

NEW_CHILDREN = _new_children
"""A global module registration hook, so that selectors are matched again when a module is replaced.
For every scope."""

TRACED_FUNCTIONS = function_mode.patch
"""Dynamo's set of the functions that it shows to a function mode gains those that eager code shows.
For a scope with a function site."""

_BY_MODULE: dict[str, Patch] = {
    FSDP_PACKAGE: FSDP,
    **FIRST_FSDP,
    deepspeed.ENGINE_MODULE: DEEPSPEED,
}
LATE_IMPORTS = AfterImport(
    {**_BY_MODULE, pipelines.MODULE: PIPELINES, checkpoint.DEEPSPEEDS: CHECKPOINT}
)
"""An entry in `sys.meta_path`, which patches these libraries if they are imported meanwhile. For
every scope, and the flag."""

ALL = (
    *(LATE_IMPORTS, CHECKPOINT, DDP, PIPELINES, *_BY_MODULE.values()),
    *(FAST_PATH, BACKWARD_START, NEW_CHILDREN, TRACED_FUNCTIONS),
)


def for_data_parallel() -> list[Patch]:
    return [DDP, *(patch for module, patch in _BY_MODULE.items() if module in sys.modules)]


def for_the_flag() -> list[Patch]:
    needed = [LATE_IMPORTS, CHECKPOINT, FAST_PATH, *for_data_parallel()]
    return [*needed, PIPELINES] if pipelines.MODULE in sys.modules else needed


def release_all(holder: Hashable) -> None:
    for patch in ALL:
        patch.release(holder)
