"""`KeepValue`: the tap that records the tensor at a site."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.core.log import KeptTensor
from accessmix.core.state import here
from accessmix.core.taps import Observer, Route, TensorRecord
from accessmix.engines.cpu_copy import copy_to_cpu
from accessmix.engines.graphs import lasting_copy
from accessmix.errors import AccessError

T = TypeVar("T")
Reduce = Callable[[Tensor], Tensor]


class KeepOptions(NamedTuple):
    """The options of `capture` that have these names."""

    detach: bool = False
    convert_to_cpu: bool = False
    copy: bool = True


def keep(record: KeptTensor, tensor: Tensor, options: KeepOptions) -> None:
    """Put `tensor` into `record`."""
    detach, convert_to_cpu, copy = options
    value, record.keeps_graph = tensor.detach() if detach else tensor, not detach
    if convert_to_cpu and not value.is_cpu:
        value, record.arrival = copy_to_cpu(value, keeps_graph=not detach)
    elif is_dynamo_compiling():
        value = lasting_copy(value)
    elif copy or (version := torch_private.version(tensor)) is None:
        value = value.clone()  # Without a version, a later change could not be detected.
    else:
        record.version = version
    record.tensor = value


def call_without_change(
    function: Callable[[Tensor], T], tensor: Tensor, route: Route, key: str
) -> T:
    """Call a user's function that is only meant to look at the model's tensor."""
    version = torch_private.version(tensor)
    result = function(tensor.clone() if version is None else tensor)
    if torch_private.version(tensor) != version:
        raise AccessError(
            f"At {route.site(key)!r}, a reduce or a statistic changed the model's tensor in place. "
            "Use operations that return a new tensor; to change the model's, use am.edit."
        )
    return result


def to_reduce(tensor: Tensor, options: KeepOptions) -> Tensor:
    """What a `reduce` is given in place of the model's tensor."""
    if options.detach:
        return tensor.detach()
    # `reduce` may save its argument for backward, and the model may then change its own.
    return tensor.clone() if options.copy and tensor.requires_grad else tensor


class KeepValue(Observer[TensorRecord]):
    def __init__(self, options: KeepOptions, reduce: Reduce | None = None) -> None:
        self.options = options
        self.reduce = reduce
        self.keeps_graph = not options.detach

    def observe(self, route: Route, key: str, tensor: Tensor) -> None:
        record, options = TensorRecord(route, key), self.options
        if self.reduce is not None:
            # The result is always copied, because a slice would keep the whole storage alive.
            tensor = self.reduced(route, key, tensor)
            options = KeepOptions(options.detach, options.convert_to_cpu, copy=True)
        keep(record, tensor, options)
        here.state.log.write(record)

    def reduced(self, route: Route, key: str, tensor: Tensor) -> Tensor:
        if self.reduce is None:
            return tensor
        reduced = call_without_change(self.reduce, to_reduce(tensor, self.options), route, key)
        if not isinstance(reduced, Tensor):
            raise AccessError(
                f"At {route.site(key)!r}, reduce returned a {type(reduced).__name__}. "
                "It must return one tensor."
            )
        return reduced


def check_reduce(reduce: Reduce | None) -> Reduce | None:
    if reduce is not None and not callable(reduce):
        raise AccessError(f"reduce must be a function of a tensor, not {reduce!r}.")
    return reduce
