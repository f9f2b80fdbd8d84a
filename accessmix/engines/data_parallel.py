"""DDP and FSDP2: captured tensors count as outputs of the wrapped module.

Both prepare backward from a module's outputs alone, so a loss on anything else would skip the
reduction of gradients. While anything keeps a graph, their classes report when each call begins and
ends, and the tensors that were kept in between join the outputs. The first FSDP reports its calls
too, so that a loss on such tensors alone is refused there.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from accessmix import torch_private
from accessmix.core.log import KeptTensor
from accessmix.core.sites import nested
from accessmix.core.state import all_logs, here
from accessmix.engines import views
from accessmix.engines.patch import AttributePatch, Override, wrap
from accessmix.errors import AccessError
from accessmix.torch_private import DDP_METHODS, FSDP_METHODS

T = TypeVar("T")
Method = Callable[..., Any]

FIRST_FSDP_MODULES = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "fairscale.nn.data_parallel.fully_sharded_data_parallel",
)

_ddp_by_id: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Join(torch.autograd.Function):
    """An identity whose backward visits all inputs' graphs, the unused ones with no gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, *tensors: Tensor) -> tuple[Tensor, ...]:
        if is_dynamo_compiling():
            return tuple([tensor.clone() for tensor in tensors])
        ctx.set_materialize_grads(False)
        return tuple(views.with_attributes_of(tensor, tensor.detach()) for tensor in tensors)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def join(value: T) -> T:
    """`value` with its graphs joined, as DDP reduces only once backward has met every parameter."""
    leaves = [leaf for leaf in nested.leaves(value) if leaf.tensor.requires_grad]
    if len(leaves) < 2:
        return value
    joined = _Join.apply(*[leaf.tensor for leaf in leaves])  # type: ignore[no-untyped-call]
    first_use: dict[int, Tensor] = {}  # A tensor that is returned twice stays one tensor.
    for index, leaf in enumerate(leaves):
        tensor = joined[index]
        if not is_dynamo_compiling():
            tensor = first_use.setdefault(id(leaf.tensor), tensor)
        value = nested.replace(value, leaf.address, tensor)
    return value


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def inside_wrapper_call() -> bool:
    """Whether a call of DDP, FSDP or DeepSpeed that began while a scope was open is under way."""
    return any(isinstance(key, int) for key in here.state.log.wrapper_calls)


def running_ddps() -> list[nn.Module]:
    """The DDP wrappers whose calls began while a scope was open, and are under way."""
    calls = here.state.log.wrapper_calls
    return [ddp for key, ddp in _ddp_by_id.items() if key in calls]


def kept_during_call(wrapper: object) -> list[KeptTensor]:
    records = here.state.log.end_wrapper_call(id(wrapper))
    return [record for record in records if record.tensor.requires_grad]


@torch_private.no_graph_from_here
def _begin_ddp(original: Method, ddp: nn.Module, /, *args: object, **kwargs: object) -> object:
    if not is_dynamo_compiling() and torch.is_grad_enabled():
        _ddp_by_id[id(ddp)] = ddp
        here.state.log.begin_wrapper_call(id(ddp))
    return original(ddp, *args, **kwargs)


@torch_private.no_graph_from_here
def _end_ddp(original: Method, ddp: object, output: object) -> object:
    if is_dynamo_compiling():
        return original(ddp, output)
    records = kept_during_call(ddp)
    if records:
        output, tensors = original(ddp, join((output, [record.tensor for record in records])))
        for record, tensor in zip(records, tensors, strict=True):
            record.reroute(tensor)
    else:
        output = original(ddp, output)
    here.state.log.stop_if_due()
    return output


@torch_private.no_graph_from_here
def _begin_fsdp(original: Method, state: object, /, *args: object, **kwargs: object) -> object:
    # FSDP's call can't be cut short by `stop` even without gradients, so it is always noted.
    if not is_dynamo_compiling():
        here.state.log.begin_wrapper_call(id(state))
    return original(state, *args, **kwargs)


