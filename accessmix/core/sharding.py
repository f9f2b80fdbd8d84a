"""DDP and FSDP2: captured tensors count as outputs of the wrapped module.

Both prepare backward from a module's outputs alone, so a loss on anything else skips the gradient
reduction. The wrapper may be outside the model that a scope was given, and the flag is given no
model at all. So, while anything keeps a graph, their classes report each pass's start and end.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from accessmix.core import nested, torch_private
from accessmix.core.state import Hold, Record, all_logs, here, override
from accessmix.core.torch_private import DDP_METHODS, FSDP_METHODS, FSDP_PACKAGE


class _Join(torch.autograd.Function):
    """Backward through any output visits the graphs of all inputs, the rest with no gradient."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        if is_dynamo_compiling():
            return tuple([tensor.clone() for tensor in tensors])
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def join(value: Any) -> Any:
    """DDP reduces gradients only once every parameter has been visited, whatever the loss uses."""
    found = [leaf for leaf in nested.leaves(value) if leaf[2].requires_grad]
    if len(found) > 1:
        joined = _Join.apply(*[leaf[2] for leaf in found])  # type: ignore[no-untyped-call]
        for index, leaf in enumerate(found):
            value = nested.replace(value, leaf[1], joined[index])
    return value


def _end(wrapper: object) -> list[Record]:
    return [r for r in here.state.log.end_region(id(wrapper)) if r.tensor.requires_grad]


def _beginning(original: Callable[..., Any], always: bool) -> Callable[..., Any]:
    @torch_private.no_graph_from_here
    def begin(wrapper: object, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (always or torch.is_grad_enabled()):
            here.state.log.begin_region(id(wrapper))
        return original(wrapper, *args, **kwargs)

    return begin


def _ending_ddp(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch_private.no_graph_from_here
    def end(ddp: object, output: Any) -> Any:
        if is_dynamo_compiling():
            return original(ddp, output)
        records = _end(ddp)
        if records:
            output, tensors = original(ddp, join((output, [r.tensor for r in records])))
            for record, tensor in zip(records, tensors, strict=True):
                record.reroute(tensor)
        else:
            output = original(ddp, output)
        here.state.log.stop_if_due()
        return output

    return end


def _ending_fsdp(original: Callable[..., Any]) -> Callable[..., Any]:
    def end(state: object, output: Any) -> Any:
        if records := _end(state):
            original(state, [record.tensor for record in records])
        return original(state, output)

    return end


def _intercept(
    cls: Any, methods: tuple[str, str], ending: Callable[..., Any], always: bool
) -> Callable[[], None]:
    first, last = (getattr(cls, name, None) for name in methods)
    if first is None or last is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            name = getattr(cls, "__name__", "FSDPState")
            raise torch_private.missing(
                " and ".join(f"{name}.{method}" for method in methods),
                "Keeping a tensor's graph in distributed training",
            )
        return lambda: None
    undo = override([(cls, methods[0], _beginning(first, always)), (cls, methods[1], ending(last))])

    def undo_and_forget() -> None:
        undo()
        # A pass that is still under way, or that raised, would never report its end.
        for log in all_logs():
            for wrapper in [key for key in list(log.regions) if isinstance(key, int)]:
                log.regions.pop(wrapper, None)

    return undo_and_forget


_ddp = Hold(lambda: _intercept(DistributedDataParallel, DDP_METHODS, _ending_ddp, always=False))
# FSDP's pass can't be cut short even without gradients, so its region is always noted.
_fsdp = Hold(
    lambda: _intercept(torch_private.fsdp_state_class(), FSDP_METHODS, _ending_fsdp, always=True)
)


def acquire(holder: object, before_any_model: bool = False) -> None:
    """FSDP is slow to import, and a model that uses it has imported it already."""
    _ddp.acquire(holder)
    if FSDP_PACKAGE in sys.modules or (before_any_model and torch.distributed.is_available()):
        _fsdp.acquire(holder)


def release(holder: object) -> None:
    _ddp.release(holder)
    _fsdp.release(holder)
