"""Heads and losses on a DTensor, beside which their parameters and other inputs are plain tensors.

Code that can't know of DTensors is given the whole tensor. The user's own code is given the
DTensor, and the plain tensors that it combines with one count as replicated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accessmix import losses
from accessmix.core.compat import private_parallel, torch_private
from accessmix.core.compat.function_mode import changing_state
from accessmix.core.compat.tensors import is_dtensor, replicated, whole
from accessmix.core.sites import nested

READY_LOSSES = tuple(getattr(losses, name) for name in losses.__all__)

# These only read the dtype of their second argument.
_CONVERSIONS = ("to", "type_as")
_OPERATORS_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# On sharded rows, a DTensor's mean is that of the ranks' means, even if they ignore more targets.
_MEANS_OF_SOME_ROWS = ("cross_entropy", "nll_loss")


def call(function: object, args: tuple[object, ...], run: Callable[..., object]) -> object:
    """`run(*args)` calls the head or the loss `function`. Given a DTensor, it returns one."""
    sharded = [tensor for tensor in nested.tensors(args) if is_dtensor(tensor)]
    if not sharded:
        return run(*args)
    if needs_plain_tensors(function):
        result = run(*_mapped(whole, args))
        # The next head may be a parallel one, which would take a plain tensor for a shard.
        return _mapped(lambda tensor: replicated(tensor, like=sharded[0]), result)
    changing_state(torch_private.push_function_mode, _PlainIsReplicated())
    try:
        return run(*args)
    finally:
        changing_state(torch_private.pop_function_mode)


def needs_plain_tensors(function: object) -> bool:
    """Whether it is a ready loss, or one of torch's own functions or layers, not parallelised."""
    if not isinstance(function, nn.Module):
        is_torchs = str(getattr(function, "__module__", "")).split(".")[0] == "torch"
        return is_torchs or type(function) in READY_LOSSES
    for module in function.modules():
        if private_parallel.call_hooks(module) and not _is_lazy(module):
            return False
        if not type(module).__module__.startswith("torch.nn."):
            return False
    return not any([is_dtensor(parameter) for parameter in function.parameters()])


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    for leaf in nested.leaves(value):
        value = nested.replace(value, leaf.address, function(leaf.tensor))
    return value


class _PlainIsReplicated(TorchFunctionMode):
    """torch's `implicit_replication` does this for the forward pass alone."""

    @torch_private.no_graph_from_here
    def __torch_function__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        tensors = nested.tensors((args, kwargs))
        sharded = [tensor for tensor in tensors if is_dtensor(tensor)]
        name = getattr(func, "__name__", "")
        if sharded and name in _MEANS_OF_SOME_ROWS and _has_sharded_rows(sharded):
            args, kwargs = _mapped(lambda t: replicated(whole(t), sharded[0]), (args, kwargs))
        elif 0 < len(sharded) < len(tensors) and name not in _CONVERSIONS:
            # A change of a plain tensor's replica would not reach that tensor's graph.
            is_in_place = name in _OPERATORS_IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
            if not is_in_place or is_dtensor(tensors[0]):
                args, kwargs = _mapped(lambda t: replicated(t, sharded[0]), (args, kwargs))
        return func(*args, **kwargs)


def _has_sharded_rows(tensors: list[Any]) -> bool:
    """Sharded classes are left as they are, for `loss_parallel`."""
    classes = (1, -1) if tensors[0].dim() == 2 else (1,)
    dims = [getattr(placement, "dim", None) for placement in tensors[0].placements]
    return any([dim is not None and dim not in classes for dim in dims])
