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
from accessmix.core.compat import torch_private
from accessmix.core.compat.function_mode import changing_state
from accessmix.core.compat.tensors import is_dtensor, replicated, whole
from accessmix.core.compat.torch_private import parallel_styles
from accessmix.core.sites import function_names, nested

READY_LOSSES = tuple(getattr(losses, name) for name in losses.__all__)

# These only read the dtype of their second argument.
_CONVERSIONS = ("to", "type_as")
_MEANS_OF_SOME_ROWS = ("cross_entropy", "nll_loss")


def call(function: object, args: tuple[object, ...], run: Callable[..., object]) -> object:
    """`run(*args)` calls the head or the loss `function`. Given a DTensor, it returns one."""
    is_flat = all([isinstance(each, Tensor) for each in args])  # That spares a slower search.
    sharded: list[Any] = [t for t in (args if is_flat else nested.tensors(args)) if is_dtensor(t)]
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
        if parallel_styles.call_hooks(module) and not _is_lazy(module):
            return False
        if not type(module).__module__.startswith("torch.nn."):
            return False
    return not any([is_dtensor(parameter) for parameter in function.parameters()])


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    for leaf in nested.leaves(value):
        if (tensor := function(leaf.tensor)) is not leaf.tensor:
            value = nested.replace(value, leaf.address, tensor)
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
        name, is_in_place = function_names.describe(getattr(func, "__name__", ""))
        if not (sharded and name):
            return func(*args, **kwargs)
        if _is_mean_of_unequal_parts(name, sharded[0]):
            args, kwargs = _mapped(lambda t: replicated(whole(t), sharded[0]), (args, kwargs))
        # A change of a plain tensor's replica would not reach that tensor's graph.
        elif name not in _CONVERSIONS and (not is_in_place or is_dtensor(tensors[0])):
            args, kwargs = _mapped(lambda t: replicated(t, sharded[0]), (args, kwargs))
        return func(*args, **kwargs)


def _is_mean_of_unequal_parts(name: str, tensor: Any) -> bool:
    """A DTensor's mean may be the mean of the ranks' means, whatever each of them has counted."""
    placements = enumerate(tensor.placements)
    shards = [(each.dim, index) for index, each in placements if hasattr(each, "dim")]
    if name in _MEANS_OF_SOME_ROWS:  # Sharded classes are left as they are, for `loss_parallel`.
        return any([dim % tensor.dim() != min(1, tensor.dim() - 1) for dim, _ in shards])
    is_mean = name == "mean" or name.endswith("_loss")
    return is_mean and any([tensor.shape[dim] % tensor.device_mesh.size(i) for dim, i in shards])