@torch_private.no_graph_from_here
def _end_fsdp(original: Method, state: object, output: object) -> object:
    if records := kept_during_call(state):
        original(state, [record.tensor for record in records])
    # FSDP hooks the outputs. A later change in place would bypass a hook on one of our aliases.
    tensors = nested.tensors(output)
    sources = [views.widest_alias(tensor) for tensor in tensors]
    if all(source is tensor for source, tensor in zip(sources, tensors, strict=True)):
        return original(state, output)
    original(state, sources)
    return output


@torch_private.no_graph_of_its_own
def _call_first_fsdp(original: Method, fsdp: object, /, *args: object, **kwargs: object) -> object:
    """Report a call of the first FSDP. Scopes may know only the model inside, the flag none."""
    _begin_first_fsdp(fsdp)
    output = original(fsdp, *args, **kwargs)
    _end_first_fsdp(fsdp, output)
    return output


@torch_private.eager_only
def _begin_first_fsdp(fsdp: object) -> None:
    here.state.log.begin_wrapper_call(id(fsdp))


@torch_private.eager_only
def _end_first_fsdp(fsdp: object, output: object) -> None:
    if records := kept_during_call(fsdp):
        refuse_loss_without(
            output,
            records,
            "would get wrong gradients under the first FullyShardedDataParallel. Use fully_shard, "
            "or keep the tensor with detach=True.",
        )


class WrapperPatch(AttributePatch):
    def uninstall(self) -> None:
        super().uninstall()
        # A call that is still under way, or that raised, would never report its end.
        for log in all_logs():
            for wrapper in list(log.wrapper_calls):
                if isinstance(wrapper, int):
                    log.wrapper_calls.pop(wrapper, None)


def _overrides(
    cls: type | None, names: tuple[str, str], begin: Method, end: Method
) -> list[Override]:
    if all(hasattr(cls, name) for name in names):
        return [wrap(cls, names[0], begin), wrap(cls, names[1], end)]
    if is_distributed():
        class_name = getattr(cls, "__name__", "FSDPState")
        raise torch_private.missing(
            " and ".join(f"{class_name}.{name}" for name in names),
            "Keeping a tensor's graph in distributed training",
        )
    return []


ddp_patch = WrapperPatch(
    lambda: _overrides(DistributedDataParallel, DDP_METHODS, _begin_ddp, _end_ddp)
)
fsdp_patch = WrapperPatch(
    lambda: _overrides(torch_private.fsdp_state_class(), FSDP_METHODS, _begin_fsdp, _end_fsdp)
)


def _first_fsdp_patch(module: str) -> WrapperPatch:
    return WrapperPatch(
        lambda: [wrap(sys.modules[module].FullyShardedDataParallel, "forward", _call_first_fsdp)]
    )


first_fsdp_patches = {module: _first_fsdp_patch(module) for module in FIRST_FSDP_MODULES}


class AttachedRecord:
    """The mark of an attached term's record, whose head would run outside the wrapper's call."""


class _NeedsOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, outputs: list[Node], message: str) -> Tensor:
        ctx.outputs, ctx.message = outputs, message
        ctx.set_materialize_grads(False)
        return views.with_attributes_of(tensor, tensor.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None and not any(map(torch_private.will_run, ctx.outputs)):
            raise AccessError(ctx.message)
        return gradient, None, None


def refuse_loss_without(outputs: object, records: list[KeptTensor], cause_and_fix: str) -> None:
    """Make a backward pass raise if it reaches one of `records`, and none of `outputs`.

    It is for a wrapper that can't be told of kept tensors, as the first FSDP, and that prepares
    backward from its own outputs. Keeping a tensor does no harm there, and neither does a loss that
    the outputs take part in, so the refusal waits for the backward pass.
    """
    nodes = [tensor.grad_fn for tensor in nested.tensors(outputs) if tensor.grad_fn is not None]
    for record in records:
        message = f"A loss on {record.site!r} {cause_and_fix}"
        if isinstance(record, AttachedRecord):
            raise AccessError(message)
        record.reroute(_NeedsOutputs.apply(record.tensor, nodes, message))  # type: ignore[no-untyped-call]
