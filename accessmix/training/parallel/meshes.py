"""Heads and losses on a DTensor, beside which their parameters and other inputs are plain tensors.

Code that can't know of DTensors is given the whole tensor. The user's own code is given the
DTensor, and the plain tensors that it combines with one count as replicated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accessmix import torch_private
from accessmix.core.sites import functions, nested
from accessmix.engines import graphs, tensor_parallel
from accessmix.engines.function_mode import changing_state
from accessmix.engines.graphs import unless_traced
from accessmix.engines.tensors import is_on_mesh, replicated, whole
from accessmix.engines.vocabulary import has_sharded_classes, taken_apart
from accessmix.heads import FunctionStage
from accessmix.losses import TokenLoss
from accessmix.losses.chunks import LazyLogits
from accessmix.training import devices

OnReplica = Callable[[Tensor], None]
"""A callback for each plain tensor that counts as replicated, so must be alike on all ranks."""

# These only read the dtype of their second argument.
_CONVERSIONS = ("to", "type_as")
_OVER_CLASSES = ("cross_entropy", "nll_loss")
_ELEMENTWISE = (nn.Identity, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


def call(
    function: object,
    args: tuple[object, ...],
    run: Callable[..., object],
    on_replica: OnReplica | None = None,
    keeps_classes: bool = False,
) -> object:
    """Call the head or loss `function` through `run(*args)`. Given a DTensor, it returns one."""
    is_flat = all([isinstance(each, Tensor) for each in args])  # That spares a slower search.
    sharded: list[Any] = [t for t in (args if is_flat else nested.tensors(args)) if is_on_mesh(t)]
    if not sharded:
        return run(*args)
    if keeps_classes and has_sharded_classes(args[0]) and unless_traced(graphs.allows_chunks):
        result = run(*[_as_own_columns(each) for each in args])
        return replicated(result, like=sharded[0])  # type: ignore[arg-type]
    if needs_plain_tensors(function) and not _keeps_shards(function, sharded[0]):
        result = run(*_mapped(whole, args))
        # The next head may be a parallel one, which would take a plain tensor for a shard.
        return _mapped(lambda tensor: replicated(tensor, like=sharded[0]), result)
    changing_state(torch_private.push_function_mode, _PlainIsReplicated(on_replica))
    try:
        return run(*args)
    finally:
        changing_state(torch_private.pop_function_mode)


def _as_own_columns(value: Any) -> Any:
    """Logits whose classes are sharded, in the form in which a loss over classes leaves them so."""
    if not has_sharded_classes(value):
        return value if isinstance(value, LazyLogits) else _mapped(whole, value)
    own, as_logits = taken_apart(value)
    return LazyLogits(own, value.shape[-1], finish=as_logits, needs_chunks=True)


def is_ours(function: object) -> bool:
    return isinstance(function, TokenLoss) or type(function).__module__.startswith("accessmix.")


def needs_plain_tensors(function: object) -> bool:
    """Whether `function` is a ready loss, or a function or layer of torch, not parallelised."""
    function = function.function if isinstance(function, FunctionStage) else function
    if is_ours(function) or not isinstance(function, nn.Module):
        is_torchs = str(getattr(function, "__module__", "")).split(".")[0] == "torch"
        return is_torchs or is_ours(function)
    for module in function.modules():
        if torch_private.call_hooks(module) and not _is_lazy(module):
            return False
        if not type(module).__module__.startswith("torch.nn."):
            return False
    return not any([is_on_mesh(parameter) for parameter in function.parameters()])


def _keeps_shards(function: object, tensor: Any) -> bool:
    """Whether `function` runs on the shards of `tensor`, as an elementwise layer does.

    On the whole tensor, ranks with seeds of their own would drop different elements of it.
    """
    if any([each.is_partial() for each in tensor.placements]):
        return False
    return is_elementwise(function)


def is_elementwise(function: object) -> bool:
    layers = list(function) if type(function) is nn.Sequential else [function]
    return all([type(layer) in _ELEMENTWISE for layer in layers])


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    for leaf in nested.leaves(value):
        if (tensor := function(leaf.tensor)) is not leaf.tensor:
            value = nested.replace(value, leaf.address, tensor)
    return value


class _PlainIsReplicated(TorchFunctionMode):
    """Replicates plain tensors beside a DTensor. `implicit_replication` serves only forward."""

    def __init__(self, on_replica: OnReplica | None) -> None:
        super().__init__()
        self._on_replica = on_replica

    @torch_private.no_graph_from_here
    def __torch_function__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        tensors = nested.tensors((args, kwargs))
        sharded = [tensor for tensor in tensors if is_on_mesh(tensor)]
        name, is_in_place = functions.describe(getattr(func, "__name__", ""))
        if not (sharded and name):
            return func(*args, **kwargs)
        if _is_wrong_on_shards(name, sharded, kwargs):
            self._show(tensors)
            args, kwargs = _mapped(whole, (args, kwargs))
            return _mapped(lambda t: replicated(t, sharded[0]), func(*args, **kwargs))
        # A change of a plain tensor's replica would not reach that tensor's graph.
        if name not in _CONVERSIONS and (not is_in_place or is_on_mesh(tensors[0])):
            self._show(tensors)
            args, kwargs = _mapped(lambda t: replicated(t, sharded[0]), (args, kwargs))
        return func(*args, **kwargs)

    def _show(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if self._on_replica is not None and not is_on_mesh(tensor):
                self._on_replica(tensor)


def _is_wrong_on_shards(name: str, sharded: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a function needs whole tensors, as a mean of the ranks' means ignores counts."""
    first, is_mean = sharded[0], kwargs.get("reduction") not in ("none", "sum")
    if name == "mean":
        return any([first.shape[dim] % ranks for dim, ranks in _shards(first)])
    if name in _OVER_CLASSES:
        # `loss_parallel` needs the classes sharded, and refuses a DTensor that has no shards.
        in_rows = [dim != min(1, first.dim() - 1) for dim, _ in _shards(first)]
        return not in_rows or (is_mean and any(in_rows))
    # The backward of `mse_loss` and its like divides by the size of the shard, even or not.
    is_loss = name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
    return is_loss and is_mean and any([bool(_shards(each)) for each in sharded])


def _shards(tensor: Any) -> list[tuple[int, int]]:
    """Each dimension that is sharded, with the number of its shards."""
    return [
        (each.dim % tensor.dim(), tensor.device_mesh.size(index))
        for index, each in enumerate(tensor.placements)
        if hasattr(each, "dim")
    ]


def with_plain_gradient(number: Tensor) -> Tensor:
    """`number`, whose gradient stays plain even if it is added to a main loss on a mesh."""
    if number.requires_grad and unless_traced(tensor_parallel.may_be_in_use):
        number.register_hook(whole)
    return number


def sum_of(main_loss: Tensor, total: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
    """`add(total)`, with `total` of the same kind as `main_loss`. It is a DTensor if either is.

    In a sum of both kinds, a DTensor would come back as the gradient of the plain tensor.
    """
    plain = devices.moved(whole(total), devices.device_of(main_loss))
    if is_on_mesh(main_loss):
        return add(replicated(plain, like=main_loss))
    return replicated(add(plain), like=total) if is_on_mesh(total) else add(plain)
